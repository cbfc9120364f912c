"""What safefit knows of the insides of GPyTorch, BoTorch and linear_operator."""
