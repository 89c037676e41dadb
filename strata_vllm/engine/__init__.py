"""Strata's workers and scheduler."""
