"""What VNN-COMP's tools exchange: lists of instances, properties, assignments and results."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import numpy as np

from lyapcert.adapters.files import PathLike
from lyapcert.adapters.vnnlib.reader import read_text
from lyapcert.core.arrays import Floats
from lyapcert.core.errors import InputError
from lyapcert.core.properties import Property
from lyapcert.core.sets import Box

PARTIAL_LISTS = {
    "positivity_only.csv": "the decrease condition",
    "away_from_equilibrium.csv": "the states next to the equilibrium",
}
"""The lists that `export` writes when instances cannot state a whole claim, and what they lack."""


@dataclass(frozen=True)
class Instance:
    network: Path
    property: Path
    timeout: float


def read_instances(source: PathLike) -> list[Instance]:
    """Return the rows `network, property, timeout` of an instances.csv, which may have a header."""
    path = Path(source)
    instances: list[Instance] = []
    text = read_text(path)
    delimiter = max(",;\t", key=text.count)
    rows = csv.reader(text.splitlines(), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in rows:
            cells = [cell.strip() for cell in row if cell.strip()]
            listed = any(word in cell.lower() for cell in cells for word in (".onnx", ".vnnlib"))
            timed = len(cells) == 3 and cells[2][0].isdigit()
            if not cells or not (instances or listed or timed):
                continue  # An empty row, a title or a header.
            network, asked, timeout = cells
            if delimiter == ";" and not re.search(r",\d{3}$", timeout):  # 1,200 is ambiguous.
                timeout = timeout.replace(",", ".")
            if not 0 < float(timeout) < math.inf:
                raise ValueError
            instances.append(Instance(_found(path, network), _found(path, asked), float(timeout)))
    except ValueError, OSError, csv.Error:
        raise InputError(
            f"{path}, line {rows.line_num}: expected a network, a property and a timeout in "
            "seconds, separated by commas, as in net.onnx,prop.vnnlib,60."
        ) from None
    if not instances:
        raise InputError(f"{path}: it lists no instances.")
    return instances


def _found(listing: Path, name: str) -> Path:
    """Benchmarks are published gzipped, under the names that they have once unpacked."""
    path = listing.parent / name.replace("\\", "/")
    packed = path.parent / f"{path.name}.gz"
    return packed if packed.exists() and not path.exists() else path


def table_text(rows: Iterable[Sequence[object]]) -> str:
    """Return `rows` as CSV, in which a spreadsheet finds no formula."""
    text = io.StringIO()
    for row in rows:
        cells = (f"'{cell}" if str(cell).startswith(tuple("=+-@")) else cell for cell in row)
        csv.writer(text, lineterminator="\n").writerow(cells)
    return text.getvalue()


def violation_text(box: Box, slack: Floats, title: str) -> str:
    """Return the property that some X in `box` has Y_0 >= 0 and the other Y <= 0, to `slack`."""
    lines = [f"; {title}"]
    lines += [f"(declare-const X_{i} Real)" for i in range(len(box.lower))]
    lines += [f"(declare-const Y_{j} Real)" for j in range(len(slack))]
    for i, (lower, upper) in enumerate(zip(box.lower, box.upper, strict=True)):
        lines += [f"(assert (>= X_{i} {_exact(lower)}))", f"(assert (<= X_{i} {_exact(upper)}))"]
    lines += [f"(assert (>= Y_0 {_exact(0.0 - slack[0])}))"]
    lines += [f"(assert (<= Y_{j} {_exact(slack[j])}))" for j in range(1, len(slack))]
    return "\n".join(lines) + "\n"


def assignment_text(asked: Property, x: Floats, y: Floats) -> str:
    """Return the inputs and outputs in VNN-COMP's form for 1.0, and the standard's for 2.0."""
    values = (np.format_float_positional(value, trim="0") for value in np.concatenate([x, y]))
    variables = (*asked.inputs, *asked.outputs)
    if asked.network is None:
        return "(" + "\n ".join(f"({v.name} {next(values)})" for v in variables) + ")\n"
    lines = []
    for variable in variables:
        shape = ",".join(map(str, variable.shape))
        lines.append(f"{variable.name} {variable.element_type} [{shape}]")
        lines += [next(values) for _ in range(variable.size)]
    return "\n".join(lines) + "\n"


def _exact(value: float) -> str:
    text = format(Decimal(value), "f")
    return text if "." in text else f"{text}.0"
