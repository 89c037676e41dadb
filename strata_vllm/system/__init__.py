"""Processes and files, for any layer."""
