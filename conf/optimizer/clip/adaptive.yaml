# Clips at a moving mean m plus some sigmas, whatever the scale of the norms.
defaults:
  - fixed
  - _self_

_target_: framework.optim.clipping.Adaptive
warmup_steps: 8
warmup_factor: 3.0  # the warm-up clips at this times the median so far
clip_sigmas: 3.0
extreme_sigmas: 5.0  # A step is dropped over both m + extreme_sigmas * sigma ...
extreme_factor: 5.0  # ... and extreme_factor * m.
sigma_floor: 0.1  # sigma is at least this times m
