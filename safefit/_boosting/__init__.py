"""The XGBoost estimators. Imports no torch."""
