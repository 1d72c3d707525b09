checkpoint:
  _target_: framework.callbacks.checkpoint.Checkpoint
  every: null  # steps between two checkpoints; there is always one at the end
  every_minutes: 30
  keep: 2  # how many of the newest are kept; null keeps all
  keep_best: true  # also save, and keep, the best step
  monitor: val/loss  # the logged metric that decides which that is
  mode: auto  # min, max, or auto: min for a loss, and max for an accuracy, a score or a margin
  copy_cloud: false  # the edge keeps a copy of what the cloud writes to trainer.cloud_checkpoint_dir
  in_sweeps: false  # whether the jobs of a sweep save their best and last step even without `every`
