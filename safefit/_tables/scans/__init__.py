"""Tables that are read a few rows at a time through pyarrow: files, datasets and lazy queries."""
