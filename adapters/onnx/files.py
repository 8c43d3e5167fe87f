"""Model files: reading them within the limits, inlining their functions, and writing them."""

import gzip
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx.external_data_helper import ExternalDataInfo, load_external_data_for_tensor

from lyapcert.adapters.files import chunks, write_atomically
from lyapcert.adapters.onnx import limits
from lyapcert.core.errors import InputError


def load_model(path: Path) -> tuple[onnx.ModelProto, tuple[str, ...]]:
    """Return the model in the file, with any external data brought into it, and the files read."""
    model, size = onnx.ModelProto(), limits.Allowance(limits.BYTES, "bytes")
    try:
        model.ParseFromString(_contents(path, size))
    except FileNotFoundError:
        raise InputError("no such file; check the path") from None
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror or error}") from error
    except (DecodeError, EOFError, zlib.error) as error:
        raise InputError(
            "not an ONNX model, or a truncated or corrupt one; export or copy it again"
        ) from error
    limits.require(len(model.graph.node), limits.NODES, "nodes")
    external = (t for t in _tensors(model) if t.data_location == onnx.TensorProto.EXTERNAL)
    files = [path.absolute(), *(_load_external(tensor, path.parent, size) for tensor in external)]
    return model, tuple(dict.fromkeys(map(str, files)))


def write_model(model: onnx.ModelProto, path: str | os.PathLike[str]) -> None:
    """Write `model` atomically as one file, gzipped if its name ends in .gz."""
    data, packed = model.SerializeToString(), Path(path).suffix.lower() == ".gz"
    write_atomically(path, gzip.compress(data, mtime=0) if packed else data)


def nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yield `nodes` and those of their subgraphs."""
    for node in nodes:
        limits.poll()
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nested_nodes(attribute.g.node)


def _contents(path: Path, size: limits.Allowance) -> memoryview:
    limits.require(path.stat().st_size, limits.BYTES, "bytes")
    contents = bytearray()
    for chunk in chunks(path):
        size.spend(len(chunk))
        contents += chunk
    return memoryview(contents)


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from model.graph.initializer
    for body in (model.graph, *model.functions):
        for node in nested_nodes(body.node):
            for attribute in node.attribute:
                yield attribute.t
                yield from attribute.g.initializer


def _load_external(tensor: onnx.TensorProto, folder: Path, size: limits.Allowance) -> Path:
    """Move a tensor's numbers into it, and return the file that held them."""
    try:
        info = ExternalDataInfo(tensor)
        file = (folder / info.location).resolve()
        if not file.is_relative_to(folder.resolve()):
            raise InputError(f"{info.location!r} lies outside the model's folder")
        size.spend(info.length or max(file.stat().st_size - (info.offset or 0), 0))
        load_external_data_for_tensor(tensor, str(folder))
    except (OSError, TypeError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(
            f"the external data of tensor {tensor.name!r} cannot be read ({error}); "
            "keep the data file beside the model"
        ) from error
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]
    return file


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return `model` without calls. Nested calls multiply, so the result is counted first."""
    bodies = {(f.domain, f.name, f.overload): f.node for f in model.functions}
    count = limits.Allowance(limits.NODES, "nodes")

    def visit(nodes: Iterable[onnx.NodeProto], depth: int) -> None:
        limits.require(depth, limits.CALL_DEPTH, "nested function calls")
        for node in nested_nodes(nodes):
            count.spend(1)
            if body := bodies.get((node.domain, node.op_type, node.overload)):
                visit(body, depth + 1)

    visit(model.graph.node, 0)
    return onnx.inliner.inline_local_functions(model) if bodies else model
