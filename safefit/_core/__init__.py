"""What every call shares: budgets, release, back-off, reports and checkpoint files. It imports no framework."""
