"""Choosing the reader for a network, in whichever form it is given."""

import math
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from lyapcert.core.errors import InputError
from lyapcert.core.network import Network

if TYPE_CHECKING:
    import onnx
    import torch

type NetworkLike = "str | os.PathLike[str] | onnx.ModelProto | torch.nn.Module | Network"
type Inputs = int | tuple[int, ...] | list[int] | None

_PICKLE_SUFFIXES = {".pt", ".pth", ".pkl", ".pickle", ".ckpt"}


def load_network(source: NetworkLike, inputs: Inputs = None, smooth: bool = False) -> Network:
    """Import a network from an ONNX file, an ONNX model or a torch module.

    Args:
        inputs: The size or the shape of one sample, for a network that does not declare it. A
            list gives the sizes of parts, which may be separate inputs or one joined input.
        smooth: Whether tanh and sigmoid units are accepted.
    """
    if isinstance(source, Network):
        return source
    # Whoever holds a module has imported torch; nobody else should pay for that import.
    if "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module):
        from lyapcert.adapters.torch.reader import read_module

        return read_module(source, inputs, smooth=smooth)

    from onnx import ModelProto

    from lyapcert.adapters.onnx import read_network

    if not isinstance(source, str | os.PathLike | ModelProto):
        raise InputError(
            "A network is the path of an ONNX file, an onnx.ModelProto or a torch.nn.Module, "
            f"not {type(source).__name__}."
        )
    if not isinstance(source, ModelProto) and Path(source).suffix.lower() in _PICKLE_SUFFIXES:
        raise InputError(
            f"{source}: a checkpoint is a pickle, and loading one can run code. Export the module "
            "with torch.onnx.export, or load it yourself and pass it to lyapcert in Python."
        )
    joined = sum(inputs) if isinstance(inputs, list) else inputs
    size = math.prod(joined) if isinstance(joined, tuple) else joined
    return read_network(source, inputs=size, smooth=smooth)
