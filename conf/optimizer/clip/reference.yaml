# MindSpeed-MM's rule, which assumes norms under 1.
defaults:
  - fixed
  - _self_

_target_: framework.optim.clipping.Reference
patience: 1
initial_factor: 3.0  # m starts at this times the first norm ...
initial_cap: 1.0  # ... but at most here.
clip_sigmas: 3.0
extreme_sigmas: 5.0  # A step is extreme over both m + extreme_sigmas * sigma ...
extreme_floor: 5.0  # ... and this.
