"""VNN-COMP's list of instances, and the table of their results."""

import csv
import io
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from lyapcert.adapters.files import PathLike
from lyapcert.adapters.vnnlib.syntax import read_text
from lyapcert.core.errors import InputError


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
            header = not instances and len(cells) == 3 and not any(map(str.isdigit, cells[2]))
            if not cells or (header and ".onnx" not in cells[0]):
                continue
            network, asked, timeout = cells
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
