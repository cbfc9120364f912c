"""Predictions at any number of points, from factors that are kept and lent to the model."""
