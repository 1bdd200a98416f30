"""Structured pruning. Each step allocates how many units stay, and `pruner.py` selects them and refits what is left."""
