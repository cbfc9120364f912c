"""Turning a user's loader into checked batches."""
