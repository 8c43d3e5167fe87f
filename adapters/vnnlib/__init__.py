"""VNN-LIB properties, and the files of VNN-COMP."""

from lyapcert.adapters.vnnlib.competition import (
    PARTIAL_LISTS,
    Instance,
    assignment_text,
    read_instances,
    table_text,
    violation_text,
)
from lyapcert.adapters.vnnlib.reader import read_property

__all__ = [
    "PARTIAL_LISTS",
    "Instance",
    "assignment_text",
    "read_instances",
    "read_property",
    "table_text",
    "violation_text",
]
