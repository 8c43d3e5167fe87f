"""Graphs and ONNX networks as torch modules, differentiable in their inputs and parameters."""

import re
from dataclasses import replace
from typing import Any, cast

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from lyapcert.adapters.files import PathLike
from lyapcert.adapters.onnx import updated_model, write_model
from lyapcert.core.arrays import entries, entry_rows
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.network import Network
from lyapcert.core.propagate import Domain, propagate
from lyapcert.core.units import Gated, Product, Secant, Smooth, TwoSlope

_LINEAR_SOFTPLUS = 40.0
"""Above this, softplus(z) rounds to z even in float64."""


class GraphModule(nn.Module):
    """A graph as a module with no parameters of its own: in float64 until `.to` says otherwise.

    Each call may pass `parameters`, laid out like `Network.parameters`. Every number that has an
    origin is then read from it.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph = graph
        self.stages = nn.ModuleList(_StageModule(stage) for stage in graph.stages)
        self.outputs = _constant(graph.outputs)

    def forward(self, x: Tensor, parameters: Tensor | None = None) -> Tensor:
        """Evaluate from (..., inputs) to (..., outputs)."""
        _, values = self.trace(x.reshape(-1, x.shape[-1]), parameters)
        return values[self.outputs].T.reshape(*x.shape[:-1], len(self.outputs))

    def trace(self, x: Tensor, parameters: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return every signal's input z and its value, each (signals, batch), for rows `x`."""
        modules = dict(zip(self._graph.stages, self.stages, strict=True))
        before, values = propagate(self._graph, _TorchDomain(modules, parameters), x.T)
        return before.tensor, values.tensor

    def stage_numbers(self, index: int, parameters: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the weight of a stage, as a dense matrix, and its left and right slopes.

        For smooth units those are the least and the greatest slope anywhere.
        """
        stage = cast(_StageModule, self.stages[index])
        weight = stage.weight(parameters)
        if stage.rows is not None:
            weight = weight.new_zeros(stage.shape).index_put(
                (stage.rows, stage.columns), weight, True
            )
        left, right = stage.left(parameters), stage.right(parameters)
        if isinstance(unit := self._graph.stages[index].unit, Smooth | Product):
            ends = np.array([[-np.inf], [np.inf]])
            slopes = np.ravel(unit.function.slopes(*ends) if isinstance(unit, Smooth) else ends)
            if not np.isfinite(slopes).all():
                raise InputError(f"The slope of {unit} has no bound. Use ReLU, tanh or sigmoid.")
            left, right = slopes[0] * left, slopes[1] * right
        return weight.reshape(stage.shape), left, right


class _Signals:
    """The rows that `propagate` has assigned so far, which it does in order.

    They are joined and never written in place, so the module can be recorded and exported.
    """

    tensor: Tensor

    def __getitem__(self, signals: np.ndarray) -> Tensor:
        return self.tensor[torch.tensor(signals, device=self.tensor.device)]

    def __setitem__(self, span: slice, rows: Tensor) -> None:
        self.tensor = torch.cat([self.tensor, rows]) if span.start else rows


class _TorchDomain(Domain[Any]):
    """Tensors of shape (signals, batch). A unit's slopes are those of the latest `affine` stage."""

    def __init__(self, modules: dict[Stage, Any], parameters: Tensor | None) -> None:
        self._modules, self._parameters = modules, parameters

    def allocate(self, signals: int, x: Tensor) -> _Signals:
        return _Signals()

    def affine(self, stage: Stage, operand: Tensor) -> Tensor:
        self._stage = module = self._modules[stage]
        weight, bias = module.weight(self._parameters), module.bias(self._parameters)[:, None]
        if module.rows is None:
            return torch.addmm(bias, weight.reshape(module.shape), operand)
        terms = weight[:, None] * operand[module.columns]
        return bias.expand(-1, operand.shape[1]).index_add(0, module.rows, terms)

    def gated(self, unit: TwoSlope | Gated | Secant, z: Tensor, gate: Tensor) -> Tensor:
        left, right = self._stage.left(self._parameters), self._stage.right(self._parameters)
        return torch.where(gate < 0, left[:, None] * z, right[:, None] * z)

    def smooth(self, unit: Smooth, z: Tensor) -> Tensor:
        if unit.function.name == "softplus":
            return functional.softplus(z, threshold=_LINEAR_SOFTPLUS)
        return getattr(torch, unit.function.name)(z)


class _StageModule(nn.Module):
    """The numbers of one stage. `rows` and `columns` place those of a sparse weight."""

    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self.shape = stage.weight.shape
        if isinstance(stage.unit, Smooth | Product):
            stage = replace(stage, unit=TwoSlope.identity(stage.size))
        self.weight, self.bias, self.left, self.right = (
            _Numbers(entries(stage.numbers(name)), stage.origin.get(name))
            for name in ("weight", "bias", "left", "right")
        )
        if isinstance(stage.weight, np.ndarray):
            self.rows = None
        else:
            self.rows = _constant(entry_rows(stage.weight))
            self.columns = _constant(stage.weight.indices.astype(np.int64))


class _Numbers(nn.Module):
    """A vector of stored numbers, some of which are copies of parameters."""

    def __init__(self, stored: np.ndarray, origin: np.ndarray | None) -> None:
        super().__init__()
        self.stored = _constant(stored)
        self.origin = None if origin is None or (origin < 0).all() else _constant(origin.ravel())

    def forward(self, parameters: Tensor | None) -> Tensor:
        if parameters is None or self.origin is None:
            return self.stored
        return torch.where(self.origin < 0, self.stored, parameters[self.origin])


def _constant(array: np.ndarray) -> Tensor:
    """Return a copy that follows its module to a device, and stays out of its `state_dict`."""
    return nn.Buffer(torch.tensor(np.ascontiguousarray(array)), persistent=False)


class OnnxModule(nn.Module):
    """Maps a batch, (batch, inputs), to (batch, outputs). Further axes and inputs are joined.

    `tensors` has one parameter for each stored tensor, so tied weights stay tied. Layers' weights
    and biases require gradients; offsets, scales and slopes are frozen.
    """

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.source = network
        self.graph = GraphModule(network.graph)
        self.tensors = nn.ParameterDict()
        for tensor in network.tensors:
            numbers = network.parameters[tensor.span].astype(tensor.dtype).reshape(tensor.shape)
            key = re.sub(r"\W", "_", tensor.name)
            while not key or hasattr(self.tensors, key):
                key += "_"
            self.tensors[key] = nn.Parameter(torch.from_numpy(numbers), tensor.trainable)
        if self.tensors:
            self.graph.to(self._joined().dtype)

    def forward(self, *inputs: Tensor) -> Tensor:
        x = torch.cat([x.flatten(min(1, x.ndim - 1)) for x in inputs], -1)
        return self.graph(x, self._joined() if self.tensors else None)

    def to_onnx(self) -> onnx.ModelProto:
        """Return the original model with the current weights, rounded to their stored dtypes."""
        if not self.tensors:
            return updated_model(self.source)
        joined = self._joined()
        if not joined.isfinite().all():
            raise InputError(
                f"{self.source.name} has weights that are not finite; nothing is saved."
            )
        return updated_model(self.source.with_parameters(joined.double().numpy(force=True)))

    def save(self, path: PathLike) -> None:
        """Write `to_onnx()` to a file."""
        write_model(self.to_onnx(), path)

    def _joined(self) -> Tensor:
        return torch.cat([tensor.ravel() for tensor in self.tensors.values()])
