# Never clips. It logs the norm, and drops only updates that are not finite.
defaults:
  - fixed
  - _self_

_target_: framework.optim.clipping.NoClipping
