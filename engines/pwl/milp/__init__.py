"""Queries answered by a MILP solver: a second opinion on the search, and never a proof."""

from lyapcert.engines.pwl.milp.optimum import Optimum, maximize

__all__ = ["Optimum", "maximize"]
