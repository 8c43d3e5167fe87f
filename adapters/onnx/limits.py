"""How large a model may be, and how long its reading may take.

Each limit is checked before the memory is asked for.
"""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from lyapcert.core.budget import checkpoint
from lyapcert.core.errors import InputError

BYTES = 2**31
"""The most that a protocol buffer, and so one ONNX file, can hold."""
NODES = 100_000
CALL_DEPTH = 64
STORED = BYTES // 2
"""The numbers in such a file, if all are float16."""
TENSOR_ELEMENTS = 2**26
"""In a tensor that a node computes."""
ALL_ELEMENTS = 2**28
STAGES = 2**18
UNITS = 2**22
WEIGHTS = 2**27
"""Beyond those that the file stores: a convolution repeats its kernel at each pixel."""
FRACTIONS = 2**22
FRACTION_BITS = 2**13
EXPONENT = 2**10
GRACE_SECONDS = 0.5
"""A reading this short ends even after the deadline, so a stopped run can still save its result."""

_READING: ContextVar[tuple[str, float]] = ContextVar("reading")


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Let `poll` stop the block, which reads or checks the model `name`."""
    token = _READING.set((f"reading {name}", time.monotonic() + GRACE_SECONDS))
    try:
        yield
    finally:
        _READING.reset(token)


def poll() -> None:
    """Raise `OutOfTime` if the `reading` in progress has outlasted the run's budget."""
    activity, earliest = _READING.get(("", math.inf))
    if time.monotonic() > earliest:
        checkpoint(activity)


def require(count: int, limit: int, what: str) -> None:
    """Refuse a `count` of `what` that is above `limit`."""
    if count > limit:
        raise InputError(f"it needs more than the limit of {limit:,} {what}; use a smaller model")


def elements(shape: Iterable[int], limit: int = TENSOR_ELEMENTS) -> int:
    """Return the size of a tensor of this shape, which must be within the limit."""
    sizes = [int(size) for size in shape]
    if min(sizes, default=0) < 0:
        raise ValueError(f"the shape {sizes} has a negative size")
    require(math.prod(size or 1 for size in sizes), limit, "elements in one tensor")
    return math.prod(sizes)


@dataclass
class Allowance:
    """A running total that may not pass its limit."""

    limit: int
    what: str
    spent: int = 0

    def spend(self, count: int) -> None:
        poll()
        self.spent += count
        require(self.spent, self.limit, self.what)
