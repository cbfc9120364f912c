"""What needs torch and nothing else: the minimiser, chunked solves and moving models."""
