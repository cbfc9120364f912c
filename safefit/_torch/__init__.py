"""What needs torch and no GP: devices, the minimiser, chunked solves, moving models, and process groups."""
