"""Bounds from the linear relaxation, by one backward pass. NumPy and SciPy only."""
