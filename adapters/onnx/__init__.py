"""ONNX models as graphs, and graphs as ONNX models."""

from lyapcert.adapters.onnx.files import write_model
from lyapcert.adapters.onnx.reader import read_network
from lyapcert.adapters.onnx.runtime import runner
from lyapcert.adapters.onnx.source import Port, Source, updated_model
from lyapcert.adapters.onnx.writer import model_from_graph

__all__ = [
    "Port",
    "Source",
    "model_from_graph",
    "read_network",
    "runner",
    "updated_model",
    "write_model",
]
