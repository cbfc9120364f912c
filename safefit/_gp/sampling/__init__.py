"""Joint samples from a posterior at any number of points."""
