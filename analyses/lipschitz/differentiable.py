"""The closed form of `layerwise` in torch: differentiable, and with no account of rounding."""

import numpy as np
import torch
from torch import Tensor

from lyapcert.adapters.torch.evaluation import GraphModule
from lyapcert.analyses.lipschitz.layerwise import LEAST_SPARE, places
from lyapcert.core.graph import Graph


def signed_radii(
    graph: Graph, module: GraphModule, parameters: Tensor, x: Tensor, labels: Tensor
) -> Tensor:
    """Return each sample's least lead over another class, over that lead's Lipschitz constant."""
    shape = _output_ellipsoid(graph, module, parameters)
    own = shape.diagonal()
    squares = (own + own[:, None] - 2 * shape).clamp(min=torch.finfo(shape.dtype).tiny ** 0.5)
    logits = module(x, parameters)
    leads = (logits.gather(1, labels[:, None]) - logits) / squares[labels].sqrt()
    return leads.scatter(1, labels[:, None], torch.inf).amin(1)


def _output_ellipsoid(graph: Graph, module: GraphModule, parameters: Tensor) -> Tensor:
    shape = torch.eye(graph.inputs, dtype=parameters.dtype, device=parameters.device)
    *steps, (outputs, _) = places(graph)
    for index, (reads, kept) in enumerate(steps):
        weight, left, right = module.stage_numbers(index, parameters)
        mixed = weight @ shape[reads]
        top = torch.cat([shape[kept][:, kept], mixed[:, kept].T], 1)
        shape = torch.cat([top, torch.cat([mixed[:, kept], mixed[:, reads] @ weight.T], 1)])
        shape = _through_units(shape, (left + right) / 2, (right - left).abs() / 2)
    return shape[outputs][:, outputs]


def _through_units(shape: Tensor, middle: Tensor, radius: Tensor) -> Tensor:
    earlier, bends = len(shape) - len(middle), radius > 0
    bent = earlier + np.flatnonzero(bends.numpy(force=True))
    factors = torch.cat([middle.new_ones(earlier), middle])
    allowances = torch.zeros_like(factors)
    if len(bent):
        rows, radius = shape[bent], radius[bends]
        top = torch.linalg.eigvalsh(rows[:, bent])[-1] + torch.finfo(shape.dtype).tiny ** 0.5
        spare = (middle[bends].abs() / radius).clamp(min=LEAST_SPARE)
        allowances[bent] = shared = (radius**2 * top * (1 + spare)).max()
        shape = shape + rows.T @ torch.linalg.solve(
            (shared / radius**2).diag() - rows[:, bent], rows
        )
    return shape * factors * factors[:, None] + allowances.diag()
