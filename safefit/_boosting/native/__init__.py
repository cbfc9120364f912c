"""XGBoost's `train` and `cv`, through the driver of the estimators."""
