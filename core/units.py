"""The kinds of unit. Each turns its input z, an affine function of earlier signals, into a value.

One record describes all the units of a stage, so its arrays have one entry for each unit.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from lyapcert.core.arrays import Bools, Floats, Ints
from lyapcert.core.functions import Function


@dataclass(frozen=True, eq=False)
class _Slopes:
    left: Floats
    right: Floats

    @cached_property
    def bends(self) -> Bools:
        """Which units are not linear."""
        return self.left != self.right

    @cached_property
    def is_leaky(self) -> bool:
        """Whether every unit is max(z, left * z), as ReLU, leaky ReLU and abs are."""
        return bool((self.right == 1).all() and (self.left <= 1).all())

    @property
    def steepest(self) -> Floats:
        """The larger magnitude of each unit's two slopes."""
        return np.maximum(np.abs(self.left), np.abs(self.right))

    @np.errstate(over="ignore", invalid="ignore", divide="ignore")
    def chord(self, lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
        """Return s and h such that, on each interval, the unit lies between s z and s z + h.

        s z + h is the line through the unit's two ends. The last axis is that of the units. Where
        z keeps its sign, s is exact and h is 0; elsewhere the caller must allow for rounding.
        """
        above, below = np.maximum(upper, 0.0), np.maximum(-lower, 0.0)
        share = np.where(above == 0, 0.0, 0.5 * above / (0.5 * above + 0.5 * below))
        rise = np.where(self.bends, (self.right - self.left) * share, 0.0)
        slope = np.where(below == 0, self.right, self.left + rise)
        return slope, np.where((rise == 0) | (below == 0), 0.0, rise * below)


@dataclass(frozen=True, eq=False)
class TwoSlope(_Slopes):
    """`left * z` where z < 0, and `right * z` where z > 0: ReLU, leaky ReLU, abs, or a line."""

    gates: ClassVar[None] = None

    @classmethod
    def identity(cls, size: int) -> Self:
        """Return units whose value is z."""
        return cls(np.ones(size), np.ones(size))

    @cached_property
    def is_identity(self) -> bool:
        return bool((self.left == 1).all() and (self.right == 1).all())


@dataclass(frozen=True, eq=False)
class Gated(_Slopes):
    """`left * z` or `right * z`, by the sign of the *input* of the earlier units `gates`.

    It carries a derivative through its gate, and jumps where the gate's input is zero.
    """

    gates: Ints


@dataclass(frozen=True, eq=False)
class Secant(_Slopes):
    """s(g + z) - s(g), where s has the two slopes and g is the *input* of the units `gates`.

    It carries a step through its gate.
    """

    gates: Ints


@dataclass(frozen=True, eq=False)
class Smooth:
    """`function(z)`. Messages call its place `label`: a formula's key, or a model's node."""

    function: Function
    label: str = ""

    def __str__(self) -> str:
        return f"{self.function} in {self.label}" if self.label else str(self.function)


@dataclass(frozen=True, eq=False)
class Product:
    """z times the *value* of the earlier signals `factors`."""

    factors: Ints

    def __str__(self) -> str:
        return "a product of two signals"


type Sloped = TwoSlope | Gated
"""The units that piecewise linear engines read."""
type Unit = TwoSlope | Gated | Secant | Smooth | Product


def partners(unit: Unit) -> Ints:
    """Return the signals that `unit` needs beside z: its gates, its factors, or none."""
    match unit:
        case Gated() | Secant():
            return unit.gates
        case Product():
            return unit.factors
        case TwoSlope() | Smooth():
            return np.empty(0, np.int64)


def renumbered[U: Unit](unit: U, numbers: Ints) -> U:
    """Return `unit` for a graph in which signal i has become `numbers[i]`."""
    if isinstance(unit, Gated | Secant):
        return replace(unit, gates=numbers[unit.gates])
    if isinstance(unit, Product):
        return replace(unit, factors=numbers[unit.factors])
    return unit


def selected[U: Unit](unit: U, which: Ints | Bools | slice) -> U:
    """Return some of the units."""
    names = [name for name in ("left", "right", "gates", "factors") if name in vars(unit)]
    return replace(unit, **{name: getattr(unit, name)[which] for name in names})
