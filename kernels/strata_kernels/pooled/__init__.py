"""Attention over pools of tokens, and the mixing of residual streams that its models have."""
