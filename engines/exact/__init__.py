"""Deciding queries without rounding, by listing their linear pieces."""

from lyapcert.engines.exact.coverage import uncovered_state
from lyapcert.engines.exact.pieces import OutOfReach, best_vertex, require_time
from lyapcert.engines.exact.witness import confirm, replay

__all__ = ["OutOfReach", "best_vertex", "confirm", "replay", "require_time", "uncovered_state"]
