"""Replaying recorded routing through eviction policies."""
