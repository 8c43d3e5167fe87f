"""Building a problem from its keys, and checking that they fit together."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lyapcert.adapters.networks import Inputs, load_network
from lyapcert.adapters.problem_file import schema
from lyapcert.core.arrays import Floats
from lyapcert.core.builder import Builder
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Stage
from lyapcert.core.network import Network, Tensor
from lyapcert.core.problem import Controller, EquilibriumOutside, FormulaMode, Mode, Problem
from lyapcert.core.sets import Box, Polytope
from lyapcert.core.units import TwoSlope

FORMULAS = "the formulas"
"""The name of a network that was lowered from formulas."""


def build_problem(document: Any, name: str, folder: Path) -> Problem:
    """Validate the keys in `document`. Errors start with `name`; paths start from `folder`.

    With `equilibrium: nearest`, x* is left at the origin, for the caller to find.
    """
    try:
        keys = schema.validate(schema.ProblemKeys, document)
        problem = _assemble(keys, folder)
        problem = replace(problem, name=name, keys=_plain(keys))
        _check_question(problem)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    if keys.equilibrium != schema.NEAREST:
        _check_equilibrium(problem)
    return problem


def _plain(value: Any) -> Any:
    """Return the keys that are set, as dictionaries and lists."""
    if isinstance(value, schema.Keys):
        return {key: _plain(item) for key, item in value if item is not None}
    nested = isinstance(value, list) and value and isinstance(value[0], schema.Keys)
    return [_plain(item) for item in value] if nested else value


def _assemble(keys: schema.ProblemKeys, folder: Path) -> Problem:
    if bool(keys.modes) == (keys.dynamics is not None):
        found = "both" if keys.modes else "neither"
        raise InputError(f"the system needs either 'modes' or 'dynamics'; found {found}.")
    formulas = _formulas(keys)
    names = _state_names(keys, formulas)
    states, controls = _load_networks(keys, len(names) if formulas else _stated_size(keys), folder)
    if names and len(names) != states:
        raise InputError(f"state_names has {len(names)} names, but there are {states} states.")
    stated = None if keys.equilibrium == schema.NEAREST else keys.equilibrium
    equilibrium = _vector("equilibrium", stated, states)
    controller, control_limits = _controller(keys.controller, equilibrium, controls)
    ranges = _ranges(keys)
    plants = _lowered(formulas, keys, names, controls, list(ranges))
    return Problem(
        time=keys.time,
        equilibrium=equilibrium,
        modes=_modes(keys.modes or [], plants, states, controls),
        dynamics=plants.get("dynamics", keys.dynamics),  # type: ignore[arg-type]
        controller=controller,
        control_limits=control_limits,
        ranges=Box(*np.array(list(ranges.values())).reshape(-1, 2).T),
        range_names=tuple(ranges),
        state_names=tuple(names),
        region=_box("region", keys.region, states),
        eps1=keys.eps1,
        eps2=keys.eps2,
        initial=_box("initial", keys.initial, states),
        steps=keys.steps,
        avoid=tuple(_set(f"avoid[{i}]", part, states) for i, part in enumerate(keys.avoid or [])),
        goal=None if keys.goal is None else _set("goal", keys.goal, states),
        disturbance=_box("disturbance", keys.disturbance, states),
    )


def _formulas(keys: schema.ProblemKeys) -> dict[str, dict[str, Any]]:
    """Return each mapping from states to formulas, by its key."""
    if isinstance(keys.dynamics, dict):
        return {"dynamics": keys.dynamics}
    modes = enumerate(keys.modes or [])
    return {f"modes[{i}].dynamics": mode.dynamics for i, mode in modes if mode.dynamics}


def _state_names(keys: schema.ProblemKeys, formulas: dict[str, dict[str, Any]]) -> list[str]:
    names, source = keys.state_names or [], "state_names"
    for key, listed in formulas.items():
        if not names:
            names, source = list(listed), key
        elif set(listed) != set(names):
            raise InputError(
                f"{key} has the states {', '.join(listed):.200}, but {source} has "
                f"{', '.join(names):.200}. List the same states."
            )
    return names


def _stated_size(keys: schema.ProblemKeys) -> int | None:
    """Return the number of states, if it shows without reading a network."""
    if keys.modes:
        if keys.modes[0].A is None:
            raise InputError("modes[0]: the key 'A' is missing. Give it, or 'dynamics'.")
        return len(keys.modes[0].A) or None
    vectors = [keys.equilibrium, *(box.lower for box in (keys.region, keys.initial) if box)]
    vectors += (keys.controller and keys.controller.gain) or []
    return next((len(vector) for vector in vectors if isinstance(vector, list) and vector), None)


def _load_networks(keys: schema.ProblemKeys, states: int | None, folder: Path) -> tuple[int, int]:
    """Put each network in the place of its path. Return the numbers of states and of controls."""
    controls = _stated_controls(keys)
    if (given := keys.controller) is not None and given.onnx is not None:
        given.onnx = policy = _network("controller.onnx", given.onnx, states, folder, given.output)
        if states and policy.graph.inputs != states:
            raise InputError(
                f"controller.onnx: {policy.name} has {policy.graph.inputs} inputs, "
                f"but the system has {states} states."
            )
        states, controls, given.output = policy.graph.inputs, len(policy.graph.outputs), None
    if keys.dynamics is not None and not isinstance(keys.dynamics, dict):
        parts = [states, controls] if states and controls is not None else None
        keys.dynamics = plant = _network("dynamics", keys.dynamics, parts, folder)
        states = states or len(plant.graph.outputs)
        controls = max(plant.graph.inputs - states, 1) if controls is None else controls
        _check_dynamics(plant, states, controls)
    if not states:
        raise InputError("modes[0].A is empty. It needs a row and a column for each state.")
    if states > schema.MAX_STATES:
        raise InputError(f"the system has {states} states, and the limit is {schema.MAX_STATES}.")
    controls = 1 if controls is None else controls
    if keys.inputs and len(keys.inputs) != controls:
        raise InputError(
            f"inputs has {len(keys.inputs)} names, but the controller has {controls} outputs."
            if controls
            else "inputs: there is no 'controller' to give them. Add one with 'onnx' or 'gain', or "
            "with its limits alone to have it designed."
        )
    return states, controls


def _stated_controls(keys: schema.ProblemKeys) -> int | None:
    """Return the number of controls, if it shows without reading a network."""
    if (given := keys.controller) is None:
        return 0
    rows = [mode.B[0] for mode in keys.modes or [] if mode.B]
    vectors = [given.gain, keys.inputs, *rows, given.lower, given.upper]
    return next((len(vector) for vector in vectors if isinstance(vector, list) and vector), None)


def _network(
    key: str, source: Any, inputs: Inputs, folder: Path, output: str | int | None = None
) -> Network:
    if isinstance(source, int | float | list | dict):
        formulas = ", or a formula for each state, as in {x: 0.5*x}" if key == "dynamics" else ""
        raise InputError(f"{key}: expected the path of an ONNX file{formulas}.")
    try:
        is_path = isinstance(source, str | os.PathLike)
        return load_network(folder / source if is_path else source, inputs, output=output)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def _controller(
    keys: schema.ControllerKeys | None, equilibrium: Floats, controls: int
) -> tuple[Controller | None, Box | None]:
    """Return the controller, or else the limits of one that is still to be designed."""
    if keys is None:
        return None, None
    if keys.onnx is not None and keys.gain is not None:
        raise InputError("controller: found both 'onnx' and 'gain'. Keep one.")
    for key, owner in (("offset", "gain"), ("output", "onnx")):
        if getattr(keys, key) is not None and getattr(keys, owner) is None:
            raise InputError(f"controller: {key!r} belongs to {owner!r}, which is missing.")
    limits = _limits("controller", keys, controls, "output of the controller")
    if keys.onnx is not None:
        return Controller(keys.onnx, *limits), None
    if keys.gain is None:
        return None, Box(*limits)
    gain = _matrix("controller.gain", keys.gain, (controls, len(equilibrium)), "controls x states")
    offset = _vector("controller.offset", keys.offset, controls, "row of the gain")
    return Controller(_feedback(gain, offset, equilibrium), *limits, offset), None


def _feedback(gain: Floats, offset: Floats, equilibrium: Floats) -> Network:
    """Return offset - gain (x - x*), as a network in which the gain can be tuned."""
    builder = Builder(len(equilibrium))
    x = builder.input
    error = builder.combine((1.0, x), bias=-equilibrium) if equilibrium.any() else x
    origin = {"weight": np.arange(gain.size)}
    u = builder.add(Stage(error, -gain, offset, TwoSlope.identity(len(gain)), origin=origin))
    tensor = Tensor("weight", gain.shape, gain.dtype, slice(0, gain.size))
    return Network(builder.finish(u), "the gain", parameters=-gain.ravel(), tensors=(tensor,))


def _check_dynamics(network: Network, states: int, controls: int) -> None:
    inputs, outputs = network.graph.inputs, len(network.graph.outputs)
    if (inputs, outputs) != (states + controls, states):
        lacks_controller = not controls and inputs > outputs == states
        raise InputError(
            f"dynamics: {network.name} has {inputs} inputs and {outputs} outputs, but {states} "
            f"states and {controls} controls need {states + controls} and {states}."
            + (" If it is f(x, u), add a 'controller'." if lacks_controller else "")
        )


def _ranges(keys: schema.ProblemKeys) -> dict[str, tuple[float, float]]:
    """Return the parameters that have a range. One of no width becomes its number."""
    ranges = {}
    parameters: dict[str, Any] = keys.parameters or {}
    for name, value in parameters.items():
        if isinstance(value, dict):
            lower, upper = value["lower"], value["upper"]
            if lower > upper:
                raise InputError(f"parameters.{name}: no number lies from {lower} up to {upper}.")
            if lower < upper:
                ranges[name] = lower, upper
            else:
                parameters[name] = lower
    return ranges


def _lowered(
    formulas: dict[str, dict[str, Any]],
    keys: schema.ProblemKeys,
    states: list[str],
    controls: int,
    ranged: list[str],
) -> dict[str, Network]:
    """Return each set of formulas as a network of (x, u, p)."""
    plants, inputs = {}, keys.inputs or []
    if formulas:
        from lyapcert.adapters.formulas import Scope

        if controls and not inputs:
            raise InputError(
                "the formulas need a name for each output of the controller. Add `inputs: [u]`."
            )
        scope = Scope(states, inputs, ranged, keys.parameters or {})
        for key, listed in formulas.items():
            graph = scope.lower({f"{key}.{state}": listed[state] for state in states})
            plants[key] = Network(graph, FORMULAS)
    read = np.zeros(len(inputs) + len(ranged), bool)
    for graph in (plant.graph for plant in plants.values()):
        read |= graph.needed(graph.outputs)[len(states) : graph.inputs]
    for name, is_read in zip(ranged, read[len(inputs) :], strict=True):
        if not is_read:
            raise InputError(f"parameters.{name}: no formula reads this range. Use or remove it.")
    has_matrix = any(mode.B is not None for mode in keys.modes or [])
    if formulas and controls and not read[:controls].any() and not has_matrix:
        raise InputError(f"the controller has no effect, since no formula reads {inputs[0]}.")
    return plants


def _modes(
    modes: list[schema.ModeKeys], plants: dict[str, Network], states: int, controls: int
) -> tuple[Mode | FormulaMode, ...]:
    if modes and controls and not plants and all(mode.B is None for mode in modes):
        raise InputError("the controller has no effect, since no mode has a 'B'. Add B.")
    return tuple(
        _mode(f"modes[{i}]", mode, plants.get(f"modes[{i}].dynamics"), states, controls)
        for i, mode in enumerate(modes)
    )


def _mode(
    key: str, keys: schema.ModeKeys, plant: Network | None, states: int, controls: int
) -> Mode | FormulaMode:
    if plant is not None:
        if (keys.A, keys.B, keys.c) != (None, None, None):
            raise InputError(f"{key}: 'dynamics' takes the place of 'A', 'B' and 'c'. Keep either.")
        return FormulaMode(plant, _polytope(key, keys, states))
    if keys.A is None:
        raise InputError(f"{key}: the key 'A' is missing. Give it, or 'dynamics'.")
    if keys.B is not None and not controls:
        raise InputError(
            f"{key}.B: there is no 'controller' to give u. Add one, such as {{gain: K}} for "
            "u = -K x."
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


def build_box(name: str, given: Any, size: int) -> Box:
    """Return the argument `name`, a box of `size` states in any form that `region` takes."""
    try:
        keys = schema.validate(schema.BoxKeys, given)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    return Box(*_limits(name, keys, size))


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
    if problem.control_limits is not None and problem.keys.get("equilibrium") == schema.NEAREST:
        raise InputError(
            "equilibrium: 'nearest' needs a controller. Give the state that it is to hold."
        )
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
