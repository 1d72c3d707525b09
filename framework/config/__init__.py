"""A run's settings: their types, how Hydra composes them, and how a `_target_` is built. Nothing here needs torch."""
