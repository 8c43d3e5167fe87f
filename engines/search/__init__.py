"""The compiled search: branch and bound over boxes of states, with rounding error included."""

from lyapcert.engines.search.deciding import Proof, Remainder, decide
from lyapcert.engines.search.linear.entry import KERNEL
from lyapcert.engines.search.maximising import maximize
from lyapcert.engines.witnesses import replay

__all__ = ["Proof", "Remainder", "decide", "maximize", "replay"]

# Compiled code loads with the import, as an extension's would, and not on a run's budget.
KERNEL.load()
