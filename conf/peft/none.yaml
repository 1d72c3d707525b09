# All weights train.
method: none
