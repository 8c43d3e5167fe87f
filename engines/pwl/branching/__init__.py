"""Deciding queries with many inputs: cheap bounds first, then branching on the signs of units."""

from lyapcert.engines.pwl.branching.driver import decide, steps

__all__ = ["decide", "steps"]
