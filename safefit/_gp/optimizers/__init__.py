"""The ways of minimising an MLL's loss, one to a file. `select` has the table."""
