"""From gradients to an update: the norm, the clipping policy, the learning rate and the optimizer."""
