"""Reachable sets of discrete-time closed loops, and whether they avoid and reach given sets."""
