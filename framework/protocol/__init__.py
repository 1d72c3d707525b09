"""What the launcher, the leader and the workers tell each other, as types."""
