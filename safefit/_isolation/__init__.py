"""Running a function in a child process. Imports no framework."""
