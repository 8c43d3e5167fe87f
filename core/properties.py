"""A satisfiability question about a network, as a union of cases with exact constants.

Variables are numbered: first the network's flat inputs, then its flat outputs.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from lyapcert.core.arrays import Rationals


class Inequality(NamedTuple):
    """sum(terms[i] * variable i) + constant >= 0, or > 0 if `strict`."""

    terms: Mapping[int, Fraction]
    constant: Fraction
    strict: bool = False

    def value(self, values: Rationals) -> Fraction:
        """Return the left side."""
        return self.constant + sum(factor * values[i] for i, factor in self.terms.items())

    def holds(self, values: Rationals) -> bool:
        return self.value(values) > 0 if self.strict else self.value(values) >= 0


class Limit(NamedTuple):
    """The input is at least `value`, or above it if `strict`. The tighter of two is the greater."""

    value: Fraction
    strict: bool = False


@dataclass(frozen=True, eq=False)
class Case:
    """A conjunction. `limits[i, sign]` bounds sign * input i from below."""

    limits: Mapping[tuple[int, int], Limit] = field(default_factory=dict)
    rows: tuple[Inequality, ...] = ()


@dataclass(frozen=True)
class Variable:
    """A declared tensor."""

    name: str
    element_type: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class Property:
    """Is there an input that, with its outputs, meets one of `cases`?

    Attributes:
        network: The name that a VNN-LIB 2.0 file gives its network; None in 1.0, whose variables
            are all scalars.
    """

    inputs: tuple[Variable, ...]
    outputs: tuple[Variable, ...]
    cases: tuple[Case, ...]
    name: str = "the property"
    network: str | None = None

    @property
    def sizes(self) -> tuple[int, int]:
        """The numbers of flat inputs and outputs."""
        return sum(v.size for v in self.inputs), sum(v.size for v in self.outputs)
