"""Saving and resuming a GP fit."""
