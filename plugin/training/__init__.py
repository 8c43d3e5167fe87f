"""Lyapunov conditions and margins inside a torch training loop."""
