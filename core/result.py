"""What every verb returns."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from enum import StrEnum
from fractions import Fraction
from pathlib import PurePath
from typing import Any

import numpy as np

HIDDEN = {"json": False}
"""Field metadata that keeps a field out of `Result.to_json`."""


class Verdict(StrEnum):
    PROVED = "proved"
    REFUTED = "refuted"
    UNKNOWN = "unknown"
    WRITTEN = "written"
    """Only of `export`, which writes files and decides nothing."""


@dataclass(frozen=True)
class Bracket:
    """Two numbers that enclose a quantity."""

    lower: float
    upper: float


@dataclass(frozen=True, kw_only=True, eq=False)
class Result:
    """A verdict. Each analysis adds its own findings in a subclass.

    Attributes:
        summary: In plain words, what was proved, what failed, or why neither is known.
        advice: Unless the verdict is proved, what to try next.
        seconds: Wall time, the reading of files included.
        unused_keys: The keys of the problem on which the verdict does not depend.
        equilibrium: The x* that was found for `equilibrium: nearest`.
    """

    verdict: Verdict
    summary: str
    advice: str | None = None
    seconds: float = 0.0
    unused_keys: list[str] | None = None
    equilibrium: list[float] | None = None

    def to_json(self) -> dict[str, Any]:
        """Return the fields that are set, as plain data. An infinite number becomes None."""
        return _plain(self)

    def __str__(self) -> str:
        return "\n".join(filter(None, [f"{self.verdict}: {self.summary}", self.advice]))


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        shown = (f.name for f in fields(value) if f.metadata.get("json", True))
        return {n: _plain(getattr(value, n)) for n in shown if getattr(value, n) is not None}
    if isinstance(value, np.ndarray | np.generic):
        is_plain = value.dtype.kind == "f" and np.isfinite(value).all()
        return value.tolist() if is_plain else _plain(value.tolist())
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Fraction | PurePath | StrEnum):
        return str(value)
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
