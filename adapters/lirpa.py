"""Big-M constants from auto_LiRPA (Xu et al., 2020): IBP, CROWN and alpha-CROWN.

Version 0.3, from PyPI, and 0.7, from its repository, were both written for an older torch. So the
library is only used inside `auto_lirpa()`, which supplies what it misses and undoes its changes.
"""

import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import replace
from importlib import import_module
from inspect import signature
from io import StringIO
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.onnx.utils import _optimize_graph

from lyapcert.core.arrays import Floats, Ints, dense
from lyapcert.core.errors import InputError
from lyapcert.core.folding import fold
from lyapcert.core.graph import Graph, piecewise_linear
from lyapcert.core.intervals import extent, interval_bounds
from lyapcert.core.sets import Box
from lyapcert.core.units import Sloped

METHODS = {"ibp": "IBP", "crown": "backward", "alpha-crown": "CROWN-Optimized"}

_PADDING = 2.0**-42
"""Covers auto_LiRPA's rounding in float64, relative to a unit's interval bound."""
_MOST_UNITS = 10_000
"""The module's weights are dense, so its memory grows with the square of this."""
_OPTIONS = {
    "conv_mode": "matrix",
    "sparse_intermediate_bounds": False,
    "sparse_features_alpha": False,
}
"""Version 0.3 otherwise takes a sum of layers for a convolution, and fails in alpha-CROWN."""
_ACTIVATIONS = ("BoundRelu", "BoundLeakyRelu", "BoundAbs")
_OLD_NUMPY_MODULE = "numpy.lib.arraysetops"


def graph_bounds(
    graph: Graph[Sloped], boxes: Sequence[Box], method: str, threads: int = 1
) -> list[Box]:
    """Bound every signal's z over each box, in one batch. No bound is looser than the interval's.

    A gated unit multiplies its z by a switch that is free in [0, 1] unless its gate's sign is
    known. A second pass uses the signs that the first one settled.
    """
    known = [interval_bounds(graph, box).before for box in boxes]
    folded = fold(graph)
    hidden = piecewise_linear(replace(folded.graph, stages=folded.graph.stages[:-1]))
    units = folded.signals[graph.inputs :]
    if len(units) > _MOST_UNITS:
        raise InputError(
            f"auto_LiRPA bounds are limited to {_MOST_UNITS:,} units, and this MILP has "
            f"{len(units):,}. Use --bounds interval."
        )
    if not len(units):
        return known
    padding = np.array([_PADDING * extent(bounds)[units] for bounds in known])
    with auto_lirpa() as library, _settings(torch.float64, threads):
        module = _UnitInputs(hidden)
        gates = folded.signals[module.gates]
        example = torch.zeros(len(boxes), graph.inputs + len(gates))
        for _ in range(1 + graph.gated):
            bounded = library.BoundedModule(module, example, dict(_OPTIONS), device="cpu")
            x = _perturbed(library, *_with_switches(boxes, known, gates), example)
            lower, upper = map(_array, bounded.compute_bounds(x=(x,), method=METHODS[method]))
            for bounds, low, high in zip(known, lower - padding, upper + padding, strict=True):
                bounds.lower[units] = np.fmax(bounds.lower[units], low)
                bounds.upper[units] = np.fmin(bounds.upper[units], high)
            known = [
                interval_bounds(graph, *pair).before for pair in zip(boxes, known, strict=True)
            ]
    return known


def module_bounds(bounded: Any, box: Box) -> list[tuple[Floats, Floats]]:
    """Return CROWN's bounds over `box` on the input of each activation of a `BoundedModule`."""
    activations = [node for node in bounded.children() if type(node).__name__ in _ACTIVATIONS]
    for node in activations:
        slope = (node.attr or {}).get("alpha", 0)
        if not 0 <= slope <= 1:
            raise InputError(
                f"auto_LiRPA's bounds are unsound for the leaky ReLU slope {slope:g} of this "
                'BoundedModule. Pass bounds="crown", which rewrites such units.'
            )
    example = bounded.global_input
    example = (example[0] if isinstance(example, tuple) else example)[:1]
    layers = []
    with auto_lirpa() as library, _settings(example.dtype, 1), torch.no_grad():
        x = _perturbed(library, box.lower, box.upper, example)
        for node in activations:
            found = bounded.compute_bounds(
                (x,), method="CROWN", final_node_name=node.inputs[0].name
            )
            lower, upper = (_array(bound).ravel() for bound in found)
            padding = 2**10 * torch.finfo(example.dtype).eps * np.abs([lower, upper]).max()
            layers.append((lower - padding, upper + padding))
    return layers


