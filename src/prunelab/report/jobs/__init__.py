"""The result of each kind of job, in words and tables."""
