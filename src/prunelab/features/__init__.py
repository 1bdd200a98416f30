"""Feature classes over channel rank, the κ meter, and their fusion into a selection: score = u + Σ w·φ, then Top-K.

The classes' names are Li and Li's. The formulas are our reconstruction.
"""
