"""The Lyapunov conditions for other tools: as a MILP, or as VNN-LIB instances."""
