# A random model with multi-token prediction (MTP): it also learns to predict tokens further ahead.
defaults:
  - tiny
  - _self_

architecture:
  mtp_num_layers: 2  # the number of extra tokens to predict, with one layer for each
  mtp_loss_scaling_factor: 0.1
