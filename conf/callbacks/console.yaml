console:
  _target_: framework.callbacks.console.Console
  every: 1  # steps between two lines, where there is no terminal for a progress bar
