"""Putting safefit behind the names of BoTorch and XGBoost, for programs that do not import it."""
