"""Which rank holds which layers and parameters, and what that costs in arithmetic and memory. It imports no torch."""
