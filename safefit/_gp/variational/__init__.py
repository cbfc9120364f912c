"""Fitting a variational GP: its objective, the collapsed bound, and starting values from the data."""
