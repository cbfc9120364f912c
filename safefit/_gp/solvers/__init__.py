"""The linear algebra of exact GPs, one solver to a file. `select` has the table."""
