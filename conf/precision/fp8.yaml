# The layers' matrix products run in scaled fp8, and all else as under bf16.
defaults:
  - bf16
  - _self_

fp8: true
