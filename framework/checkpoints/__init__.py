"""Checkpoints on disk, under parameter names that do not depend on the layout. See docs/checkpoints.md."""
