"""What runs on every rank: it executes the leader's commands. It never imports `trainer`."""
