"""Figures. They show sampled floating-point values, and prove nothing."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from lyapcert.adapters.files import PathLike
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem

if TYPE_CHECKING:
    from lyapcert.analyses.verification.analysis import Verification


def plotter(
    path: PathLike | None, slice: str | Sequence[str] | None, problem: Problem
) -> Callable[[Problem, Network, Verification, Budget], None]:
    """Check a verb's `plot` and `slice` before its work, and return what draws its result.

    Matplotlib is imported only if there is a `path`.
    """
    if path is None:
        if slice is not None:
            raise InputError("slice chooses what a plot shows. Add --plot FILE.")
        return lambda *_: None
    from lyapcert.plots.stability import Request, Scene, plot_stability

    request = Request.of(path, slice, problem)

    def draw(loop: Problem, network: Network, result: Verification, budget: Budget) -> None:
        plot_stability(request, Scene.of(loop, network, result), budget)

    return draw
