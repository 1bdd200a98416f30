"""Structured pruning: which channels to keep, and how to repair what is left."""
