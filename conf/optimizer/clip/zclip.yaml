# ZClip (Kumar et al. 2025). max_norm is its hard cap, and null turns that off.
defaults:
  - fixed
  - _self_

_target_: framework.optim.clipping.ZClip
ema_decay: 0.97
warmup_steps: 25
z_threshold: 2.5
