# A random model that also learns to predict tokens further ahead.
defaults:
  - tiny
  - _self_

architecture:
  mtp_num_layers: 2  # so many more tokens, with a layer for each
  mtp_loss_scaling_factor: 0.1
