"""Measuring what a model lost: data splits, metrics, generation, KL divergence and the worst examples."""
