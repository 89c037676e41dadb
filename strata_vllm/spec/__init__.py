"""What the layers agree on: a model's facts, how it is run, and the metrics."""
