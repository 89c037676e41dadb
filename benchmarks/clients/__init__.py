"""Checks with the `openai` and `anthropic` packages."""
