"""Fitting Gaussian processes. Imports BoTorch only for a model that came from it."""
