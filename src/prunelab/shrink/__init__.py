"""The budget search: which steps to take, and how deep, for a size, FLOPs, a speed-up or a loss."""
