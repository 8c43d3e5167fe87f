"""Problem files: text becomes a document, the schema checks it, and a problem is assembled."""

from pathlib import Path

from lyapcert.adapters.files import PathLike
from lyapcert.adapters.problem_file.assembly import build_box, build_problem
from lyapcert.adapters.problem_file.document import read_document
from lyapcert.core.problem import Problem

__all__ = ["build_box", "build_problem", "read_document", "read_problem"]


def read_problem(path: PathLike) -> Problem:
    """Read a YAML or JSON problem file, and the networks that it names."""
    return build_problem(read_document(Path(path)), str(Path(path)), Path(path).parent)
