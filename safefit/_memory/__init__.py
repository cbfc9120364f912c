"""Budgets, metering, release and reports. Imports no framework."""
