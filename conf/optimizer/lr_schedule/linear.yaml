# A linear warm-up, then a linear decay.
defaults:
  - cosine
  - _self_

_target_: framework.optim.lr_schedules.Linear
final_fraction: 0.0
