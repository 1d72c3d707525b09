"""The leader's loop, and the commands through which it drives all ranks."""
