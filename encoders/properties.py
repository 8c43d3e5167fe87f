"""The cases of a property as queries."""

from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np

from lyapcert.core.arrays import Ints
from lyapcert.core.builder import Builder
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.properties import Inequality
from lyapcert.core.query import Query
from lyapcert.core.sets import Box
from lyapcert.core.units import TwoSlope

_TRUE = Inequality({}, Fraction(1))


def closure_query(network: Graph, rows: Sequence[Inequality], box: Box) -> Query:
    """Return a query that holds only if no state of `box` meets all `rows`.

    It adds no units, but of the strict rows it takes only one strictly.
    """
    first, *others = sorted(rows, key=lambda row: not row.strict) or [_TRUE]
    return least_query(network, [first], others, box)


def least_query(
    network: Graph, lowest: Sequence[Inequality], others: Sequence[Inequality], box: Box
) -> Query:
    """Return the query on the least value of `lowest`, where `others` are at least zero.

    It fails where that value is above zero or, unless `lowest` are strict, equal to it.
    """
    builder = Builder(network.inputs)
    variables = np.concatenate([builder.input, builder.call(network, builder.input)])
    signs = [1] * len(lowest) + [-1] * len(others)
    values = _add_rows(builder, variables, [*lowest, *others], signs)
    least = builder.extreme(values[: len(lowest)], -1.0)
    return Query(builder.finish(least, values[len(lowest) :]), box, strict=not lowest[0].strict)


def with_inputs_replaced(network: Graph, values: Mapping[int, Inequality]) -> Graph:
    """Return `network` with some inputs replaced by the left sides of rows on the others."""
    builder = Builder(network.inputs)
    inputs = builder.input.copy()
    inputs[list(values)] = _add_rows(builder, builder.input, [*values.values()], [1] * len(values))
    return builder.finish(builder.call(network, inputs))


def _add_rows(
    builder: Builder, variables: Ints, rows: Sequence[Inequality], signs: Sequence[int]
) -> Ints:
    used = sorted({index for row in rows for index in row.terms})
    factors = np.array(
        [[*(row.terms.get(i, 0) for i in used), row.constant] for row in rows], object
    )
    factors *= np.array(signs, object)[:, None]
    nearest, ones = factors.astype(float), np.ones(len(rows))
    exact = {"weight": factors[:, :-1].ravel(), "bias": factors[:, -1]}
    weight, bias = nearest[:, :-1].copy(), nearest[:, -1].copy()
    return builder.add(Stage(variables[used], weight, bias, TwoSlope(ones, ones), exact=exact))
