"""The checkpoint file, when it is due, and whether it belongs to a call."""
