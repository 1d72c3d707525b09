"""A run's state on disk, under names that no layout has a part in. docs/checkpoints.md has the format."""
