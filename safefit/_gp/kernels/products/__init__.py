"""Products of a kernel matrix with vectors, one to a file. `select` has the table."""
