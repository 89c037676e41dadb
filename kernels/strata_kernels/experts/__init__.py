"""A layer of routed experts."""
