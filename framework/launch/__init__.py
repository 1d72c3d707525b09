"""The launcher: it validates a run's settings, starts its ranks, detects their failures and restarts them."""
