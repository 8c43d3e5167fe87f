"""Bounds by propagation on wide networks: CROWN and zonotopes."""
