"""Reading an ONNX model as a network."""

import copy
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import onnx

from lyapcert.adapters.onnx import limits
from lyapcert.adapters.onnx.assembly import assemble, restricted
from lyapcert.adapters.onnx.constants import fold_smooth_constants
from lyapcert.adapters.onnx.files import inlined, load_model
from lyapcert.adapters.onnx.interpreter import STANDARD_DOMAINS, Interpreter, naming
from lyapcert.adapters.onnx.runtime import check_import
from lyapcert.adapters.onnx.source import Port, Source, stored_tensors
from lyapcert.adapters.onnx.tape import Tape
from lyapcert.adapters.onnx.values import numpy_type
from lyapcert.core.arrays import Ints
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Graph
from lyapcert.core.network import Network

OLDEST_OPSET, NEWEST_OPSET = 6, 29
"""A later opset may give an operator another meaning, as 29 did to Gemm."""
_NEWEST_ML_OPSET = 5
_LARGE_ORIGIN = 2**16
"""Longer arrays of origins stay in 32 bits."""

type Shape = tuple[int, ...]


def read_network(
    source: str | os.PathLike[str] | onnx.ModelProto,
    *,
    inputs: int | None = None,
    shapes: Sequence[Shape] | None = None,
    output: str | int | None = None,
    name: str = "the ONNX model",
) -> Network:
    """Return the exact function that a model computes on one sample, in real arithmetic.

    Args:
        source: A .onnx or .onnx.gz file, or a model.
        inputs: How many inputs the caller expects. It only settles what the model leaves open:
            whether a fixed first axis is a batch, and the size of one symbolic axis.
        shapes: The whole shape of each input. They must fit the model's, and no axis is a batch.
        output: The name or the position of the one output to read. By default all are joined.
        name: What messages call a model that is not a file.
    """
    name = name if isinstance(source, onnx.ModelProto) else os.fspath(source)
    with naming(name), limits.reading(name), np.errstate(all="ignore"):
        model, files = (
            (copy.copy(source), ())
            if isinstance(source, onnx.ModelProto)
            else load_model(Path(source))
        )
        ports = _ports(model.graph, inputs, shapes)
        size = sum(port.size for port in ports)
        limits.require(size, limits.UNITS, "inputs")
        if not size:
            raise InputError("its inputs are empty; export it again")
        network, positions = _lowered(model, ports, _chosen(model.graph, output), name)
        return _checked(
            replace(network, files=files), inputs if shapes is None else size, positions
        )


def _checked(whole: Network, inputs: int | None, positions: Ints) -> Network:
    """Return the function of one sample, once a runtime has agreed with it.

    Args:
        whole: The function of all the model's inputs. Its origins count entries of the pool.
        positions: The place of each of those entries among the parameters, or -1.
    """

    def agreed(graph: Graph, source: Source) -> Network:
        _renumber_origins(graph, positions)
        check_import(graph, source)
        return replace(whole, graph=graph, model=source)

    batch = _fixed_batch(whole.model)
    if batch > 1 and inputs != whole.graph.inputs:
        try:
            return agreed(*_one_sample(whole.graph, whole.model, batch))
        except InputError:
            # Unless the caller expects one, an axis that is no batch belongs to the sample.
            if inputs == whole.graph.inputs // batch:
                raise
    return agreed(whole.graph, whole.model)


def _chosen(graph: onnx.GraphProto, output: str | int | None) -> list[str]:
    """Return the names of the outputs to read."""
    names = [info.name for info in graph.output]
    if output is None:
        return names
    if output in names:
        return [str(output)]
    if type(output) is int and 0 <= output < len(names):
        return [names[output]]
    raise InputError(
        f"it has no output {output!r}; choose one of {', '.join(map(repr, names))}, "
        "or its position from 0"
    )


def _ports(
    graph: onnx.GraphProto, inputs: int | None, shapes: Sequence[Shape] | None
) -> tuple[Port, ...]:
    stored = {tensor.name for tensor in graph.initializer}
    declared = [info for info in graph.input if info.name not in stored]
    if not declared or not graph.output:
        raise InputError("it has no inputs or no outputs: empty or truncated? Export it again")
    if shapes is not None and len(shapes) != len(declared):
        raise InputError(
            f"it has {len(declared)} inputs, and {len(shapes)} shapes are declared; declare each"
        )
    hint = inputs if len(declared) == 1 else None
    return tuple(
        _port(info, hint, None if shapes is None else shapes[at])
        for at, info in enumerate(declared)
    )


def _sizes(info: onnx.ValueInfoProto) -> list[int]:
    """Return the declared shape, with 0 for an axis of unknown size."""
    return [max(axis.dim_value, 0) for axis in info.type.tensor_type.shape.dim]


def _port(info: onnx.ValueInfoProto, inputs: int | None, shape: Shape | None) -> Port:
    with naming(f"input {info.name!r}"):
        dtype = numpy_type(info.type.tensor_type.elem_type)
        if dtype.kind != "f":
            raise InputError(f"it is of type {dtype}; export with floating-point inputs")
        known = _sizes(info) if info.type.tensor_type.HasField("shape") else None
        sizes = _sample_shape(known, inputs) if shape is None else _fitting(known, shape)
        limits.elements(sizes)
    return Port(info.name, sizes, dtype)


