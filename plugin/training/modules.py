"""Turning an ONNX network into a torch module."""

from lyapcert.adapters.torch.evaluation import OnnxModule
from lyapcert.inputs import NetworkLike, load_network


def to_module(network: NetworkLike, *, inputs: int | None = None) -> OnnxModule:
    """Return a trainable module, whose `save` writes its weights back into the original graph.

    Args:
        inputs: The size of one sample, for a file that leaves it open.
    """
    return OnnxModule(load_network(network, inputs))
