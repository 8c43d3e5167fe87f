"""Gradient descent on the violations of the Lyapunov conditions, as in Dai et al. (2020)."""
