evaluate:
  _target_: framework.callbacks.evaluate.Evaluate
  every: auto  # steps between two validations, besides the last; auto: up to ten, in at most 10% of the time
  before: true  # also before the first step
