"""How large a model may be. Each limit is checked before the memory is asked for."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from lyapcert.core.errors import InputError

BYTES = 2**28
SMALL_BYTES = 2**22
COMPRESSION = 200
"""How many times its own size a .gz file may unpack to, beyond `SMALL_BYTES`."""
NODES = 100_000
CALL_DEPTH = 64
TENSOR_ELEMENTS = 2**26
ALL_ELEMENTS = 2**28
STAGES = 2**18
UNITS = 2**22
WEIGHTS = 2**27
FRACTIONS = 2**22
FRACTION_BITS = 2**13


def require(count: int, limit: int, what: str) -> None:
    """Refuse a `count` of `what` that is above `limit`."""
    if count > limit:
        raise InputError(f"it needs more than the limit of {limit:,} {what}; use a smaller model")


def elements(shape: Iterable[int]) -> int:
    """Return the size of a tensor of this shape, which must be within the limit."""
    sizes = [int(size) for size in shape]
    if min(sizes, default=0) < 0:
        raise ValueError(f"the shape {sizes} has a negative size")
    require(math.prod(size or 1 for size in sizes), TENSOR_ELEMENTS, "elements in one tensor")
    return math.prod(sizes)


@dataclass
class Allowance:
    """A running total that may not pass its limit."""

    limit: int
    what: str
    spent: int = 0

    def spend(self, count: int) -> None:
        self.spent += count
        require(self.spent, self.limit, self.what)
