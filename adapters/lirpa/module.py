"""A graph as a torch module of only those operators that auto_LiRPA bounds soundly."""

import numpy as np
import torch
from torch import Tensor, nn

from lyapcert.core.arrays import Floats, dense
from lyapcert.core.graph import Graph


class UnitInputs(nn.Module):
    """Maps the inputs, then a switch in [0, 1] for each gated unit, to the z of every unit.

    A unit is `left * z + (right - left) * r`, where r is relu(z), or the switch times z if it is
    gated. auto_LiRPA's own leaky ReLU is unsound for slopes outside [0, 1].

    Attributes:
        gates: The gate of each switch.
    """

    def __init__(self, graph: Graph) -> None:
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
            self.stages.append(_Stage(blocks, stage.bias, switches))

    def forward(self, x: Tensor) -> Tensor:
        features = [x]
        for stage in self.stages:
            features += stage(features)
        inputs = features[1::2]
        return torch.cat(inputs, 1) if len(inputs) > 1 else inputs[0]


class _Stage(nn.Module):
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
