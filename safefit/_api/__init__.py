"""The entry points that serve every framework."""
