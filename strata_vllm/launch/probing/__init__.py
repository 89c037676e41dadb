"""Measures this machine for the planner. Nothing here imports torch."""
