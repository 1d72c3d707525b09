# No decay, and no warm-up unless asked.
defaults:
  - cosine
  - _self_

_target_: framework.optim.lr_schedules.Constant
warmup_fraction: 0.0
