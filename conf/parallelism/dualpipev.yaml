# DualPipeV: rank r holds stages r and 2 pp - 1 - r.
defaults:
  - single
  - _self_

_target_: framework.schedules.DualPipeV
pp: 2
