"""A system, and the question asked about it."""

from dataclasses import dataclass
from typing import Literal

from lyapcert.core.arrays import Floats
from lyapcert.core.errors import InputError
from lyapcert.core.network import Network
from lyapcert.core.sets import Box, Polytope


@dataclass(frozen=True, eq=False)
class Mode:
    """x' = A x + B u + c wherever P x <= q. B has no columns where there is no controller."""

    A: Floats
    B: Floats
    c: Floats
    domain: Polytope


@dataclass(frozen=True, eq=False)
class Controller:
    """u = clip(network(x), lower, upper). A missing limit is infinite."""

    network: Network
    lower: Floats
    upper: Floats


@dataclass(frozen=True, eq=False, kw_only=True)
class Problem:
    """A validated problem. It has either `modes` or `dynamics`, a network of x or of (x, u)."""

    time: Literal["discrete", "continuous"]
    equilibrium: Floats
    modes: tuple[Mode, ...] = ()
    dynamics: Network | None = None
    controller: Controller | None = None
    region: Box | None = None
    eps1: float | None = None
    eps2: float | None = None
    initial: Box | None = None
    steps: int | None = None
    avoid: tuple[Polytope, ...] = ()
    goal: Polytope | None = None
    disturbance: Box | None = None
    name: str = "the problem"

    @property
    def states(self) -> int:
        return len(self.equilibrium)

    @property
    def discrete(self) -> bool:
        return self.time == "discrete"


class EquilibriumOutside(InputError):
    """The stated equilibrium is not inside the region. `problem` is valid otherwise."""

    def __init__(self, message: str, problem: Problem) -> None:
        super().__init__(message)
        self.problem = problem

    def __reduce__(self) -> tuple[type[InputError], tuple[str]]:
        return InputError, (str(self),)
