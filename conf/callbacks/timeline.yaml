timeline:
  _target_: framework.callbacks.timeline.Timeline
  every: 10  # steps between two recordings; the last step is always recorded
