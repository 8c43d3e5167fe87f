"""The keys of a problem and the type of each. Sizes are compared later, in `assembly`."""

import difflib
import math
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from lyapcert.core.errors import InputError

MAX_STATES = 200
MAX_SETS = 1_000
MAX_STEPS = 100_000


def _native(value: Any) -> Any:
    """Arrays, tensors and their scalars become lists and Python numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def _not_boolean(value: Any) -> Any:
    value = _native(value)
    if isinstance(value, bool):
        raise ValueError(f"expected a number, found {str(value).lower()}")
    return value


def _not_nan(value: float) -> float:
    if math.isnan(value):
        raise ValueError("expected a number, found NaN")
    return value


def _vector(value: Any, validate: ValidatorFunctionWrapHandler) -> list[float] | float:
    """A column is a vector too, and a lone number is kept, to stand for every entry."""
    value = _native(value)
    if not isinstance(value, list | tuple):
        return validate([value])[0]
    is_column = all(isinstance(row, list | tuple) and len(row) == 1 for row in value)
    return validate([row[0] for row in value] if is_column else value)


def _rectangular(rows: list[list[float]]) -> list[list[float]]:
    for index, row in enumerate(rows):
        if len(row) != len(rows[0]):
            raise ValueError(f"row {index} has length {len(row)}, but row 0 has {len(rows[0])}")
    return rows


_Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_boolean)]
_Limit = Annotated[float, BeforeValidator(_not_boolean), AfterValidator(_not_nan)]
_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_boolean)]
_Steps = Annotated[int, Field(gt=0, le=MAX_STEPS), BeforeValidator(_not_boolean)]
_Vector = Annotated[list[_Number], Field(fail_fast=True), WrapValidator(_vector)]
_Limits = Annotated[list[_Limit], Field(fail_fast=True), WrapValidator(_vector)]
_Matrix = Annotated[
    list[Annotated[list[_Number], Field(fail_fast=True)]],
    Field(fail_fast=True),
    BeforeValidator(_native),
    AfterValidator(_rectangular),
]


class _Keys(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _known_keys_only(cls, given: Any) -> Any:
        known = {name.lower(): name for name in cls.model_fields}
        listing = ", ".join(known.values())
        if not isinstance(given, Mapping):
            raise ValueError(f"expected a mapping with keys among {listing}; found {_shown(given)}")
        for key in given:
            if key not in cls.model_fields:
                nearest = difflib.get_close_matches(str(key).lower()[:100], known, n=1)
                if nearest:
                    raise ValueError(
                        f"unknown key {_shown(key)}. Did you mean {known[nearest[0]]!r}?"
                    )
                raise ValueError(f"unknown key {_shown(key)}. The keys here are {listing}")
        return given


class ModeKeys(_Keys):
    A: _Matrix
    B: _Matrix | None = None
    c: _Vector | None = None
    P: _Matrix | None = None
    q: _Vector | None = None


class ControllerKeys(_Keys):
    onnx: Any
    lower: _Limits | None = None
    upper: _Limits | None = None


class BoxKeys(_Keys):
    lower: _Vector
    upper: _Vector


class SetKeys(_Keys):
    lower: _Limits | None = None
    upper: _Limits | None = None
    P: _Matrix | None = None
    q: _Vector | None = None


class ProblemKeys(_Keys):
    time: Literal["discrete", "continuous"]
    modes: Annotated[list[ModeKeys], Field(fail_fast=True)] | None = None
    controller: ControllerKeys | None = None
    dynamics: Any = None
    equilibrium: _Vector | None = None
    region: BoxKeys | None = None
    eps1: _Positive | None = None
    eps2: _Positive | None = None
    initial: BoxKeys | None = None
    steps: _Steps | None = None
    avoid: Annotated[list[SetKeys], Field(fail_fast=True, max_length=MAX_SETS)] | None = None
    goal: SetKeys | None = None
    disturbance: BoxKeys | None = None


_EXPECTED = {
    "float_type": "a number",
    "float_parsing": "a number, written like -0.5 or 1e-3",
    "finite_number": "a finite number, neither NaN nor infinite",
    "greater_than": "a positive number",
    "less_than_equal": f"at most {MAX_STEPS:,}",
    "int_type": "a whole number",
    "int_parsing": "a whole number",
    "int_from_float": "a whole number",
    "literal_error": "'discrete' or 'continuous'",
    "list_type": "a list",
    "too_long": f"at most {MAX_SETS:,} sets",
}


def validate(document: Any) -> ProblemKeys:
    """Check the keys and types of `document`, and report its first fault by key."""
    try:
        return ProblemKeys.model_validate(document)
    except ValidationError as faults:
        fault = faults.errors(include_url=False)[0]
    path, kind = fault["loc"], fault["type"]
    if kind == "missing":
        path, text = path[:-1], f"the key {path[-1]!r} is missing"
    elif kind == "value_error":
        text = str(fault["ctx"]["error"])
    elif kind in _EXPECTED:
        text = f"expected {_EXPECTED[kind]}, found {_shown(fault['input'])}"
        if kind == "list_type" and {"A", "B", "P"} & set(path):
            text += ". A matrix is a list of rows, such as [[1, 0], [0, 1]] or [[0], [1]]"
    else:
        text = fault["msg"]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    raise InputError(f"{key[1:]}{': ' if key else ''}{text}{'' if text.endswith('?') else '.'}")


def _shown(value: Any) -> str:
    brief = reprlib.Repr()
    brief.maxlevel, brief.maxstring = 2, 60
    return "nothing" if value is None else brief.repr(value)
