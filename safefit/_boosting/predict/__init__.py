"""Predicting in chunks, from any input that `fit` takes, with no buffer left behind."""
