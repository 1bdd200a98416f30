"""Weight pruning: magnitude, Wanda, SparseGPT."""
