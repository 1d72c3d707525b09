# Full fine-tuning: all weights are trained.
method: none
