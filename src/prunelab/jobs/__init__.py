"""Wiring only: each job as cells, with their progress and checkpoints."""
