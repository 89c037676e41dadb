"""Metrics and the stall report."""
