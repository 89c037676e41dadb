"""The parts of the logprob check."""
