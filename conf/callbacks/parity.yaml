parity:
  _target_: framework.callbacks.parity.Parity
  every: 100  # steps between two checks; there is always one at the end
