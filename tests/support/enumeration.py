"""The Lyapunov conditions of a small bias-free perceptron, by brute force in fractions.

Every activation pattern is tried in every orthant. Its cone's extreme rays are found among the
solutions of all choices of n - 1 planes. It shares nothing with the product.
"""

from fractions import Fraction
from itertools import combinations, product
from math import lcm
from operator import mul

import numpy as np


def exact(array):
    return np.vectorize(Fraction, otypes=[object])(np.asarray(array, float))


def _normal(rows):
    if len(rows) < 2:
        return (-rows[0][1], rows[0][0]) if rows else (1,)
    (a, b, c), (d, e, f) = rows
    return b * f - c * e, c * d - a * f, a * e - b * d


def rays(rows, size):
    """The extreme rays of the pointed cone on which all `rows` are >= 0."""
    scales = [lcm(*(entry.denominator for entry in row)) for row in rows]
    rows = {tuple(map(int, row * scale)) for row, scale in zip(rows, scales, strict=True)}
    found = set()
    for normal in filter(any, map(_normal, combinations(rows, size - 1))):
        for ray in (normal, tuple(-entry for entry in normal)):
            if all(sum(map(mul, row, ray, strict=True)) >= 0 for row in rows):
                found.add(tuple(Fraction(entry, max(map(abs, ray))) for entry in ray))
    return [np.array(ray, object) for ray in found]


def pieces(weights, slope, jacobian, rows):
    """Yield the rows and the gradient of each full-dimensional piece of V(jacobian @ x)."""
    inputs = weights[0] @ jacobian
    if len(weights) == 1:
        yield rows, inputs[0]
        return
    size, cells = jacobian.shape[1], [(rows, [])]
    for form in inputs:
        grown = []
        for walls, slopes in cells:
            values = [form @ ray for ray in rays(walls, size)]
            if min(values) < 0 < max(values):
                grown += [([*walls, form], [*slopes, 1]), ([*walls, -form], [*slopes, slope])]
            else:
                grown.append((walls, [*slopes, slope if min(values) < 0 else 1]))
        cells = grown
    for walls, slopes in cells:
        yield from pieces(weights[1:], slope, np.array(slopes, object)[:, None] * inputs, walls)


def largest_constants(weights, slope, modes, discrete):
    """Return the largest eps1 and, if that is positive, the largest eps2. A mode is (A, P)."""
    weights, slope = [exact(w) for w in weights], Fraction(slope)
    size = weights[0].shape[1]
    identity, eps1, eps2 = exact(np.eye(size)), [], []
    cells = [
        cell
        for signs in product((-1, 1), repeat=size)
        for cell in pieces(weights, slope, identity, list(identity * np.array(signs, object)))
    ]
    for rows, gradient in cells:
        eps1 += [gradient @ ray / abs(ray).sum() for ray in rays(rows, size)]
    if min(eps1) <= 0:
        return min(eps1), None
    for (rows, gradient), (matrix, domain) in product(cells, modes):
        matrix, guards = exact(matrix), [-exact(row) for row in domain]
        following = (
            pieces(weights, slope, matrix, rows) if discrete else [(rows, gradient @ matrix)]
        )
        for walls, later in following:
            change = later - gradient if discrete else later
            eps2 += [-(change @ ray) / (gradient @ ray) for ray in rays(walls + guards, size)]
    return min(eps1), min(eps2)
