"""Checks a run's settings, starts its ranks, and sees them all end."""
