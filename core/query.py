"""The one question that every engine answers, and the forms of its answers."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from lyapcert.core.arrays import Floats, Rationals
from lyapcert.core.graph import Graph
from lyapcert.core.result import Verdict
from lyapcert.core.sets import Box, Directions


@dataclass(frozen=True, eq=False)
class Query:
    """How large can output 0 of `graph` get on `domain`, where every other output is <= 0?

    The query *holds* if that objective is never above zero or, if it is `strict`, always below.
    Where gates make the objective jump, a state takes the value of every full-dimensional piece
    that touches it, whether or not the rest of that piece is feasible.

    Attributes:
        secant: The same function in a form that is easier to bound when it is a small difference.
            See `call_with_secant`. An engine may ignore it.
        sparse: Search a piecewise linear graph on a box as a smooth one is searched, which forms
            no dense matrix. Its proof cannot be recorded.
    """

    graph: Graph
    domain: Box | Directions
    strict: bool = False
    secant: Graph | None = None
    sparse: bool = False


@dataclass(frozen=True, eq=False)
class Witness:
    """A feasible state at which a query fails, with its objective, both exact."""

    x: Rationals
    value: Fraction


@dataclass(frozen=True, eq=False)
class Decision:
    """Whether several queries all hold.

    Attributes:
        index: The query that the witness refutes, or that was left open.
        reason: Why the verdict is unknown.
        lower, upper: For an open query, the best objective seen and a proved upper bound on it.
        nodes: The number of nodes bounded.
        proofs: The engine's record of each query's proof, if one was asked for.
        remainders: If the budget ran out, the engine's record of what is left of each query.
    """

    verdict: Verdict
    index: int | None = None
    witness: Witness | None = None
    reason: str = ""
    lower: float = -float("inf")
    upper: float = float("inf")
    nodes: int = 0
    proofs: tuple[Any, ...] = ()
    remainders: tuple[Any, ...] = ()


@dataclass(frozen=True, eq=False)
class Maximum:
    """A bracket on the largest objective of several queries.

    Attributes:
        lower: The objective at `x` in query `index`, in float64; -inf if no state was feasible.
        upper: A proved bound, rounding included; -inf if no state is feasible.
    """

    lower: float
    upper: float
    x: Floats | None
    index: int | None
    nodes: int = 0
