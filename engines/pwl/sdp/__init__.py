"""Semidefinite programs, solved in float64. Their multipliers count only once checked."""
