"""Checking a certificate, by a second implementation that shares no code with the engines.

Read it in this order:

- What is claimed: `proof`, `claims` and `system`, on the numbers of `reals` and the functions of
  `circuits`.
- How a claim's domain is covered: `covering`, `local` (next to x*) and `trees`.
- How a box is closed: `folding`, `rules`, `bounds` and `duality` in float64, and `exact` and
  `shallow` in rational arithmetic.
"""

from lyapcert.checker.outcomes import Rejected, Unfinished
from lyapcert.checker.proof import Checked, check_proof

__all__ = ["Checked", "Rejected", "Unfinished", "check_proof"]
