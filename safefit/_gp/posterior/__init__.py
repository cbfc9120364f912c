"""Marginal predictions at any number of points."""
