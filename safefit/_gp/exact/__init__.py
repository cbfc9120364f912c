"""The engines for exact GPs."""
