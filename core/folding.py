"""Multiplying out the linear units of a graph, with a bound on the rounding that this costs."""

from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np
from scipy.sparse import csr_array, hstack, vstack

from lyapcert.core.arrays import Bools, Floats, Ints, Matrix, dense, diagonals
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.propagate import poll
from lyapcert.core.rounding import growth, longest_row, matrix_magnitude, stage_magnitudes
from lyapcert.core.units import Product, Smooth, TwoSlope, Unit, partners, renumbered, selected

_DENSE_SHARE = 0.25
_DENSE_SIZE = 4096
"""A matrix is held densely if more than that share of it is filled, or it has this few entries."""
_DENSE_WIDTH = 256


@dataclass(frozen=True, eq=False)
class Folded:
    """A graph of the units that are not linear, then one linear stage that holds the outputs.

    The original function is *exactly* that of `graph` with other weights and biases, which differ
    from those stored by no more than the errors, entry by entry. Each stage reads sorted, distinct
    signals.

    Attributes:
        weight_errors, bias_errors: For each stage, in the shapes of its weight and bias.
        signals: The original number of each signal before the last stage.
    """

    graph: Graph
    weight_errors: tuple[Matrix, ...]
    bias_errors: tuple[Floats, ...]
    signals: Ints


@dataclass(frozen=True, eq=False)
class _Forms:
    """Affine functions of the kept signals, one a row. The last column is the constant.

    With few columns they are dense, since sparse operations are slow to start.
    """

    value: Matrix
    error: Matrix

    def rows(self, which: Ints | Bools) -> _Forms:
        return _Forms(self.value[which], self.error[which])


_FOLDED: WeakKeyDictionary[Graph, Folded] = WeakKeyDictionary()


def fold(graph: Graph) -> Folded:
    """Multiply out the linear units. Skip connections remain, and sparse weights stay sparse."""
    if graph not in _FOLDED:
        _FOLDED[graph] = _folded(graph)
    return _FOLDED[graph]


@np.errstate(over="ignore", invalid="ignore")
def _folded(graph: Graph) -> Folded:
    kept = _kept(graph)
    numbers = np.cumsum(kept) - 1
    width = int(kept.sum()) + 1
    starts = np.array([0] + [span.start for span in graph.spans])
    blocks = [_identities(np.arange(graph.inputs), width)]
    parts = []
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        stays, unit = kept[span], stage.unit
        poll(stage)
        if stage.size and stays.all() and _is_folded(stage, kept):
            parts.append(_unchanged(stage, numbers))
            blocks.append(_identities(numbers[span], width))
            continue
        z = _stage_forms(stage, _gather(blocks, starts, stage.reads))
        if stays.any():
            parts.append(_stage(z.rows(stays), renumbered(selected(unit, stays), numbers)))
        slopes = np.ones(stage.size) if isinstance(unit, Smooth | Product) else unit.right
        blocks.append(_value_forms(z, slopes, stays, numbers[span]))
    ones = np.ones(len(graph.outputs))
    parts.append(_stage(_gather(blocks, starts, graph.outputs), TwoSlope(ones, ones)))
    stages, weight_errors, bias_errors = zip(*parts, strict=True)
    folded = Graph(graph.inputs, stages, width - 1 + np.arange(len(ones)))
    return Folded(folded, weight_errors, bias_errors, np.flatnonzero(kept))


def compact(matrix: Matrix) -> Matrix:
    """Return `matrix` as an array if it is small or well filled, and as CSR otherwise."""
    if isinstance(matrix, np.ndarray):
        return matrix
    size = matrix.shape[0] * matrix.shape[1]
    return dense(matrix) if size <= _DENSE_SIZE or matrix.nnz > _DENSE_SHARE * size else matrix


def without_zeros(graph: Graph) -> Graph:
    """Return the same function, with large weights that are mostly zero held as CSR."""
    return replace(graph, stages=tuple(map(_without_zeros, graph.stages)))


def _without_zeros(stage: Stage) -> Stage:
    weight = stage.weight
    if not isinstance(weight, np.ndarray) or weight.size <= _DENSE_SIZE or "weight" in stage.exact:
        return stage
    if np.count_nonzero(weight) > _DENSE_SHARE / 4 * weight.size:
        return stage
    return replace(stage, weight=csr_array(weight), origin={})


def _kept(graph: Graph) -> Bools:
    """Mark the inputs, the units that are not linear, and their gates and factors."""
    kept = np.ones(graph.signals, bool)
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        kept[span] = stage.bends
        if len(needed := partners(stage.unit)):
            kept[needed[stage.bends]] = True
    return kept


def _is_folded(stage: Stage, kept: Bools) -> bool:
    """Whether `stage` holds its true numbers, and reads kept signals in increasing order."""
    return not stage.exact and bool(kept[stage.reads].all() and (np.diff(stage.reads) > 0).all())


