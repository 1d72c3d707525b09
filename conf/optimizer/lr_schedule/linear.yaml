# A straight line down.
defaults:
  - cosine
  - _self_

_target_: framework.optim.lr_schedules.Linear
final_fraction: 0.0
