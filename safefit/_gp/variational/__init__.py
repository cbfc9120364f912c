"""The engines for variational GPs."""
