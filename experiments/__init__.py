"""Benchmarks and studies that use the framework. Run each from the checkout, with `python -m`."""
