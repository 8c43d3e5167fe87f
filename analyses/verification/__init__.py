"""Deciding the Lyapunov conditions for a given network, and what follows from a proof."""
