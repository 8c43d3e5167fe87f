"""`lyapcert.attraction` when it finds or enlarges V: the search, the files and the report."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import onnx

from lyapcert.analyses.attraction.analysis import Attraction, attraction
from lyapcert.analyses.handover.analysis import attraction_with_handover
from lyapcert.analyses.training.growth.analysis import control_change, grow
from lyapcert.analyses.verification.guarantees import with_grace
from lyapcert.analyses.verification.trials import Engine
from lyapcert.core.budget import Budget
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.result import HIDDEN, Bracket, Verdict
from lyapcert.core.rounding import shortened
from lyapcert.outputs import Destination
from lyapcert.session import keeping

_CHANGE_SECONDS = 5.0
_RESERVE = 0.1
"""The most of the time that is kept for the work after growth."""


@dataclass(frozen=True, kw_only=True, eq=False)
class GrownAttraction(Attraction):
    """The answer of `attraction` when it trains V: proved or unknown, never refuted.

    Attributes:
        control_change: For each input, a change from the user's controller that occurs in the set,
            and a proved bound on all of them.
        output, controller_output: The files that were written.
        model, controller_model: The trained networks.
    """

    control_change: list[Bracket] | None = None
    output: Path | None = None
    controller_output: Path | None = None
    model: onnx.ModelProto | None = field(default=None, metadata=HIDDEN, repr=False)
    controller_model: onnx.ModelProto | None = field(default=None, metadata=HIDDEN, repr=False)


def grown_attraction(
    problem: Problem,
    given: Network | None,
    engine: Engine,
    destination: Destination,
    budget: Budget,
    *,
    seed: int,
    tune_controller: bool,
    reserve: float,
) -> tuple[Problem, Network | None, GrownAttraction]:
    """Grow the set and write the networks. Return the loop and the V that the result is about.

    Args:
        reserve: The seconds of `budget` that the caller needs afterwards.
    """

    def prove(
        loop: Problem, network: Network, share: Budget, level: float | None, least: float
    ) -> Attraction:
        result = None
        if level or not given:
            least = 0.0 if given else least
            result = attraction(loop, network, share, start=level, least=least, engine=engine)
        if result is None or (given and result.verdict != Verdict.PROVED):
            # The user's V may fail next to x*, where a second function can take over.
            return attraction_with_handover(loop, network, share, engine)
        return result

    compared = tune_controller and problem.controller is not None
    reserve = min(reserve + _CHANGE_SECONDS * compared, _RESERVE * budget.remaining)
    working = budget.within(budget.remaining - reserve)
    grown = grow(problem, given, prove, working, seed=seed, tune_controller=tune_controller)
    result, proved = GrownAttraction(**vars(grown.result)), grown.result.verdict == Verdict.PROVED
    if grown.network is None:
        return grown.problem, None, result
    if compared and proved:
        changes = control_change(problem, grown, with_grace(budget).within(_CHANGE_SECONDS))
        summary = f"{result.summary}\n{_movement(problem, grown.problem, changes)}"
        result = replace(result, summary=summary, control_change=changes)
    controller = (
        grown.problem.controller.network if tune_controller and grown.problem.controller else None
    )
    with keeping(result):
        written = destination.write(grown.network, controller, proved)
    summary = "\n".join([result.summary, *written.remarks])
    return grown.problem, grown.network, replace(result, summary=summary, **vars(written))


def _movement(before: Problem, after: Problem, changes: list[Bracket]) -> str:
    names = before.keys.get("inputs") or [f"u{index + 1}" for index in range(len(changes))]
    bounds = [
        f"{name} by at most {shortened(change.upper, 3, up=True)}"
        for name, change in zip(names, changes, strict=True)
    ]
    text = f"In that set the new controller changes {' and '.join(bounds)}."
    old, new = (p.controller.network.graph(p.equilibrium) for p in (before, after) if p.controller)
    if not np.allclose(old, new, rtol=1e-6, atol=1e-7):
        text += f" At x* it gives {new.tolist()} in place of {old.tolist()}, to rest there."
    return text
