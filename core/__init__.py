"""The graph, sets, problems, results and errors. NumPy and SciPy only."""
