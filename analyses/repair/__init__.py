"""Changing weights until the Lyapunov conditions are proved."""
