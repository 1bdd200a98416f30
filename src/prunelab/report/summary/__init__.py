"""`summary`: several runs as a few tables and one figure."""
