"""Building a problem from its keys, and checking that they fit together."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lyapcert.adapters.networks import Inputs, load_network
from lyapcert.adapters.problem_file import schema
from lyapcert.core.arrays import Floats
from lyapcert.core.errors import InputError
from lyapcert.core.network import Network
from lyapcert.core.problem import Controller, EquilibriumOutside, Mode, Problem
from lyapcert.core.sets import Box, Polytope


def build_problem(document: Any, name: str, folder: Path) -> Problem:
    """Validate the keys in `document`. Errors start with `name`; paths start from `folder`."""
    try:
        problem = _assemble(schema.validate(document), folder)
        _check_question(problem)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    problem = replace(problem, name=name)
    _check_equilibrium(problem)
    return problem


def _assemble(keys: schema.ProblemKeys, folder: Path) -> Problem:
    if bool(keys.modes) == (keys.dynamics is not None):
        found = "both" if keys.modes else "neither"
        raise InputError(f"the system needs either 'modes' or 'dynamics'; found {found}.")
    states = _stated_size(keys)
    controller, dynamics, controls = None, None, 0
    if keys.controller is not None:
        controller = _controller(keys.controller, states, folder)
        states, controls = states or controller.network.graph.inputs, len(controller.lower)
    if keys.dynamics is not None:
        parts = [states, controls] if states else None
        dynamics = _network("dynamics", keys.dynamics, parts, folder)
        _check_dynamics(dynamics, states or len(dynamics.graph.outputs), controls)
        states = len(dynamics.graph.outputs)
    if not states:
        raise InputError("modes[0].A is empty. It needs a row and a column for each state.")
    if states > schema.MAX_STATES:
        raise InputError(f"the system has {states} states, and the limit is {schema.MAX_STATES}.")
    return Problem(
        time=keys.time,
        equilibrium=_vector("equilibrium", keys.equilibrium, states),
        modes=_modes(keys.modes or [], states, controls),
        dynamics=dynamics,
        controller=controller,
        region=_box("region", keys.region, states),
        eps1=keys.eps1,
        eps2=keys.eps2,
        initial=_box("initial", keys.initial, states),
        steps=keys.steps,
        avoid=tuple(_set(f"avoid[{i}]", part, states) for i, part in enumerate(keys.avoid or [])),
        goal=None if keys.goal is None else _set("goal", keys.goal, states),
        disturbance=_box("disturbance", keys.disturbance, states),
    )


def _stated_size(keys: schema.ProblemKeys) -> int | None:
    """Return the number of states, if it shows without reading a network."""
    if keys.modes:
        return len(keys.modes[0].A) or None
    vectors = [keys.equilibrium, *(box.lower for box in (keys.region, keys.initial) if box)]
    return next((len(vector) for vector in vectors if isinstance(vector, list) and vector), None)


def _network(key: str, source: Any, inputs: Inputs, folder: Path) -> Network:
    if source is None or isinstance(source, int | float | list | dict):
        raise InputError(f"{key}: expected the path of an ONNX file.")
    try:
        is_path = isinstance(source, str | os.PathLike)
        return load_network(folder / source if is_path else source, inputs)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def _controller(keys: schema.ControllerKeys, states: int | None, folder: Path) -> Controller:
    network = _network("controller.onnx", keys.onnx, states, folder)
    if states and network.graph.inputs != states:
        raise InputError(
            f"controller.onnx: {network.name} has {network.graph.inputs} inputs, "
            f"but the system has {states} states."
        )
    controls = len(network.graph.outputs)
    return Controller(network, *_limits("controller", keys, controls, "output of the controller"))


def _check_dynamics(network: Network, states: int, controls: int) -> None:
    inputs, outputs = network.graph.inputs, len(network.graph.outputs)
    if (inputs, outputs) != (states + controls, states):
        lacks_controller = not controls and inputs > outputs == states
        raise InputError(
            f"dynamics: {network.name} has {inputs} inputs and {outputs} outputs, but {states} "
            f"states and {controls} controls need {states + controls} and {states}."
            + (" If it is f(x, u), add a 'controller'." if lacks_controller else "")
        )


def _modes(modes: list[schema.ModeKeys], states: int, controls: int) -> tuple[Mode, ...]:
    if modes and controls and all(mode.B is None for mode in modes):
        raise InputError("the controller has no effect, since no mode has a 'B'. Add B.")
    return tuple(_mode(f"modes[{i}]", mode, states, controls) for i, mode in enumerate(modes))


def _mode(key: str, keys: schema.ModeKeys, states: int, controls: int) -> Mode:
    if keys.B is not None and not controls:
        raise InputError(
            f"{key}.B: there is no 'controller' to give u. Add one, or for linear feedback "
            "u = K x, write A + B K as A."
        )
    drift = _matrix(f"{key}.A", keys.A, (states, states), "states x states")
    gain = np.zeros((states, controls))
    if keys.B is not None:
        gain = _matrix(f"{key}.B", keys.B, gain.shape, "states x outputs of the controller")
    return Mode(drift, gain, _vector(f"{key}.c", keys.c, states), _polytope(key, keys, states))


def _polytope(key: str, keys: schema.ModeKeys | schema.SetKeys, states: int) -> Polytope:
    if keys.P is None and keys.q is not None:
        raise InputError(f"{key}: 'q' needs a 'P', for the set P x <= q.")
    rows = np.empty((0, states))
    if keys.P:
        rows = _matrix(f"{key}.P", keys.P, (len(keys.P), states), "inequalities x states")
    return Polytope(rows, _vector(f"{key}.q", keys.q, len(rows), "row of P"))


def _set(key: str, keys: schema.SetKeys, states: int) -> Polytope:
    is_box = keys.lower is not None or keys.upper is not None
    if is_box == (keys.P is not None or keys.q is not None):
        raise InputError(f"{key}: a set has either 'lower' and 'upper', or 'P' and 'q'.")
    if not is_box:
        return _polytope(key, keys, states)
    faces = Box(*_limits(key, keys, states)).polytope
    finite = np.isfinite(faces.q)
    return Polytope(faces.P[finite], faces.q[finite])


def _box(key: str, keys: schema.BoxKeys | None, states: int) -> Box | None:
    return None if keys is None else Box(*_limits(key, keys, states))


def _limits(
    key: str,
    keys: schema.BoxKeys | schema.SetKeys | schema.ControllerKeys,
    size: int,
    each: str = "state",
) -> tuple[Floats, Floats]:
    lower = _vector(f"{key}.lower", keys.lower, size, each, -np.inf)
    upper = _vector(f"{key}.upper", keys.upper, size, each, np.inf)
    empty = (lower > upper) | (lower == np.inf) | (upper == -np.inf)
    if empty.any():
        at = empty.argmax()
        raise InputError(
            f"{key}: no number lies from lower[{at}] = {lower[at]} up to upper[{at}] = {upper[at]}."
        )
    return lower, upper


def _vector(
    key: str,
    given: list[float] | float | None,
    size: int,
    each: str = "state",
    default: float = 0.0,
) -> Floats:
    if isinstance(given, list) and len(given) != size:
        raise InputError(f"{key} has length {len(given)}, but needs {size}: one for each {each}.")
    return np.full(size, default if given is None else given, float)


def _matrix(key: str, rows: list[list[float]], shape: tuple[int, ...], meaning: str) -> Floats:
    found = (len(rows), len(rows[0]) if rows else 0)
    if found != shape:
        raise InputError(
            f"{key} is {found[0]} x {found[1]}, but must be {shape[0]} x {shape[1]} ({meaning})."
        )
    return np.array(rows, float)


def _check_question(problem: Problem) -> None:
    if problem.discrete and problem.eps2 is not None and problem.eps2 > 1:
        raise InputError(
            f"eps2 is {problem.eps2}, but in discrete time V(x') <= (1 - eps2) V(x) can only hold "
            "for eps2 <= 1. It is the share of V that each step must remove."
        )


def _check_equilibrium(problem: Problem) -> None:
    if (region := problem.region) is not None:
        outside = (problem.equilibrium <= region.lower) | (problem.equilibrium >= region.upper)
        if outside.any():
            at = outside.argmax()
            raise EquilibriumOutside(
                f"{problem.name}: "
                f"the equilibrium must lie in the interior of the region, but equilibrium[{at}] = "
                f"{problem.equilibrium[at]} is not strictly between {region.lower[at]} and "
                f"{region.upper[at]}. Widen 'region', or correct 'equilibrium' (the origin by "
                "default).",
                problem,
            )
