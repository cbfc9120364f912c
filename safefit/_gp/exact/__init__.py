"""Fitting an exact GP: survey the model, plan a solver, and compute the loss with it."""
