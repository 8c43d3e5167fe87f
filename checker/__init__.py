"""Checking a certificate in exact arithmetic.

This is a second implementation, on purpose: it shares no code with the encoders, the analyses or
the other engines. Read it in this order: `system`, `circuits`, `claims`, `programs`, `farkas`,
`bounds`, `pieces`, `shallow`, `trees`, `proof`.
"""

from lyapcert.checker.proof import Checked, check_proof
from lyapcert.checker.rejection import OutOfTime, Rejected

__all__ = ["Checked", "OutOfTime", "Rejected", "check_proof"]
