"""Measurements behind the figures in docs/. Run each as `python -m benchmarks.NAME` from the checkout."""
