"""The keys of a problem and the type of each. Sizes are compared later, in `assembly`."""

import difflib
import math
import re
import reprlib
from collections import Counter
from collections.abc import Mapping
from numbers import Real
from typing import Annotated, Any, Literal

import numpy as np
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
from lyapcert.core.sets import Box, Polytope

MAX_STATES = 200
MAX_SETS = 1_000
MAX_STEPS = 100_000
NEAREST = "nearest"


def _native(value: Any) -> Any:
    """Arrays, tensors and their scalars become lists and Python numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def _number(value: Any) -> Any:
    """A formula that names pi, such as -pi/2, stands for its value in float64."""
    value = _native(value)
    if isinstance(value, str) and re.search(r"\bpi\b", value):
        from lyapcert.adapters.formulas import Scope

        graph = Scope([], [], [], {}).lower({"the formula": value})
        return graph.trace(np.empty((1, 0)))[1][graph.outputs].item()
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


def _listed(value: Any) -> Any:
    """A lone name is a list of one."""
    return [value] if isinstance(value, str) else _native(value)


def _word(value: Any) -> Any:
    """A word of the format may be written in any letter case."""
    return value.strip().lower() if isinstance(value, str) else value


def _equilibrium(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    if not isinstance(value, str):
        return validate(value)
    try:
        return NEAREST if _word(value) == NEAREST else validate(value)
    except ValidationError:
        raise ValueError(
            f"expected a list of numbers or 'nearest', found {_shown(value)}"
        ) from None


def _name(value: Any) -> str:
    if isinstance(value, str) and value.endswith(("'", "/dt", "+", "+1]", "+1)")):
        raise ValueError(
            f"{_shown(value)} is not a name. Write only the state's name before its formula; "
            "`time` says whether that gives the derivative or the next value"
        )
    if not (isinstance(value, str) and value.isidentifier()):
        raise ValueError(
            f"{_shown(value)} is not a name. Use letters, digits and _, and start with a letter. "
            "Inside { } or [ ], put a formula that has a comma in quotes"
        )
    return value


def _distinct(names: list[str]) -> list[str]:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{_shown(repeated[0])} appears twice. Give each its own name")
    return names


def _formula(value: Any, validate: ValidatorFunctionWrapHandler) -> float | str:
    """Text is parsed later, and a number is a formula too."""
    if isinstance(value, str):
        return value
    if value is None or isinstance(value, list | tuple | Mapping):
        raise ValueError(f"expected a formula or a number, found {_shown(value)}")
    return validate(value)


def _network_or_formulas(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    return validate(value) if isinstance(value, Mapping) else value


def _output(value: Any) -> Any:
    if type(value) not in (str, int, type(None)):
        raise ValueError(f"expected the name or the number of an output, found {_shown(value)}")
    return value


def _rows(value: Any) -> Any:
    """The gain of a single control may be written as one row."""
    value = _native(value)
    rows = value if isinstance(value, list | tuple) else [value]
    return rows if any(isinstance(_native(row), list | tuple) for row in rows) else [rows]


def _rectangular(rows: list[list[float]]) -> list[list[float]]:
    for index, row in enumerate(rows):
        if len(row) != len(rows[0]):
            raise ValueError(f"row {index} has length {len(row)}, but row 0 has {len(rows[0])}")
    return rows


_Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_number)]
_Limit = Annotated[float, BeforeValidator(_number), AfterValidator(_not_nan)]
_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_number)]
_Steps = Annotated[int, Field(gt=0, le=MAX_STEPS), BeforeValidator(_number)]
_Vector = Annotated[list[_Number], Field(fail_fast=True), WrapValidator(_vector)]
_Limits = Annotated[list[_Limit], Field(fail_fast=True), WrapValidator(_vector)]
_Matrix = Annotated[
    list[Annotated[list[_Number], Field(fail_fast=True)]],
    Field(fail_fast=True),
    BeforeValidator(_native),
    AfterValidator(_rectangular),
]
_Name = Annotated[str, BeforeValidator(_name)]
_Formulas = Annotated[
    dict[_Name, Annotated[_Number, WrapValidator(_formula)]], Field(min_length=1, fail_fast=True)
]


class Keys(BaseModel):
    @classmethod
    def _as_mapping(cls, given: Any) -> Any:
        return given

    @model_validator(mode="before")
    @classmethod
    def _known_keys_only(cls, given: Any) -> Any:
        given = cls._as_mapping(given)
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


class ModeKeys(Keys):
    A: _Matrix | None = None
    dynamics: _Formulas | None = None
    B: _Matrix | None = None
    c: _Vector | None = None
    P: _Matrix | None = None
    q: _Vector | None = None


class ControllerKeys(Keys):
    onnx: Any = None
    output: Annotated[Any, AfterValidator(_output)] = None
    gain: Annotated[_Matrix, BeforeValidator(_rows)] | None = None
    offset: _Vector | None = None
    lower: _Limits | None = None
    upper: _Limits | None = None


class _Corners(Keys):
    """Wherever a box belongs, it may be its keys, the pair (lower, upper), or a `Box`."""

    @classmethod
    def _as_mapping(cls, given: Any) -> Any:
        if isinstance(given, Box | Polytope):
            return vars(given)
        pair = _native(given)
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            return given
        first, second = map(_native, pair)
        if not isinstance(given, tuple) and _could_be_ranges(first, second):
            raise ValueError(
                f"{_shown(pair)} could be the two corners, or the range of each state. Write "
                "{lower: [...], upper: [...]}"
            )
        return {"lower": first, "upper": second}


def _could_be_ranges(first: Any, second: Any) -> bool:
    match first, second:
        case [Real() as a, Real() as b], [Real() as c, Real() as d]:
            return float(a) < float(b) and float(c) < float(d)
    return False


class BoxKeys(_Corners):
    lower: _Vector
    upper: _Vector


class SetKeys(_Corners):
    lower: _Limits | None = None
    upper: _Limits | None = None
    P: _Matrix | None = None
    q: _Vector | None = None


class RangeKeys(_Corners):
    lower: _Number
    upper: _Number


def _parameter(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    if isinstance(_native(value), Mapping | list | tuple):
        return dict(RangeKeys.model_validate(value))
    return _formula(value, validate)


class ProblemKeys(Keys):
    time: Annotated[Literal["discrete", "continuous"], BeforeValidator(_word)]
    modes: Annotated[list[ModeKeys], Field(fail_fast=True)] | None = None
    controller: ControllerKeys | None = None
    dynamics: Annotated[_Formulas, WrapValidator(_network_or_formulas)] | None = None
    inputs: Annotated[list[_Name], BeforeValidator(_listed), AfterValidator(_distinct)] | None = (
        None
    )
    parameters: dict[_Name, Annotated[_Number, WrapValidator(_parameter)]] | None = None
    state_names: (
        Annotated[list[str], BeforeValidator(_listed), AfterValidator(_distinct)] | None
    ) = None
    equilibrium: Annotated[_Vector, WrapValidator(_equilibrium)] | None = None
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
    "dict_type": "a mapping from names to values",
    "string_type": "a name",
    "too_short": "a formula for each state",
    "too_long": f"at most {MAX_SETS:,} sets",
}


class MatrixKeys(Keys):
    """A quadratic V."""

    P: Annotated[_Matrix, BeforeValidator(_rows)]


def validate[Model: Keys](model: type[Model], document: Any) -> Model:
    """Check the keys and types of `document`, and report its first fault by key."""
    try:
        return model.model_validate(document)
    except ValidationError as faults:
        fault = faults.errors(include_url=False)[0]
    path, kind = fault["loc"], fault["type"]
    if path[-1:] == ("[key]",):
        path = path[:-2]
    if kind == "missing":
        path, text = path[:-1], f"the key {path[-1]!r} is missing"
    elif kind == "value_error":
        text = str(fault["ctx"]["error"])
    elif kind in _EXPECTED:
        text = f"expected {_EXPECTED[kind]}, found {_shown(fault['input'])}"
        if kind in ("list_type", "float_parsing") and {"A", "B", "P", "gain"} & set(path):
            text += ". A matrix is a list of rows, such as [[1, 0], [0, 1]] or [[0], [1]]"
        elif kind == "list_type" and path[-1] in ("avoid", "modes"):
            text += ". Put it inside [ ], even if it is the only one"
    else:
        text = fault["msg"]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    raise InputError(f"{key[1:]}{': ' if key else ''}{text}{'' if text.endswith('?') else '.'}")


def _shown(value: Any) -> str:
    brief = reprlib.Repr()
    brief.maxlevel, brief.maxstring = 2, 60
    return "nothing" if value is None else brief.repr(value)
