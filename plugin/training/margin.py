"""Margin training: a torch loss that widens a classifier's certified radius."""

import math

import torch
from torch import Tensor, nn

from lyapcert.adapters.torch.evaluation import GraphModule
from lyapcert.adapters.torch.reader import Mirror
from lyapcert.analyses.lipschitz.differentiable import signed_radii
from lyapcert.analyses.lipschitz.layerwise import check_samples, refuse_wide
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Graph


class MarginLoss:
    """The mean of max(0, 1 - r / radius), where r is a sample's certified radius in the 2-norm.

    r is negative for a sample that is misclassified. `loss()` draws a batch from `inputs` and
    `labels` with torch's generator, so it can be given to `attach`; `loss(x, y)` takes yours.
    The module is read in evaluation mode. For radii that are proved, see `certified_radii`.
    """

    def __init__(
        self,
        module: nn.Module,
        inputs: Tensor,
        labels: Tensor,
        *,
        radius: float,
        weight: float = 1.0,
        batch_size: int = 256,
    ) -> None:
        for name, value in {"radius": radius, "weight": weight, "batch_size": batch_size}.items():
            if not 0 < value < math.inf:
                raise InputError(f"{name} must be a positive number, not {value!r}.")
        self.inputs, self.labels = torch.as_tensor(inputs), torch.as_tensor(labels)
        self.radius, self.weight, self.batch_size = radius, weight, batch_size
        self._mirror = Mirror(module, tuple(self.inputs.shape[1:]))
        self._graph: Graph = self._mirror.read().template.graph
        self._twin = GraphModule(self._graph)
        refuse_wide(self._graph)
        check_samples(self._graph, tuple(self.inputs.shape), self.labels.numpy(force=True))

    def __call__(self, x: Tensor | None = None, labels: Tensor | None = None) -> Tensor:
        if x is None and labels is None:
            batch = torch.randperm(len(self.inputs))[: self.batch_size]
            x, labels = self.inputs[batch], self.labels[batch]
        elif x is None or labels is None:
            raise InputError("pass both the samples and their labels, or neither.")
        return self.weight * torch.relu(1 - self.radii(x, labels) / self.radius).mean()

    def radii(self, x: Tensor, labels: Tensor) -> Tensor:
        """Return the signed certified radius of each sample, differentiable in the weights."""
        parameters = self._parameters()
        x, labels = x.flatten(1).to(parameters), labels.to(parameters.device, torch.int64)
        return signed_radii(self._graph, self._twin.to(parameters.device), parameters, x, labels)

    def _parameters(self) -> Tensor:
        """Return the module's live numbers as one float64 tensor, and follow its structure."""
        snapshot = self._mirror.read()
        if snapshot.untracked:
            raise InputError(
                f"the margin has no gradient in {', '.join(snapshot.untracked)}. "
                "Freeze that with `requires_grad_(False)`."
            )
        if snapshot.template.graph is not self._graph:
            self._graph = snapshot.template.graph
            self._twin = GraphModule(self._graph)
        device = next((tensor.device for tensor, _ in snapshot.tensors), None)
        parameters = torch.tensor(snapshot.parameters, device=device)
        for tensor, span in snapshot.tensors:
            parameters[span] = tensor.flatten()
        return parameters
