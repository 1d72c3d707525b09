"""From gradients to an update: clipping policies, loss scaling, learning-rate schedules and the optimizer."""
