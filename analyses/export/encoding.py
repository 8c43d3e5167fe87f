"""One Lyapunov condition as one MILP, over all modes at once."""

from dataclasses import replace
from typing import Any

from lyapcert.analyses.system.centring import centre
from lyapcert.analyses.system.coverage import require_coverage
from lyapcert.analyses.verification.obligations import obligations
from lyapcert.core.arrays import Ints
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError, LyapcertError
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.sets import Box
from lyapcert.encoders.milp import conditions
from lyapcert.encoders.milp.blocks import on_boundary
from lyapcert.encoders.milp.builder import ProgramBuilder
from lyapcert.encoders.milp.program import Program
from lyapcert.engines.exact import OutOfReach
from lyapcert.engines.pwl.milp.big_m import big_m, given_bounds

CONDITIONS = {"positivity": conditions.positivity, "decrease": conditions.decrease}
DOMAINS = ("box", "boundary")


def encode_condition(
    problem: Problem,
    network: Network,
    condition: str,
    budget: Budget,
    *,
    domain: str = "box",
    box: Box | None = None,
    bounds: Any = "auto",
) -> tuple[Program, dict[str, Ints], str]:
    """Return the program of the worst violation, its named variables, and what bounded it."""
    if condition not in CONDITIONS:
        raise InputError(f"condition must be positivity or decrease, not {condition!r}.")
    conditions.require_encodable(problem, network.graph)
    states = _states(problem, network, domain, box, budget)
    if isinstance(bounds, str):
        method = big_m(bounds, network.graph.kinks * (1 + (condition == "decrease")), budget)
        builder, name, kinks = method.builder(), method.name, None
    else:
        builder, name, kinks = ProgramBuilder(), "given", given_bounds(bounds, network, states)
    x = builder.variables(states)
    named = CONDITIONS[condition](builder, problem, network.graph, x, kinks)
    if domain == "boundary":
        on_boundary(builder, x)
    return builder.finish(named["violation"]), named, name


def _states(
    problem: Problem, network: Network, domain: str, box: Box | None, budget: Budget
) -> Box:
    """Return the box to encode, having checked that the program will mean what it should."""
    if domain not in DOMAINS:
        raise InputError(f"domain must be box or boundary, not {domain!r}.")
    centred = centre(problem, network)
    box = box or problem.region
    try:
        require_coverage(replace(problem, region=box), centred.flows, budget)
    except OutOfReach as limit:
        raise LyapcertError(f"Whether the modes cover the states is undecided: {limit}.") from limit
    if box is None:
        # The unit box stands for all states only in a homogeneous problem; this refuses any other.
        obligations(centred, problem.eps1, problem.eps2)
        return Box(problem.equilibrium - 1.0, problem.equilibrium + 1.0)
    if domain == "boundary":
        raise InputError(
            f"{problem.name}: the boundary of a box decides only a global claim, which has no "
            "region. Use the domain box."
        )
    return box
