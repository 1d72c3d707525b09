evaluate:
  _target_: framework.callbacks.evaluate.Evaluate
  every: null  # steps between two validations; there is always one at the end
  before: true  # also before the first step
