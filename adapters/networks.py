"""Reading a network in whichever form it is given, and checking it against its source."""

import math
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeIs

import numpy as np

from lyapcert.core.arrays import Floats
from lyapcert.core.errors import InputError
from lyapcert.core.network import Inputs, Network
from lyapcert.core.problem import Problem
from lyapcert.core.properties import Property
from lyapcert.core.sets import Box

if TYPE_CHECKING:
    import onnx
    import torch

type NetworkLike = "str | os.PathLike[str] | onnx.ModelProto | torch.nn.Module | Network"

_PICKLE_SUFFIXES = {".pt", ".pth", ".pkl", ".pickle", ".ckpt"}
_CHECKED_STATES = 24
_CHECKED_SIGNALS = 2**20
"""A large network is checked on fewer states, so that all their signals number about this many."""


def load_network(
    source: NetworkLike,
    inputs: Inputs = None,
    *,
    output: str | int | None = None,
) -> Network:
    """Import a network from an ONNX file, an ONNX model or a torch module.

    Args:
        inputs: The size or the shape of one sample, for a network that does not declare it.
        output: The name or the position of the one output to read, of a model that has several.
    """
    if isinstance(source, Network):
        if output is not None:
            raise InputError(f"{source.name} is read already; choose its output when reading it.")
        return source
    if is_module(source):
        from lyapcert.adapters.torch.reader import read_module

        return read_module(source, inputs, output=output)
    joined = sum(inputs) if isinstance(inputs, list) else inputs
    size = math.prod(joined) if isinstance(joined, tuple) else joined
    return _read_onnx(source, inputs=size, output=output)


def load_for_property(source: NetworkLike, asked: Property) -> Network:
    """Import the network of a VNN-LIB property. Version 2.0 declares shapes, which must match."""
    if asked.network is None or isinstance(source, Network) or is_module(source):
        return load_network(source, asked.sizes[0])
    network = _read_onnx(source, shapes=[variable.shape for variable in asked.inputs])
    found, declared = (
        ", ".join(str(list(port.shape)) for port in ports)
        for ports in (network.model.outputs, asked.outputs)
    )
    if found != declared:
        raise InputError(
            f"{asked.name} declares outputs of shape {declared}, but {network.name} has {found}. "
            "Declare the model's outputs in its own order and with its shapes."
        )
    return network


def cross_check(network: Network, where: Box | Floats) -> bool:
    """Refuse a network whose graph differs from its ONNX model or torch module as that runs.

    Args:
        where: Rows of inputs, or a box from across which they are taken.

    Returns:
        Whether anything ran. A formula has no model, and some old models have no runtime.
    """
    from lyapcert.adapters.onnx import Source
    from lyapcert.adapters.onnx.runtime import check_states

    if not isinstance(network.model, Source):
        return False
    x = _states(where)
    if x.shape[1] != network.graph.inputs:
        return False  # The caller has its own message for a network of the wrong size.
    return check_states(network, x[: max(2, _CHECKED_SIGNALS // network.graph.signals)])


def cross_check_loop(
    problem: Problem, lyapunov: Network | None = None, at: Floats | None = None
) -> None:
    """`cross_check` the controller, the plant and V: across the region, or `at` one state.

    The plant gets the controller's output, and V is checked at the next state too.
    """
    where = (problem.region or problem.initial) if at is None else at
    if where is None:
        return
    arguments = x = _states(where)
    with np.errstate(all="ignore"):
        if (controller := problem.controller) is not None:
            cross_check(controller.network, x)
            u = controller.network.graph(x).clip(controller.lower, controller.upper)
            arguments = np.hstack([x, u])
        plant = problem.dynamics
        if plant is not None and cross_check(plant, arguments) and problem.discrete:
            x = np.vstack([x, plant.graph(arguments)])
    if lyapunov is not None:
        cross_check(lyapunov, x)


def _states(where: Box | Floats) -> Floats:
    """Return rows of states. Of a box: its two extreme corners, other corners and inner states."""
    from lyapcert.adapters.onnx.runtime import irregular

    if not isinstance(where, Box):
        return np.atleast_2d(where).astype(float)
    offsets = irregular(_CHECKED_STATES, len(where.lower))
    offsets[::3] = np.sign(offsets[::3])
    offsets[:2] = [[1.0], [-1.0]]
    with np.errstate(invalid="ignore"):
        return where.centre + where.radius * offsets


def is_module(source: object) -> TypeIs[torch.nn.Module]:
    """Whoever holds a torch module has imported torch, so nobody else pays for that import."""
    return "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module)


def _read_onnx(source: object, **options: Any) -> Network:
    from onnx import ModelProto

    from lyapcert.adapters.onnx import read_network

    if not isinstance(source, str | os.PathLike | ModelProto):
        raise InputError(
            "A network is the path of an ONNX file, an onnx.ModelProto or a torch.nn.Module, "
            f"not {type(source).__name__}."
        )
    if not isinstance(source, ModelProto) and Path(source).suffix.lower() in _PICKLE_SUFFIXES:
        raise InputError(
            f"{source}: a checkpoint is a pickle, and loading one can run code. Export the module "
            "with torch.onnx.export, or load it yourself and pass it to lyapcert in Python."
        )
    return read_network(source, **options)
