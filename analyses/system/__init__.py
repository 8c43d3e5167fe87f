"""The closed loop apart from any V: its equilibrium, its modes and its trajectories."""
