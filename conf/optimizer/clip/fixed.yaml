# Clips at max_norm. The other options start from this one, so that every policy accepts these keys.
_target_: framework.optim.clipping.Fixed
ema_decay: 0.99  # of the moving statistics, in policies that have them; 0 means fixed clipping
max_norm: 1.0
norm_type: 2.0  # any p from 1, or inf
patience: 5  # this many steps in a row with a norm that is not finite stop the run
