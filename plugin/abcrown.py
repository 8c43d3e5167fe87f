"""A complete verifier for alpha-beta-CROWN's setting `general.complete_verifier`."""

import logging
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from lyapcert.adapters.files import write_atomically
from lyapcert.adapters.vnnlib import assignment_text
from lyapcert.analyses.satisfiability import solve
from lyapcert.core.errors import InputError, LyapcertError
from lyapcert.core.properties import Case, Inequality, Limit, Property, Variable
from lyapcert.core.rational import rationals
from lyapcert.inputs import PathLike, load_network
from lyapcert.session import session

_WORDS = {"proved": "safe", "refuted": "unsafe", "unknown": "unknown"}


def verify(model: Any, vnnlib: Sequence[Any], onnx_path: PathLike | None) -> str:
    """Return "safe", "unsafe" or "unknown". The caller's timeout and `cex_path` are honoured.

    Args:
        model: The torch module, which is used only if there is no ONNX file.
        vnnlib: Pairs of a box, as (lower, upper) for each input, and a list of (mat, rhs). It is
            unsafe if some input of a box has mat @ y <= rhs for one of them.
    """
    settings = getattr(sys.modules.get("arguments"), "Config", None)
    try:
        with session(float(settings["bab"]["timeout"]) if settings else None) as budget:
            network = load_network(onnx_path or model, len(vnnlib[0][0]))
            asked = _property(vnnlib, len(network.graph.outputs))
            found = solve(network, asked, budget)
    except LyapcertError as error:
        logging.getLogger(__name__).warning("lyapcert cannot decide this instance: %s", error)
        return "unknown"
    witness = found.counterexample
    if witness and settings and settings["general"]["save_adv_example"]:
        text = assignment_text(asked, witness.x, witness.y)
        write_atomically(settings["attack"]["cex_path"], text)
    return _WORDS[found.verdict]


def _property(vnnlib: Sequence[Any], outputs: int) -> Property:
    inputs, cases = len(vnnlib[0][0]), []
    for box, disjuncts in vnnlib:
        limits = {}
        for index, (lower, upper) in enumerate(_numbers(box, 2)):
            limits[index, 1], limits[index, -1] = Limit(lower), Limit(-upper)
        for matrix, limit in disjuncts:
            pairs = zip(
                _numbers(matrix, outputs), _numbers(np.ravel(limit)[:, None], 1), strict=True
            )
            rows = (
                Inequality({inputs + j: -v for j, v in enumerate(row) if v}, rhs[0])
                for row, rhs in pairs
            )
            cases.append(Case(limits, tuple(rows)))
    x, y = (
        tuple(Variable(f"{s}_{i}", "real", ()) for i in range(n))
        for s, n in (("X", inputs), ("Y", outputs))
    )
    return Property(x, y, tuple(cases))


def _numbers(rows: Any, columns: int) -> Any:
    array = np.asarray(rows, float)
    if array.shape[1:] != (columns,) or not np.isfinite(array).all():
        raise InputError(f"the specification needs finite rows of {columns} numbers here.")
    return rationals(array)
