"""Cards that hold and compute experts for a stage."""
