"""From a model's files and its family to a checked checkpoint."""
