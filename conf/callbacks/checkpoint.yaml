checkpoint:
  _target_: framework.callbacks.checkpoint.Checkpoint
  every: null  # steps between two checkpoints; there is always one at the end
  every_minutes: 30
  keep: 2  # the newest so many; null keeps all
  keep_best: true  # also save, and keep, the step with the lowest validation loss
  copy_cloud: false  # the edge keeps a copy of what the cloud writes to trainer.cloud_checkpoint_dir
  in_sweeps: false  # whether the jobs of a sweep save their best and last step even without `every`
