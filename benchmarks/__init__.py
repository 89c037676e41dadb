"""Measurements and checks of a running server. Run each as `python -m benchmarks.GROUP.NAME`."""
