"""The systems of equations 23 to 27 of Dai, Landry, Pavone and Tedrake (2020), by number."""

from typing import Any

import lyapcert

_QUADRANTS = [[-1, 0], [0, -1]], [[1, 0], [0, 1]], [[-1, 0], [0, 1]], [[1, 0], [0, -1]]
"""First, third, fourth and second."""
_WEDGES = [[1, -1], [-1, -1]], [[1, 1], [-1, 1]], [[-1, 1], [-1, -1]], [[1, 1], [1, -1]]
"""Two with |x1| <= |x2|, then two with |x1| >= |x2|."""


def _system(time: Any, matrices: list[Any], domains: Any, eps2: float) -> lyapcert.Problem:
    modes = [{"A": A, "P": P} for A, P in zip(matrices, domains, strict=True)]
    return lyapcert.Problem(time=time, modes=modes, eps1=0.01, eps2=eps2)


def _wedged(upright: float, level: float, eps2: float) -> lyapcert.Problem:
    matrices = 2 * [[[1, 0.01], [-0.05, upright]]] + 2 * [[[1, 0.05], [-0.01, level]]]
    return _system("discrete", matrices, _WEDGES, eps2)


SYSTEMS = {
    23: _system(
        "discrete",
        [
            [[0.436, 0.323], [0.388, -0.049]],
            [[-0.457, 0.215], [0.491, 0.49]],
            [[-0.999, 0], [-0.139, 0.341]],
            [[-0.022, 0.344], [0.458, 0.271]],
        ],
        _QUADRANTS,
        0.01,
    ),
    24: _wedged(0.897, 0.897, 0.002),
    25: _wedged(0.997, 0.998, 0.0005),
    26: _system(
        "continuous",
        2 * [[[-0.1, 1], [-10, -0.1]]] + 2 * [[[-0.1, 10], [-1, -0.1]]],
        _QUADRANTS,
        0.01,
    ),
    27: _system(
        "continuous", [[[-5, -4], [-1, -2]], [[-2, -4], [20, -2]]], [[[1, 0]], [[-1, 0]]], 0.01
    ),
}
WIDTHS = {23: (4, 4), 24: (8, 4), 25: (8, 8, 2), 26: (8, 4), 27: (4, 2)}
"""The paper's hidden widths."""
