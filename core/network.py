"""A graph together with the stored tensors that it came from."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lyapcert.core.arrays import ROUNDOFF, Floats
from lyapcert.core.graph import Graph

type Inputs = int | tuple[int, ...] | list[int] | None
"""The size or the shape of one sample, for a network that does not declare it.

A list gives the sizes of parts, which may be separate inputs or one joined input.
"""


@dataclass(frozen=True)
class Tensor:
    """Where one stored floating-point tensor lies in `Network.parameters`.

    It is `trainable` if it is a layer's weight or bias, not a constant such as a scale or offset.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    span: slice
    trainable: bool = True


@dataclass(frozen=True, eq=False)
class Network:
    """An imported network.

    Attributes:
        graph: Its function, on the flattened and joined inputs of one sample.
        name: What messages call it: usually the file.
        roundoff: The unit roundoff of the coarsest floating-point type that it stores.
        parameters: Every stored floating-point number; the graph's origins point into it.
        tensors: How `parameters` divides into stored tensors.
        model: The adapter's own record of the source, from which it can write it again.
        files: Every file that it was read from, external weights included.
    """

    graph: Graph
    name: str = "the network"
    roundoff: float = ROUNDOFF
    parameters: Floats = field(default_factory=lambda: np.empty(0))
    tensors: tuple[Tensor, ...] = ()
    model: Any = None
    files: tuple[str, ...] = ()

    def with_parameters(self, parameters: Floats) -> Network:
        """Return the network with new `parameters`, each rounded to its tensor's dtype."""
        stored = np.array(parameters, float)
        for tensor in self.tensors:
            stored[tensor.span] = stored[tensor.span].astype(tensor.dtype)
        return replace(self, graph=self.graph.with_parameters(stored), parameters=stored)
