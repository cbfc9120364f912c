"""The commands of `python -m safefit`."""
