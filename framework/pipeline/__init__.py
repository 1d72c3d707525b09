"""Plays a schedule: what a stage computes, how tensors travel, and the executor that joins the two."""
