# Interleaved 1F1B: rank r holds stages r, r + pp, and so on.
defaults:
  - single
  - _self_

_target_: framework.schedules.Interleaved
pp: 2
chunks: 2  # stages per rank
