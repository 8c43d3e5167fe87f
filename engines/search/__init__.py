"""The compiled search: branch and bound over boxes of states, with rounding error included."""

from lyapcert.engines.search.compiling import load_cached
from lyapcert.engines.search.deciding import Proof, Remainder, decide
from lyapcert.engines.search.maximising import maximize

__all__ = ["Proof", "Remainder", "decide", "maximize"]

# Compiled code loads with the import, as an extension's would, and not on a run's budget.
load_cached()
