"""A model as plain data: its architecture, its parameters and their shards. It imports no torch."""
