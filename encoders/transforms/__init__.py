"""Graphs made from other graphs: derivatives, differences and local forms."""
