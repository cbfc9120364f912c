"""The data sets of a fit, on their way into XGBoost's matrices."""
