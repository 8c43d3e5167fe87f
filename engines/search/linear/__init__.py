"""The search on piecewise linear graphs: CROWN's linear bounds, and a small LP at each node."""
