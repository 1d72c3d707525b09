"""Compares and reports on finished runs, from their folders alone."""
