"""Quadratic constraints on a graph, as linear matrix inequalities."""
