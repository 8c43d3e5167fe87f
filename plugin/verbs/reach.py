"""Reachable sets, of a problem or of a function that can only be called."""

import math
from collections.abc import Callable, Sequence
from numbers import Real

import numpy as np

from lyapcert.adapters.networks import cross_check_loop
from lyapcert.adapters.problem_file.schema import ProblemKeys, validate
from lyapcert.analyses.reach import analysis
from lyapcert.analyses.reach.report import Reachability
from lyapcert.core import problem as core
from lyapcert.core.arrays import Floats
from lyapcert.core.errors import InputError
from lyapcert.inputs import BoxLike, PathLike, ProblemLike, SetLike, check_outputs, load_problem
from lyapcert.problem import Problem
from lyapcert.session import Progress, keeping, session, verb

_USES = ("initial", "steps", "avoid", "goal", "disturbance", "ranges")
_CHECKED_STATES = 24
"""At this many simulated states, each network is compared with its model as that runs."""


@verb
def reach(
    problem: ProblemLike,
    *,
    method: analysis.Method = "search",
    tolerance: float | None = None,
    plot: PathLike | None = None,
    timeout: float | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Reachability:
    """Enclose the states of each step in a polytope, and prove or refute `avoid` and `goal`.

    Args:
        method: "search", over all steps at once; "sdp", Reach-SDP; or "lipschitz", ReachLipBnB.
        tolerance: Refine until each face is within this share of the set's width, however long
            that takes. By default it is 0.01 / states, and the work is limited to a few seconds.
        plot: A file in which to draw the sets over simulations.
    """
    with session(timeout, threads, progress) as budget:
        system = load_problem(problem, _USES)
        _check(system, tolerance, plot)
        result = analysis.reach(system, budget, method, tolerance)
        visited = result.simulations[np.isfinite(result.simulations).all(-1)]
        cross_check_loop(system, at=np.random.default_rng(0).choice(visited, _CHECKED_STATES))
        if result.counterexample is not None:
            cross_check_loop(system, at=result.counterexample.states)
        return _drawn(result, system, plot)


@verb
def reach_black_box(
    function: Callable[[Floats], Floats],
    constant: float,
    *,
    initial: BoxLike,
    steps: int,
    avoid: Sequence[SetLike] | None = None,
    goal: SetLike | None = None,
    disturbance: BoxLike | None = None,
    vectorized: bool = False,
    tolerance: float | None = None,
    plot: PathLike | None = None,
    timeout: float | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Reachability:
    """Run ReachLipBnB on x' = function(x). The other keys are those of a problem file.

    Args:
        constant: A global Lipschitz constant of `function` in the 2-norm. It is taken on trust.
        vectorized: `function` takes and returns (batch, n) arrays, not one state.
    """
    from lyapcert.analyses.reach import black_box

    if not callable(function):
        raise InputError(f"function must be callable, not {type(function).__name__}.")
    if not isinstance(constant, Real) or not 0 <= constant < math.inf:
        raise InputError(f"constant must be a finite number of at least 0, not {constant!r}.")
    corners = validate(ProblemKeys, {"time": "discrete", "initial": initial}).initial
    size = max(np.size(corners.lower), np.size(corners.upper)) if corners else 1
    with session(timeout, threads, progress) as budget:
        question = Problem(
            time="discrete",
            modes=[{"A": np.eye(size)}],
            initial=initial,
            steps=steps,
            avoid=avoid,
            goal=goal,
            disturbance=disturbance,
        )
        _check(question, tolerance, plot)
        box = black_box.BlackBox(function, float(constant), bool(vectorized))
        return _drawn(black_box.reach_black_box(box, question, budget, tolerance), question, plot)


def _check(problem: core.Problem, tolerance: float | None, plot: PathLike | None) -> None:
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 < tolerance < math.inf):
        raise InputError(f"tolerance must be a positive number such as 0.01, not {tolerance!r}.")
    if plot is not None:
        from lyapcert.plots.drawing import plot_format

        plot_format(plot)
        check_outputs(plot, inputs=(problem,))


def _drawn(result: Reachability, problem: core.Problem, plot: PathLike | None) -> Reachability:
    if plot is not None:
        from lyapcert.plots.reach import plot_reach

        with keeping(result):
            plot_reach(plot, problem, result)
    return result
