"""The feature classes over channel rank, their fusion into a selection, and the κ meter."""
