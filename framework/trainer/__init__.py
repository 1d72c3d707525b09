"""The leader: the training loop, the callback interface, planning each step, and when to save and resume."""
