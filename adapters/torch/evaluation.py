"""Evaluating a graph in torch, differentiably in its inputs and in its parameters."""

from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from lyapcert.core.arrays import entries, entry_rows
from lyapcert.core.graph import Graph, Stage, piecewise_linear
from lyapcert.core.units import Smooth, TwoSlope

_FIELDS = ("weight", "bias", "left", "right")


class GraphModule(nn.Module):
    """A graph as a module with no parameters of its own: in float64 until `.to` says otherwise.

    Each call may pass `parameters`, laid out like `Network.parameters`. Every number that has an
    origin is then read from it.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.stages = nn.ModuleList(_StageModule(stage) for stage in graph.stages)
        self.outputs = _constant(graph.outputs)

    def forward(self, x: Tensor, parameters: Tensor | None = None) -> Tensor:
        """Evaluate from (..., inputs) to (..., outputs)."""
        _, values = self.trace(x.reshape(-1, x.shape[-1]), parameters)
        return values[self.outputs].T.reshape(*x.shape[:-1], len(self.outputs))

    def trace(self, x: Tensor, parameters: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return every signal's input z and its value, each (signals, batch), for rows `x`."""
        before = values = x.T
        for stage in self.stages:
            z, value = stage(before, values, parameters)
            before, values = torch.cat([before, z]), torch.cat([values, value])
        return before, values

    def stage_numbers(self, index: int, parameters: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the weight of a stage, as a dense matrix, and its left and right slopes."""
        stage = cast(_StageModule, self.stages[index])
        weight, _, left, right = (numbers(parameters) for numbers in stage.numbers)
        if stage.rows is not None:
            weight = weight.new_zeros(stage.shape).index_put(
                (stage.rows, stage.columns), weight, True
            )
        return weight.reshape(stage.shape), left, right


class _StageModule(nn.Module):
    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self.shape, self.smooth = stage.weight.shape, None
        if isinstance(stage.unit, Smooth):
            self.smooth = stage.unit.function.name
            stage = replace(stage, unit=TwoSlope.identity(stage.size))
        unit = piecewise_linear(Graph(0, (stage,), stage.reads)).stages[0].unit
        self.gates = None if unit.gates is None else _constant(unit.gates)
        self.numbers = nn.ModuleList(
            _Numbers(entries(stage.numbers(name)), stage.origin.get(name)) for name in _FIELDS
        )
        if isinstance(stage.weight, np.ndarray):
            self.rows, self.reads = None, _constant(stage.reads)
        else:
            self.rows = _constant(entry_rows(stage.weight))
            self.columns = _constant(stage.weight.indices.astype(np.int64))
            self.reads = _constant(stage.reads[stage.weight.indices])

    def forward(
        self, before: Tensor, values: Tensor, parameters: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        weight, bias, left, right = (numbers(parameters)[:, None] for numbers in self.numbers)
        operand = values[self.reads]
        if self.rows is None:
            z = torch.addmm(bias, weight.reshape(self.shape), operand)
        else:
            z = bias.expand(-1, operand.shape[1]).index_add(0, self.rows, weight * operand)
        if self.smooth is not None:
            return z, getattr(torch, self.smooth)(z)
        side = z if self.gates is None else before[self.gates]
        return z, torch.where(side < 0, left * z, right * z)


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