def _unchanged(stage: Stage, numbers: Ints) -> tuple[Stage, Matrix, Floats]:
    """Return `stage` with no error. It shares its weight, unless that is dense but mostly zero."""
    weight = _without_zeros(stage).weight
    same = Stage(numbers[stage.reads], compact(weight), stage.bias, renumbered(stage.unit, numbers))
    errors = (
        np.zeros(weight.shape) if np.prod(weight.shape) <= _DENSE_SIZE else csr_array(weight.shape)
    )
    return same, errors, np.zeros(stage.size)


def _identities(columns: Ints, width: int) -> _Forms:
    count = len(columns)
    if width <= _DENSE_WIDTH:
        return _Forms(1.0 * (columns[:, None] == np.arange(width)), np.zeros((count, width)))
    value = csr_array((np.ones(count), columns, np.arange(count + 1)), shape=(count, width))
    return _Forms(value, csr_array((count, width)))


def _stacked(blocks: list[_Forms]) -> _Forms:
    if len(blocks) == 1:
        return blocks[0]
    values, errors = [block.value for block in blocks], [block.error for block in blocks]
    if isinstance(values[0], np.ndarray):
        return _Forms(np.vstack(values), np.vstack(errors))
    return _Forms(vstack(values, format="csr"), vstack(errors, format="csr"))


def _gather(blocks: list[_Forms], starts: Ints, signals: Ints) -> _Forms:
    """Return the forms of `signals`, from one block for the inputs and one for each stage."""
    owners = np.searchsorted(starts, signals, side="right") - 1
    used, position = np.unique(owners, return_inverse=True)
    chosen = [blocks[owner] for owner in used] or blocks[:1]
    offsets = np.cumsum([0] + [block.value.shape[0] for block in chosen])
    return _stacked(chosen).rows(offsets[position] + signals - starts[owners])


def _stage_forms(stage: Stage, operand: _Forms) -> _Forms:
    """Return the forms of z. The bias is one more weight, on the constant."""
    width = operand.value.shape[1]
    operand = _stacked([operand, _identities(np.array([width - 1]), width)])
    weight, sizes = _beside(stage.weight, stage.bias), _beside(*stage_magnitudes(stage))
    return _product(weight, sizes, operand)


def _value_forms(z: _Forms, slopes: Floats, stays: Bools, numbers: Ints) -> _Forms:
    """Return the forms of a stage's values: a kept unit is itself, and another is slope times z."""
    own = _identities(numbers[stays], z.value.shape[1])
    if stays.all():
        return own
    linear = z.rows(~stays)
    if (slopes[~stays] != 1).any():
        scaling = diagonals(slopes[None, ~stays])
        linear = _product(scaling, matrix_magnitude(scaling), linear)
    order = np.concatenate([np.flatnonzero(stays), np.flatnonzero(~stays)])
    return _stacked([own, linear]).rows(np.argsort(order))


def _product(weight: Matrix, sizes: Matrix, operand: _Forms) -> _Forms:
    """Return `weight @ operand`, for a weight that is the nearest float64 to the true one."""
    rounding = growth(longest_row(weight))
    spread = rounding * matrix_magnitude(operand.value) + (1 + rounding) * operand.error
    return _Forms(_times(weight, operand.value), _times(sizes, matrix_magnitude(spread)))


def _times(weight: Matrix, forms: Matrix) -> Matrix:
    """Multiply on the columns in use, so that dense factors meet in BLAS."""
    if isinstance(forms, np.ndarray):
        return weight @ forms
    columns = _columns(forms)
    product = csr_array(weight @ compact(forms[:, columns]))
    shape = (weight.shape[0], forms.shape[1])
    return csr_array((product.data, columns[product.indices], product.indptr), shape=shape)


def _columns(forms: Matrix) -> Ints:
    if isinstance(forms, np.ndarray):
        return np.flatnonzero(forms.any(0))
    return np.flatnonzero(np.bincount(forms.indices, minlength=1))


def _beside(weight: Matrix, bias: Floats) -> Matrix:
    if isinstance(weight, np.ndarray):
        return np.column_stack([weight, bias])
    return hstack([weight, csr_array(bias[:, None])], format="csr")


def _stage(z: _Forms, unit: Unit) -> tuple[Stage, Matrix, Floats]:
    """Return the stage with the inputs `z`, and the errors of its weight and bias."""
    constant = z.value.shape[1] - 1
    reads = np.union1d(_columns(z.value), _columns(z.error))
    reads = reads[reads != constant]
    bias, bias_error = (dense(forms[:, [constant]])[:, 0] for forms in (z.value, z.error))
    stage = Stage(reads, compact(z.value[:, reads]), bias, unit)
    return stage, compact(z.error[:, reads]), bias_error
