# 1F1B: one stage per rank.
defaults:
  - single
  - _self_

_target_: framework.schedules.OneFOneB
pp: 2