def _with_switches(
    boxes: Sequence[Box], known: Sequence[Box], gates: Ints
) -> tuple[Floats, Floats]:
    pairs = list(zip(boxes, known, strict=True))
    lower = [np.append(box.lower, bounds.lower[gates] > 0) for box, bounds in pairs]
    upper = [np.append(box.upper, bounds.upper[gates] >= 0) for box, bounds in pairs]
    return np.array(lower), np.array(upper)


def _perturbed(library: ModuleType, lower: Floats, upper: Floats, like: torch.Tensor) -> Any:
    low, high = (torch.tensor(end).to(like).reshape(like.shape) for end in (lower, upper))
    perturbation = library.PerturbationLpNorm(norm=np.inf, x_L=low, x_U=high)
    return library.BoundedTensor(0.5 * low + 0.5 * high, perturbation)


def _array(tensor: torch.Tensor) -> Floats:
    return tensor.detach().cpu().double().numpy()


@contextmanager
def _settings(dtype: torch.dtype, threads: int) -> Iterator[None]:
    """auto_LiRPA makes tensors of the default dtype, and alpha-CROWN needs gradients and prints."""
    before = torch.get_default_dtype(), torch.get_num_threads()
    torch.set_default_dtype(dtype)
    torch.set_num_threads(threads)
    try:
        with torch.enable_grad(), redirect_stdout(StringIO()):
            yield
    finally:
        torch.set_default_dtype(before[0])
        torch.set_num_threads(before[1])


class _UnitInputs(nn.Module):
    """Maps the inputs, then a switch in [0, 1] for each gated unit, to the z of every unit.

    A unit is `left * z + (right - left) * r`, where r is relu(z), or the switch times z if it is
    gated. auto_LiRPA's own leaky ReLU is unsound for slopes outside [0, 1].

    Attributes:
        gates: The gate of each switch.
    """

    def __init__(self, graph: Graph[Sloped]) -> None:
        super().__init__()
        gated = [stage.unit.gates for stage in graph.stages if stage.unit.gates is not None]
        self.gates = np.concatenate([np.empty(0, np.int64), *gated])
        self.stages = nn.ModuleList()
        width, switch = graph.inputs + len(self.gates), graph.inputs
        for index, (stage, span) in enumerate(zip(graph.stages, graph.spans, strict=True)):
            weight = np.zeros((stage.size, span.start))
            np.add.at(weight.T, stage.reads, dense(stage.weight).T)
            blocks = [np.pad(weight[:, : graph.inputs], ((0, 0), (0, len(self.gates))))]
            for source, columns in zip(graph.stages[:index], graph.spans, strict=False):
                blocks += [
                    weight[:, columns] * s
                    for s in (source.unit.left, source.unit.right - source.unit.left)
                ]
            switches = None
            if stage.unit.gates is not None:
                switches, switch = np.eye(stage.size, width, switch), switch + stage.size
            self.stages.append(_Layer(blocks, stage.bias, switches))

    def forward(self, x: Tensor) -> Tensor:
        features = [x]
        for stage in self.stages:
            features += stage(features)
        inputs = features[1::2]
        return torch.cat(inputs, 1) if len(inputs) > 1 else inputs[0]


class _Layer(nn.Module):
    """Reads the module's input and each earlier z and r, through one block of weights each."""

    def __init__(self, blocks: list[Floats], bias: Floats, switches: Floats | None) -> None:
        super().__init__()
        self.sources = [index for index, block in enumerate(blocks) if block.any()] or [0]
        self.maps = nn.ModuleList(
            _linear(blocks[index], bias * (index == self.sources[0])) for index in self.sources
        )
        self.switches = None if switches is None else _linear(switches, np.zeros(len(bias)))

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        first, *rest = (f(features[i]) for f, i in zip(self.maps, self.sources, strict=True))
        z = sum(rest, first)
        return [z, torch.relu(z) if self.switches is None else self.switches(features[0]) * z]


