"""Graphs as mixed-integer linear programs, for any solver."""
