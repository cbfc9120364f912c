"""Covariance matrices that are computed a tile at a time."""
