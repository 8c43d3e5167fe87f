"""The two ways in which a check ends without a proof."""

from lyapcert.core.budget import Budget
from lyapcert.core.errors import LyapcertError


class Rejected(LyapcertError):
    """The certificate does not prove its claim. The message says where it fails."""


class Unfinished(LyapcertError):
    """The budget ended before the check did."""


def require(holds: bool, failure: str) -> None:
    if not holds:
        raise Rejected(failure)


def require_time(budget: Budget) -> None:
    if budget.expired:
        raise Unfinished(budget.reason)
