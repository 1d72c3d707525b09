grad_norms:
  _target_: framework.callbacks.grad_norms.LayerGradNorms
  every: 1  # steps
