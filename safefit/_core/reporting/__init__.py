"""What a call tells its caller: results, plans, reports and progress."""
