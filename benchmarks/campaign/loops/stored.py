"""A second reading of a problem file and its networks. It uses nothing of lyapcert.

The same code runs on float64 rows, to search, and on Arb balls, to decide. Complex rows give
derivatives (the complex-step method): NumPy orders them by the real part first, so the derivative
at a kink is the one-sided one.
"""

import re
from collections.abc import Callable
from fractions import Fraction
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import yaml
from flint import arb
from scipy.special import erf

BITS = 1200
"""The precision for Arb. A difference quotient over `_STEP` is then good to 120 digits."""
_STEP = 2.0**-400
_LEAK = float(np.float32(0.01))
_NUMBER = re.compile(r"(?<![\w.])\d[\d.]*(e[-+]?\d+)?")

type Rows = np.ndarray
type Function = Callable[..., Any]


def balls(values: Any) -> Rows:
    """Return floats or fractions as Arb balls."""
    ratios = np.frompyfunc(lambda value: Fraction(value).as_integer_ratio(), 1, 2)
    return np.frompyfunc(lambda a, b: arb(a) / b, 2, 1)(*ratios(np.asarray(values).astype(object)))


def _like(x: Rows, values: Any) -> Any:
    return balls(values) if x.dtype == object else np.asarray(values, float)


def _elementary(name: str, in_floats: Function) -> Function:
    in_balls = np.frompyfunc(lambda z: getattr(arb(z), name)(), 1, 1)
    return lambda z: in_balls(z) if np.asarray(z).dtype == object else in_floats(z)


def _larger(a: Any, b: Any) -> Rows:
    return np.where(a < b, b, a)


_F: dict[str, Function] = {
    name: _elementary(name, erf if name == "erf" else getattr(np, name))
    for name in ("sin", "cos", "tan", "atan", "tanh", "exp", "log", "sqrt", "erf")
}
_F |= {
    "abs": lambda z: _larger(z, -z),
    "max": _larger,
    "min": lambda a, b: -_larger(-a, -b),
    "clip": lambda z, low, high: _F["min"](_larger(z, low), high),
    "sigmoid": lambda z: 1 / (1 + _F["exp"](-z)),
}
OPERATORS: dict[str, Function] = {name.capitalize(): function for name, function in _F.items()} | {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Neg": np.negative,
    "Pow": np.power,
    "MatMul": np.matmul,
    "Identity": lambda z: z,
    "Gemm": lambda x, W, b=0, transB=0: x @ (W.T if transB else W) + b,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Gather": lambda z, indices, axis: z.take(indices, axis),
    "ReduceSum": lambda z, axes, keepdims=1: z.sum(tuple(axes), keepdims=bool(keepdims)),
    "Reciprocal": lambda z: 1 / z,
    "Relu": lambda z: _larger(z, 0 * z),
    "LeakyRelu": lambda z, alpha=_LEAK: np.where(z < 0, alpha * z, z),
    "Elu": lambda z: np.where(z < 0, _F["exp"](z) - 1, z),
    "Softplus": lambda z: _F["log"](1 + _F["exp"](z)),
    "Gelu": lambda z: z * (1 + _F["erf"](z / _F["sqrt"](_like(z, 2.0)))) / 2,
}


def network(path: Path) -> Function:
    """Return the function of real numbers that an ONNX file stores."""
    graph = onnx.load(path).graph
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    weights = {
        name: array.astype(float) for name, array in arrays.items() if array.dtype.kind == "f"
    }
    floats, exact = arrays | weights, arrays | {name: balls(w) for name, w in weights.items()}
    steps = []
    for node in graph.node:
        options = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        steps.append((partial(OPERATORS[node.op_type], **options), [*node.input], node.output[0]))

    def run(x: Rows) -> Rows:
        values = (exact if x.dtype == object else floats) | {graph.input[0].name: x}
        for operator, inputs, output in steps:
            values[output] = operator(*(values[name] for name in inputs))
        return values[graph.output[0].name]

    return run


def formulas(texts: list[str], names: list[str]) -> Function:
    """Return the columns that the campaign's own `texts` compute from the columns `names`."""
    source = _NUMBER.sub(r"number(\g<0>)", ", ".join(texts).replace("^", "**"))
    function = eval(f"lambda number, {', '.join(names)}: [{source}]", dict(_F))
    return lambda x: np.column_stack(function(arb if x.dtype == object else float, *x.T))


