early_stop:
  _target_: framework.callbacks.early_stop.EarlyStop
  monitor: null  # any logged metric; null: that of the checkpoints
  mode: auto  # min, max, or auto: min for a loss, and max for an accuracy, a score or a margin
  patience: 3  # the run ends when this many values in a row are no better than the best
  min_delta: 0.0  # by how much a value must be better
