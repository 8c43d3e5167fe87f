"""Reading an ONNX model as a network."""

import math
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from lyapcert.adapters.onnx import limits
from lyapcert.adapters.onnx.assembly import assemble
from lyapcert.adapters.onnx.batches import restricted
from lyapcert.adapters.onnx.files import load_model
from lyapcert.adapters.onnx.functions import inlined
from lyapcert.adapters.onnx.interpreter import STANDARD_DOMAINS, Interpreter, blaming
from lyapcert.adapters.onnx.runtime import compare
from lyapcert.adapters.onnx.source import Port, Source, stored_tensors
from lyapcert.adapters.onnx.tape import Tape
from lyapcert.adapters.onnx.values import numpy_type
from lyapcert.core.arrays import Ints
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Graph
from lyapcert.core.network import Network

OLDEST_OPSET = 6


def read_network(
    source: str | os.PathLike[str] | onnx.ModelProto,
    *,
    inputs: int | None = None,
    smooth: bool = False,
) -> Network:
    """Return the exact function that a model computes on one sample, in real arithmetic.

    Args:
        source: A .onnx or .onnx.gz file, or a model.
        inputs: How many inputs the caller expects. It only settles what the model leaves open:
            whether a fixed first axis is a batch, and the size of one symbolic axis.
        smooth: Admit Tanh and Sigmoid.
    """
    name = "the ONNX model" if isinstance(source, onnx.ModelProto) else os.fspath(source)
    with blaming(name), np.errstate(all="ignore"):
        if isinstance(source, onnx.ModelProto):
            model = onnx.ModelProto()
            model.CopyFrom(source)
        else:
            model = load_model(Path(source))
        return replace(_read(model, inputs, smooth), name=name)


def _read(model: onnx.ModelProto, inputs: int | None, smooth: bool) -> Network:
    stored = {tensor.name for tensor in model.graph.initializer}
    declared = [info for info in model.graph.input if info.name not in stored]
    if not declared or not model.graph.output:
        raise InputError("it has no inputs or no outputs: empty or truncated? Export it again")
    ports = tuple(_port(info, inputs if len(declared) == 1 else None) for info in declared)
    size = sum(port.size for port in ports)
    limits.require(size, limits.UNITS, "inputs")
    tape = Tape(size, _opset(model))
    graph, outputs = _lower(model, tape, ports, smooth)
    whole = Source(model, ports, outputs, 1)
    batch = _fixed_batch(whole)
    if batch > 1 and inputs != size:
        try:
            return _network(*_one_sample(graph, whole, batch), tape)
        except InputError:
            # Unless the caller expects one, an axis that is no batch belongs to the sample.
            if inputs == size // batch:
                raise
    return _network(graph, whole, tape)


def _sizes(info: onnx.ValueInfoProto) -> list[int]:
    """Return the declared shape, with 0 for an axis of unknown size."""
    return [max(axis.dim_value, 0) for axis in info.type.tensor_type.shape.dim]


def _port(info: onnx.ValueInfoProto, inputs: int | None) -> Port:
    with blaming(f"input {info.name!r}"):
        dtype = numpy_type(info.type.tensor_type.elem_type)
        if dtype.kind != "f":
            raise InputError(f"it is of type {dtype}; export with floating-point inputs")
        sizes = _sizes(info) if info.type.tensor_type.HasField("shape") else [1, 0]
        if sizes and not sizes[0] and (len(sizes) > 1 or inputs is None):
            sizes[0] = 1
        if sizes.count(0) == 1 and inputs:
            sizes[sizes.index(0)] = inputs // math.prod(filter(None, sizes))
        if 0 in sizes:
            raise InputError("its size is open; export with only the batch axis dynamic")
        limits.elements(sizes)
    return Port(info.name, tuple(sizes), dtype)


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
    return sample, Source(whole.proto, single(whole.inputs), single(whole.outputs), batch)


def _opset(model: onnx.ModelProto) -> int:
    versions = [entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS]
    if not versions:
        raise InputError("it names no ONNX opset, so it may be truncated; export or copy it again")
    if versions[-1] < OLDEST_OPSET:
        raise InputError(f"opset {versions[-1]} is too old; export with {OLDEST_OPSET} or later")
    return versions[-1]


def _lower(
    model: onnx.ModelProto, tape: Tape, ports: tuple[Port, ...], smooth: bool
) -> tuple[Graph, tuple[Port, ...]]:
    stored = stored_tensors(model.graph)
    results = Interpreter(tape, smooth).run(inlined(model).graph, ports, stored)
    outputs = tuple(
        Port(info.name, value.shape, value.dtype)
        for info, value in zip(model.graph.output, results, strict=True)
    )
    if not 0 < sum(port.size for port in outputs) <= limits.UNITS:
        raise InputError(f"it must have from 1 to {limits.UNITS:,} outputs; export it again")
    refs = np.concatenate([value.refs.ravel() for value in results])
    return assemble(tape, tape.signals(refs), tape.inputs), outputs


def _network(graph: Graph, source: Source, tape: Tape) -> Network:
    compare(graph, source, tape.coarsest, tape.drift)
    parameters, tensors, positions = tape.pool.parameters()
    return Network(
        _with_origins(graph, positions),
        roundoff=float(tape.coarsest.eps) / 2,
        parameters=parameters,
        tensors=tensors,
        model=source,
    )


def _with_origins(graph: Graph, positions: Ints) -> Graph:
    """Return `graph` with origins among the parameters, and none for arrays that copy none."""
    stages = []
    for stage in graph.stages:
        origin = {name: positions[at] for name, at in stage.origin.items()}
        stages.append(replace(stage, origin={n: at for n, at in origin.items() if (at >= 0).any()}))
    return replace(graph, stages=tuple(stages))
