"""The compiled search: branch and bound over boxes of states, with rounding error included."""

from lyapcert.engines.search.driver import Proof, decide, maximize

__all__ = ["Proof", "decide", "maximize"]
