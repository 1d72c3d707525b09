"""Watches the ranks, and starts them again."""
