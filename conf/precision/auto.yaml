# Each site chooses for itself: bf16 on GPUs that have it, and otherwise fp32.
defaults:
  - fp32
  - _self_

dtype: auto
