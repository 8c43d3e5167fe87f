"""Piecewise linear problems whose best constants are known exactly, asked to the last bit."""