def _linear(weight: Floats, bias: Floats) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    layer.weight, layer.bias = (nn.Parameter(torch.tensor(array)) for array in (weight, bias))
    return layer


@contextmanager
def auto_lirpa() -> Iterator[ModuleType]:
    """Yield the `auto_LiRPA` module. On a current torch it only works inside this block."""
    with warnings.catch_warnings(record=True), ExitStack() as undo:
        # auto_LiRPA resets the warning filters on import, so its warnings are recorded and dropped.
        warnings.simplefilter("ignore")
        _keep_settings(undo)
        _supply_removed_names(undo)
        _restore_clamp_gradient(undo)
        library = import_module("auto_LiRPA")
        _accept_new_keywords(library.BoundedModule, undo)
        yield library


def _keep_settings(undo: ExitStack) -> None:
    """auto_LiRPA configures the root logger, the recursion limit, torch's JIT and its exporter."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)  # This makes its `basicConfig` do nothing.
    undo.callback(logging.root.removeHandler, handler)
    extensions = logging.getLogger("torch.utils.cpp_extension")  # It warns of a missing GPU.
    undo.callback(extensions.setLevel, extensions.level)
    extensions.setLevel(logging.ERROR)
    undo.callback(sys.setrecursionlimit, sys.getrecursionlimit())
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 10_000))
    for switch in (torch._C._jit_set_profiling_executor, torch._C._jit_set_profiling_mode):
        undo.callback(switch, switch(False))
    undo.callback(_set_opset_version, _exporter().export_onnx_opset_version)


def _supply_removed_names(undo: ExitStack) -> None:
    if _OLD_NUMPY_MODULE not in sys.modules:
        sys.modules[_OLD_NUMPY_MODULE] = SimpleNamespace(isin=np.isin)  # type: ignore[assignment]
        undo.callback(sys.modules.pop, _OLD_NUMPY_MODULE)
    for owner, name, value in (
        (import_module("torch.onnx.symbolic_helper"), "_set_opset_version", _set_opset_version),
        (torch._C.Node, "__getitem__", lambda node, key: getattr(node, node.kindOf(key))(key)),
        (torch.jit, "script", lambda function: function),
    ):
        if not hasattr(owner, name):
            setattr(owner, name, value)
            undo.callback(delattr, owner, name)


def _restore_clamp_gradient(undo: ExitStack) -> None:
    """Let gradients through the ends of a clamp, as the torch that auto_LiRPA was written for did.

    alpha-CROWN clamps its slopes to [0, 1] and starts each at an end. Where the gradient is zero
    there, no slope ever moves, and the result is CROWN's.
    """
    clamp = torch.clamp

    def inclusive(x: torch.Tensor, *arguments: Any, **keywords: Any) -> torch.Tensor:
        clamped = clamp(x, *arguments, **keywords)
        if x.requires_grad and not torch.jit.is_tracing():
            return torch.where(clamped == x, x, clamped)
        return clamped

    torch.clamp = inclusive  # type: ignore[assignment]
    undo.callback(setattr, torch, "clamp", clamp)


def _accept_new_keywords(bounded: Any, undo: ExitStack) -> None:
    """Version 0.3 overrides a method of torch's that has since gained `remove_duplicate`."""
    override = bounded._named_members

    def members(*arguments: Any, remove_duplicate: bool = True, **keywords: Any) -> Any:
        return override(*arguments, **keywords)

    if "remove_duplicate" not in signature(override).parameters:
        bounded._named_members = members
        undo.callback(setattr, bounded, "_named_members", override)


def _set_opset_version(version: int) -> None:
    _exporter().export_onnx_opset_version = version


def _exporter() -> Any:
    """Return the exporter's global settings, whose module moves between versions of torch."""
    return sys.modules[_optimize_graph.__module__].GLOBALS
