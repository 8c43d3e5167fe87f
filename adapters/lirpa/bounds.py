"""Bounds on the inputs of units, from auto_LiRPA's IBP, CROWN and alpha-CROWN."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from io import StringIO
from types import ModuleType
from typing import Any

import numpy as np
import torch

from lyapcert.adapters.lirpa.compatibility import auto_lirpa
from lyapcert.adapters.lirpa.module import UnitInputs
from lyapcert.core.arrays import Floats, Ints
from lyapcert.core.errors import InputError
from lyapcert.core.folding import fold
from lyapcert.core.graph import Graph
from lyapcert.core.intervals import extent, interval_bounds
from lyapcert.core.sets import Box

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


def graph_bounds(graph: Graph, boxes: Sequence[Box], method: str, threads: int = 1) -> list[Box]:
    """Bound every signal's z over each box, in one batch. No bound is looser than the interval's.

    A gated unit multiplies its z by a switch that is free in [0, 1] unless its gate's sign is
    known. A second pass uses the signs that the first one settled.
    """
    known = [interval_bounds(graph, box).before for box in boxes]
    folded = fold(graph)
    hidden = replace(folded.graph, stages=folded.graph.stages[:-1])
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
        module = UnitInputs(hidden)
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
