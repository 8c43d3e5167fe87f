"""A network that was read from ONNX, as a module that can be trained and written back."""

import re

import onnx
import torch
from torch import Tensor, nn

from lyapcert.adapters.files import PathLike
from lyapcert.adapters.onnx import updated_model, write_model
from lyapcert.adapters.torch.evaluation import GraphModule
from lyapcert.core.errors import InputError
from lyapcert.core.network import Network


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
