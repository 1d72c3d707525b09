_target_: framework.optim.lr_schedules.Cosine
warmup_fraction: 0.05  # of the run's steps
warmup_steps: null  # if set, in place of warmup_fraction
final_fraction: 0.1  # of optimizer.lr, at the end of the decay
