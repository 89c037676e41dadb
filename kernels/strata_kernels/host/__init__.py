"""The host's part in a step, and how the card asks for it."""
