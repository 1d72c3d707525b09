# 1F1B: one stage a rank.
defaults:
  - single
  - _self_

_target_: framework.schedules.OneFOneB
pp: 2