def _sample_shape(known: list[int] | None, inputs: int | None) -> Shape:
    """Return the shape of one sample: an open first axis is the batch."""
    sizes = [1, 0] if known is None else known
    if sizes and not sizes[0] and (len(sizes) > 1 or inputs is None):
        sizes[0] = 1
    if sizes.count(0) == 1 and inputs:
        sizes[sizes.index(0)] = inputs // math.prod(filter(None, sizes))
    if 0 in sizes:
        raise InputError("its size is open; export with only the batch axis dynamic")
    return tuple(sizes)


def _fitting(known: list[int] | None, shape: Shape) -> Shape:
    """Return `shape`, which may give any size to an open axis but must match the others."""
    if known is not None and (
        len(known) != len(shape) or any(a not in (0, b) for a, b in zip(known, shape, strict=True))
    ):
        shown = ", ".join(str(size or "any") for size in known)
        raise InputError(
            f"its shape is [{shown}], but {list(shape)} is declared; declare the model's inputs "
            "in its own order and with its shapes"
        )
    return shape


def _fixed_batch(source: Source) -> int:
    """Return the size of a first axis that could be a batch, being common to all ports, or 1."""
    firsts = {port.shape[0] if port.shape else 1 for port in source.inputs + source.outputs}
    return firsts.pop() if len(firsts) == 1 and max(len(p.shape) for p in source.inputs) > 1 else 1


def _one_sample(graph: Graph, whole: Source, batch: int) -> tuple[Graph, Source]:
    """Return the function of the first sample of a batch."""

    def first(ports: tuple[Port, ...]) -> Ints:
        return np.flatnonzero(np.concatenate([np.arange(p.size) < p.size // batch for p in ports]))

    def single(ports: tuple[Port, ...]) -> tuple[Port, ...]:
        return tuple(replace(port, shape=(1, *port.shape[1:])) for port in ports)

    sample = restricted(graph, first(whole.inputs), graph.outputs[first(whole.outputs)])
    return sample, replace(
        whole, inputs=single(whole.inputs), outputs=single(whole.outputs), batch=batch
    )


def _opset(model: onnx.ModelProto) -> int:
    """Return the version of the standard operators, if the meaning of all operators is known."""
    newest = dict.fromkeys(STANDARD_DOMAINS, NEWEST_OPSET) | {"ai.onnx.ml": _NEWEST_ML_OPSET}
    for entry in (entry for body in (model, *model.functions) for entry in body.opset_import):
        if entry.version > newest.get(entry.domain, math.inf):
            raise InputError(
                f"opset {entry.version} of {entry.domain or 'ONNX'} is newer than lyapcert knows; "
                f"export with opset {newest[entry.domain]} or earlier"
            )
    versions = [entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS]
    if not versions and any(node.domain in STANDARD_DOMAINS for node in model.graph.node):
        raise InputError("it names no ONNX opset, so it may be truncated; export or copy it again")
    version = versions[-1] if versions else NEWEST_OPSET
    if version < OLDEST_OPSET:
        raise InputError(f"opset {version} is too old; export with {OLDEST_OPSET} or later")
    return version


def _lowered(
    model: onnx.ModelProto, ports: tuple[Port, ...], names: list[str], name: str
) -> tuple[Network, Ints]:
    """Run the model on a tape as far as the outputs `names`. Return the arguments of `_checked`."""
    stored = stored_tensors(model.graph)
    count = sum(max(math.prod(tensor.dims), 0) for tensor in stored.values())
    limits.require(count, limits.STORED, "stored numbers")
    tape = Tape(sum(port.size for port in ports), _opset(model), count)
    results = Interpreter(tape, Path(name).name).run(inlined(model).graph, ports, stored, names)
    outputs = tuple(Port(n, v.shape, v.dtype) for n, v in zip(names, results, strict=True))
    if not 0 < sum(port.size for port in outputs) <= limits.UNITS:
        raise InputError(f"it must have from 1 to {limits.UNITS:,} outputs; export it again")
    signals = tape.as_signals(np.concatenate([value.refs.ravel() for value in results]))
    fold_smooth_constants(tape, signals)
    graph, roundoff = assemble(tape, signals, tape.inputs), float(tape.coarsest.eps) / 2
    source = Source(model, ports, outputs, 1, tape.coarsest.dtype, tape.constant_error)
    parameters, tensors, positions = tape.pool.parameters()
    return Network(graph, name, roundoff, parameters, tensors, source), positions


def _renumber_origins(graph: Graph, positions: Ints) -> None:
    """Make the origins of a new graph count parameters, and drop those that name none.

    This is done in place, since they may fill gigabytes. Stages may share their table of origins.
    """
    tables = {id(stage.origin): stage.origin for stage in graph.stages}
    shared: dict[int, Ints] = {}
    for table in cast(list[dict[str, Ints]], tables.values()):
        limits.poll()
        for name, old in list(table.items()):
            if len(old) <= _LARGE_ORIGIN:
                table[name] = positions[old].astype(np.int64)
            elif id(old) not in shared:
                old[:] = positions[old]
                shared[id(old)] = old
            if table[name].max(initial=-1) < 0:
                del table[name]
