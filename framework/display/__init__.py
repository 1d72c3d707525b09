"""What callbacks and commands both show results with: tables, pictures and W&B."""
