"""Saving a boosting fit between rounds, and resuming it."""