def corners(box: dict[str, Any], size: int) -> Rows:
    """Return the lower and the upper corner of a box in a problem file."""
    return np.array([np.broadcast_to(box[end], size) for end in ("lower", "upper")], float)


class Stored:
    """The loop of a problem file, and a V. A *point* is a row: a state, then the uncertain values.

    Attributes:
        uncertainty: The corners of those values: the parameters, then the disturbance.
    """

    def __init__(self, problem: Path, lyapunov: Path, equilibrium: Rows | None = None) -> None:
        self.keys = keys = yaml.load(problem.read_text(), yaml.CSafeLoader)
        self.discrete = keys["time"] == "discrete"
        self.centre = np.array(keys["equilibrium"] if equilibrium is None else equilibrium, float)
        self.size = size = len(self.centre)
        self.region = corners(keys["region"], size) if "region" in keys else None
        ranges = keys.get("parameters", {})
        pushes = corners(keys.get("disturbance", {"lower": 0, "upper": 0}), size)
        self.uncertainty = np.hstack([*(corners(span, 1) for span in ranges.values()), pushes])
        self.modes = keys.get("modes", [{}])
        names = [f"x{axis + 1}" for axis in range(size)]
        if isinstance(plant := keys.get("dynamics"), dict):
            self.plant = formulas([*plant.values()], [*plant, *keys.get("inputs", []), *ranges])
        elif plant:
            self.plant = network(problem.parent / plant)
        if "onnx" in keys.get("controller", {}):
            self.policy = network(problem.parent / keys["controller"]["onnx"])
        if lyapunov.suffix == ".onnx":
            self.network = network(lyapunov)
        elif lyapunov.suffix == ".txt":
            self.network = formulas([lyapunov.read_text()], names)
        else:
            P = np.array(yaml.safe_load(lyapunov.read_text()))
            self.network = lambda x: ((d := x - self.centre) @ P * d).sum(1, keepdims=True)
        self._offset = self.network(balls(self.centre[None]))[0, 0]

    def V(self, x: Rows) -> Rows:
        return self.network(x)[:, 0] - (self._offset if x.dtype == object else float(self._offset))

    def slope(self, x: Rows, velocity: Rows) -> Rows:
        """Return the derivative of V from `x` along `velocity`."""
        if x.dtype == object:
            return (self.V(x + _STEP * velocity) - self.V(x)) / _STEP
        return self.V(x + 1j * _STEP * velocity).imag / _STEP

    def controls(self, x: Rows) -> Rows:
        if (keys := self.keys.get("controller")) is None:
            return x[:, :0]
        if "gain" in keys:
            u = np.array(keys["offset"]) - (x - self.centre) @ np.array(keys["gain"]).T
        else:
            u = self.policy(x)
        return _F["clip"](u, _like(x, keys["lower"]), _like(x, keys["upper"]))

    def field(self, points: Rows, mode: int) -> Rows:
        """Return x' under one mode, whether or not it acts there."""
        x, parameters, pushes = np.split(points, [self.size, -self.size], axis=1)
        inputs = np.hstack([x, self.controls(x), parameters])
        if not (keys := self.modes[mode]):
            return self.plant(inputs) + pushes
        matrix = np.hstack([keys[name] for name in "AB" if name in keys])
        return inputs @ matrix.T + np.array(keys["c"]) + pushes

    def acts(self, x: Rows, mode: int) -> Rows:
        if "P" not in (keys := self.modes[mode]):
            return np.ones(len(x), bool)
        return ((x @ np.array(keys["P"]).T - keys["q"]).astype(float) <= 0).all(1)

    def step(self, points: Rows) -> Rows:
        """Return x' under the last mode that acts."""

        def override(after: Rows, mode: int) -> Rows:
            acts = self.acts(points[:, : self.size], mode)
            return np.where(acts[:, None], self.field(points, mode), after)

        return reduce(override, range(1, len(self.modes)), self.field(points, 0))

    def motion(self, points: Rows) -> Rows:
        """Return the velocity, or what one step adds to the state."""
        return self.step(points) - self.discrete * points[:, : self.size]

    def points(self, x: Rows, rng: np.random.Generator) -> Rows:
        """Return the states `x` with random uncertain values, of which half are extreme."""
        lower, upper = self.uncertainty
        shares = rng.uniform(-0.5, 1.5, (len(x), len(lower)))
        return np.hstack([x, (lower + shares * (upper - lower)).clip(lower, upper)])
