"""Stability proofs, repair and synthesis for neural Lyapunov functions."""
