"""Making x* an exact equilibrium where the stored numbers miss it by rounding alone."""

from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from lyapcert.core.arrays import ROUNDOFF, Bools, Floats, Rationals
from lyapcert.core.builder import Builder
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Graph
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.rational import exact_bias, rationals, round_up, stage_input, stage_output
from lyapcert.encoders.dynamics import Flow, closed_loop

_ROUNDINGS = 8
"""How many roundings of a sum's terms may explain a miss."""


@dataclass(frozen=True, eq=False)
class Centred:
    """A problem and its V, with V(x*) = 0 and with x* fixed by every flow that holds it.

    Attributes:
        residual: The largest miss that was set to zero; 0 if nothing was recentred.
    """

    problem: Problem
    lyapunov: Graph
    flows: tuple[Flow, ...]
    residual: float


@dataclass(frozen=True, eq=False)
class _Snapped:
    """A graph whose nearby kinks were moved onto x*, and its outputs there."""

    graph: Graph
    residual: Fraction
    outputs: Rationals
    tolerance: Floats


def centre(problem: Problem, network: Network) -> Centred:
    """Recentre the system and the Lyapunov `network`."""
    graph = network.graph
    if graph.inputs != problem.states:
        raise InputError(
            f"{network.name} has {graph.inputs} inputs, but {problem.name} has {problem.states} "
            "states. Give a network with one input for each state."
        )
    if len(graph.outputs) != 1:
        raise InputError(
            f"{network.name} has {len(graph.outputs)} outputs. A Lyapunov network has one, V(x)."
        )
    flows, residual = centre_flows(problem)
    snapped = _snap_kinks(graph, problem.equilibrium, network.roundoff)
    lyapunov = _lowered(snapped.graph, snapped.outputs)
    return Centred(problem, lyapunov, flows, max(residual, round_up(snapped.residual)))


def centre_flows(problem: Problem) -> tuple[tuple[Flow, ...], float]:
    """Return the recentred flows of `problem`, and the largest miss that was set to zero."""
    x = problem.equilibrium
    networks = [problem.dynamics, problem.controller and problem.controller.network]
    roundoff = max([ROUNDOFF] + [network.roundoff for network in networks if network])
    flows, misses = [], [Fraction(0)]
    for flow in closed_loop(problem):
        guard = _snap_kinks(flow.guard, x, ROUNDOFF)
        offsets = np.where(_explained(guard.outputs, guard.tolerance), guard.outputs, 0)
        field = _snap_kinks(flow.field, x, roundoff)
        miss = np.zeros(problem.states, object)
        if (guard.outputs <= offsets).all():
            miss = field.outputs - rationals(x) if problem.discrete else field.outputs
            if not _explained(miss, field.tolerance).all():
                raise _not_an_equilibrium(problem, flow, miss.astype(float))
        flows.append(Flow(flow.mode, _lowered(field.graph, miss), _lowered(guard.graph, offsets)))
        misses += [field.residual, *abs(offsets), *abs(miss)]
    return tuple(flows), round_up(max(misses))


def snapped_at(network: Network, x: Floats) -> Graph:
    """Return the graph of `network` with the kinks that miss `x` by rounding moved onto it."""
    return _snap_kinks(network.graph, x, network.roundoff).graph


def _snap_kinks(graph: Graph, x: Floats, roundoff: float) -> _Snapped:
    """Move onto `x` each kink that misses it by no more than rounding explains.

    Errors of different signals add in squares. Adding their magnitudes would grow so fast with
    depth that a float32 network could explain any miss.
    """
    if not x.any() and not graph.biased:
        count = len(graph.outputs)
        return _Snapped(graph, Fraction(0), rationals(np.zeros(count)), np.zeros(count))
    values, errors = np.empty(graph.signals, object), np.empty(graph.signals)
    values[: graph.inputs], errors[: graph.inputs] = rationals(x), roundoff * np.abs(x)
    stages, misses = [], [Fraction(0)]
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        z = stage_input(stage, values)
        terms = abs(stage.weight) @ np.abs(values[stage.reads].astype(float)) + np.abs(stage.bias)
        inherited = np.sqrt(stage.weight**2 @ errors[stage.reads] ** 2)
        tolerance = np.hypot(inherited, _ROUNDINGS * roundoff * terms)
        miss = np.where(stage.bends & _explained(z, tolerance), z, 0)
        if miss.any():
            bias = exact_bias(stage) - miss
            stage = replace(stage, bias=bias.astype(float), exact={**stage.exact, "bias": bias})
            misses.extend(abs(miss))
            z = z - miss
        slopes = np.where(z < 0, stage.left, stage.right)
        values[span] = stage_output(stage, z, z)
        errors[span] = tolerance * np.where(z == 0, stage.steepest, np.abs(slopes))
        stages.append(stage)
    snapped = replace(graph, stages=tuple(stages))
    return _Snapped(snapped, max(misses), values[graph.outputs], errors[graph.outputs])


def _explained(miss: Rationals, tolerance: Floats) -> Bools:
    return np.isfinite(tolerance) & (np.abs(miss.astype(float)) <= tolerance)


def _lowered(graph: Graph, amounts: Rationals) -> Graph:
    """Return graph(x) - amounts."""
    if not amounts.any():
        return graph
    builder = Builder(graph.inputs)
    outputs = builder.call(graph, builder.input)
    return builder.finish(builder.combine((1.0, outputs), bias=-rationals(amounts)))


def _not_an_equilibrium(problem: Problem, flow: Flow, miss: Floats) -> InputError:
    return InputError(
        f"{problem.name}: {problem.equilibrium.tolist()} is not an equilibrium: mode {flow.mode} "
        f"moves it by {np.abs(miss).max():.3g}, more than rounding explains. Every mode that "
        "holds the equilibrium must fix it."
    )
