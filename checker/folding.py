"""A circuit in float64: affine layers multiplied out, and each weight with a bound on its error.

Rounding is bounded in advance, by the standard model of floating-point arithmetic: a sum of k
products, in any order, is off by at most about k 2**-53 times the sum of their sizes. Every such
sum of sizes is charged `gamma`, which is over four times that for the longest sum.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lyapcert.checker.circuits import SMALLEST, Affine, Circuit, Layer, Piecewise
from lyapcert.core.arrays import ROUNDOFF, Bools, Floats, Ints


def _gamma(terms: int) -> float:
    return 4 * (terms + 32) * ROUNDOFF


@dataclass(frozen=True, eq=False)
class Rows:
    """Affine functions weight @ columns[reads], each weight known to within its `doubt`."""

    reads: Ints
    weight: Floats
    doubt: Floats


@dataclass(frozen=True, eq=False)
class Block:
    """Units of one kind that do not read each other, with their `arguments` and their `columns`.

    At `depth` 1 the arguments are affine in the inputs.
    """

    layer: Layer
    arguments: Rows
    columns: slice
    depth: int


class FloatCircuit:
    """A circuit with its affine layers multiplied out, and only the units that `outputs` need.

    Its *columns* are the constant 1, the inputs, and then the units of the `blocks`.

    Attributes:
        depends: (outputs, columns), what each output is computed from.
    """

    @np.errstate(all="ignore")
    def __init__(self, circuit: Circuit, outputs: Ints) -> None:
        weight, doubt, layers = _multiply_out(circuit)
        depends = doubt[outputs] != 0
        for layer, columns in reversed(layers):
            depends |= depends[:, columns] @ (doubt[layer.reads] != 0).any(0).astype(float) > 0
        needed, depths = depends.any(0), np.zeros(weight.shape[1], int)
        self.inputs = len(circuit.inputs)
        groups: dict[tuple[Any, ...], list[tuple[Layer, Ints]]] = defaultdict(list)
        for layer, columns in layers:
            depths[columns] = depth = 1 + depths[(doubt[layer.reads] != 0).any((0, 1))].max(
                initial=0
            )
            if needed[columns].any():
                settings = [v for name, v in vars(layer).items() if name not in ("reads", "slopes")]
                kind = int(depth), type(layer).__name__, len(layer.reads), *settings
                groups[kind].append((layer, columns))
        order, self.blocks = np.arange(1 + self.inputs), []

        def rows(signals: Ints) -> Rows:
            reads = np.flatnonzero((doubt[signals][:, order] != 0).any(0))
            weights, doubts = (array[signals][:, order[reads]] for array in (weight, doubt))
            return Rows(reads, weights, doubts + self.gamma * np.abs(weights))

        self.gamma = _gamma(4 * int(needed.sum()) + self.inputs**2)
        for (depth, *_), group in sorted(groups.items(), key=lambda item: item[0]):
            columns = np.concatenate([columns for _, columns in group])
            layer = _joined([layer for layer, _ in group], needed[columns])
            span = slice(len(order), len(order) + layer.size)
            self.blocks.append(Block(layer, rows(layer.reads.ravel()), span, depth))
            order = np.append(order, columns[needed[columns]])
        self.outputs, self.depends, self.columns = rows(outputs), depends[:, order], len(order)


def _multiply_out(circuit: Circuit) -> tuple[Floats, Floats, list[tuple[Layer, Ints]]]:
    """Return each signal's weights on all columns, their radii, and the other layers' columns."""
    width, layers = 1 + len(circuit.inputs), []
    count = width + sum(layer.size for layer in circuit.layers if not isinstance(layer, Affine))
    weight, doubt = np.zeros((2, circuit.signals, count))
    own = circuit.inputs, 1 + circuit.inputs
    weight[own], doubt[own] = 1.0, SMALLEST
    for layer, span in circuit:
        if not isinstance(layer, Affine):
            own = np.arange(span.start, span.stop), width + np.arange(layer.size)
            weight[own], doubt[own], width = 1.0, SMALLEST, width + layer.size
            layers.append((layer, own[1]))
            continue
        (factors, radii), (bias, bias_radius) = layer.weight.floats, layer.bias.floats
        gamma = _gamma(factors.shape[1])
        radii = radii + gamma * np.abs(factors)
        read, spread = weight[layer.reads, :width], doubt[layer.reads, :width]
        weight[span, :width] = np.vecmat(factors, read) if read.ndim == 3 else factors @ read
        factors = np.hstack([np.abs(factors) + radii, radii])
        read = np.concatenate([spread, np.abs(read)], -2)
        spread = np.vecmat(factors, read) if read.ndim == 3 else factors @ read
        weight[span, 0] += bias
        spread[:, 0] += bias_radius + gamma * np.abs(bias)
        doubt[span, :width] = spread * (1 + gamma) + SMALLEST * (spread != 0)
    return weight, doubt, layers


def _joined(layers: list[Layer], kept: Bools) -> Layer:
    names = ("reads", "slopes") if isinstance(layers[0], Piecewise) else ("reads",)
    arrays = {name: np.hstack([getattr(layer, name) for layer in layers]) for name in names}
    return replace(layers[0], **{name: array[:, kept] for name, array in arrays.items()})
