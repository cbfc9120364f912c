"""The loss of a small exact GP and its derivatives in closed form, on NumPy arrays in float64."""
