"""Batches, replay and moments: one engine for dense and pruned streams."""
