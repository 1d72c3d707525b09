# Clips globally, at max_norm or at a moving mean m plus some sigmas, whichever is lower. Then it clips each tensor.
defaults:
  - fixed
  - _self_

_target_: framework.optim.clipping.Tensorwise
# A tensor is clipped at this times its own moving mean. Adam and Muon make up for a tensor that is clipped at most steps.
relative_threshold: ${if_scale_invariant:${optimizer._target_},1.04,2.0}
warmup_steps: 8  # These clip no single tensor ...
warmup_factor: 3.0  # ... and globally at no more than this times the median so far.
clip_sigmas: 3.0
extreme_sigmas: 5.0  # A step stays out of m if it is over both m + extreme_sigmas * sigma ...
extreme_factor: 5.0  # ... and extreme_factor * m.
sigma_floor: 0.1  # sigma is at least this times m
