"""Drawing a control loop and a V, and writing the files that a user would bring.

In the coordinates z = (x - x*) / units the motion is a linear contraction in V's norm, plus
nonlinear terms, a controller and uncertainty that may or may not spoil it. A *needle* is a fault
too narrow for sampling to find, at a place that the oracle is told.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import yaml
from onnx import helper, numpy_helper

from benchmarks.campaign.loops.stored import OPERATORS, Stored

# Each feature or kind, and the share of the problems that draw it.
_FEATURES = {
    "continuous": 0.45,
    "piecewise linear": 0.25,
    "float32": 0.5,
    "far equilibrium": 0.4,
    "badly scaled": 0.35,
    "folded offsets": 0.4,
    "small steps": 0.25,
    "near wall": 0.4,
    "stated eps": 0.3,
    "disturbance": 0.2,
    "ranges": 0.25,
    "drift": 0.08,
    "no region": 0.04,
    "partial formula": 0.04,
    "nested formula": 0.25,
    "V off centre": 0.12,
    "unstable core": 0.06,
    "avoid": 0.3,
    "initial": 0.3,
}
_STATES = {f"{n} states": share for n, share in enumerate((0.03, 0.12, 0.45, 0.25, 0.09, 0.06), 1)}
_PLANTS = {"formulas": 0.65, "modes": 0.23, "learned plant": 0.12}
_CONTROLLERS = {"no controller": 0.25, "gain": 0.2, "policy": 0.55}
_CANDIDATES = {"V matrix": 0.35, "V formula": 0.25, "V smooth network": 0.2, "V 1-norm": 0.2}
_NEEDLES = {"no needle": 0.5, "needle in plant": 0.38, "needle in V": 0.12}
_KINKED_UNITS = "Relu", "LeakyRelu"
_SMOOTH_UNITS = "Tanh", "Tanh", "Sigmoid", "Softplus", "Elu", "Gelu", "Sin"
_KINKED_TERMS = "abs({a})", "max({a}, {b})", "clip({a}, -0.3, 0.2)", "min({a} - {b}, 0.4)"
_SMOOTH_TERMS = (
    *("sin(2*{a})", "{a}*{b}", "{a}^3", "(1 - cos(3*{a}))", "tanh(2*{a})", "{a}*cos({b})"),
    *("(exp({a}) - 1)", "(log(3 + {a}) - log(3))", "(sqrt(4 + {a}) - 2)", "{a}/(1 + {b}^2)"),
    *("atan({a} + {b})", "tan(0.6*{a})", "(sigmoid(4*{a}) - 0.5)", "{a}*abs({b})", "-{a}^2"),
)
_NESTINGS = (
    *("sin({a})", "cos({a})", "tanh({a})", "atan({a})", "sigmoid({a})", "abs({a})", "exp(-{a}^2)"),
    *("sqrt(1 + {a}^2)", "log(1 + {a}^2)", "{a}/(1 + {b}^2)", "{a}*{b}", "{a} - {b}", "{a} + 0.3"),
    *("max({a}, {b})", "clip({a}, -0.5, 1)"),
)
_PARTIAL_TERMS = "(sqrt(0.25 + {a}) - 0.5)", "{a}/(2 + 4*{b})", "log(1 + 2*{a})"
_UNCERTAIN_TERMS = "p*{a}", "sin({a})/p", "{a}*cos(6*p)", "abs(p*{a} - {b})", "0.1*(p - 0.65)"
_BOWLS = (
    *("{0}^2", "{0}^2", "2*(1 - cos({0}))", "log(1 + {0}^2)", "{0}*tanh({0})"),
    *("{0}^2 + 0.1*{0}^4", "{0}^2 + 0.2*max({0}, 0)^2", "2*(sqrt(1 + {0}^2) - 1)"),
)
_CONES = "abs({0})", "abs({0}) + 0.3*{0}^2", "abs(tanh({0}))", "tanh(abs({0}))"


@dataclass(frozen=True, eq=False)
class Loop:
    """The files of one problem.

    Attributes:
        units: The scale of each state.
        level: A level of V worth asking about.
        needles: The points at which a fault was planted, or very nearly one.
    """

    problem: Path
    lyapunov: Path
    centre: np.ndarray
    units: np.ndarray
    level: float
    needles: np.ndarray
    features: frozenset[str]

    @property
    def files(self) -> tuple[Path, Path | str]:
        """The arguments of a verb. A formula is given as text."""
        is_formula = self.lyapunov.suffix == ".txt"
        return self.problem, self.lyapunov.read_text() if is_formula else self.lyapunov


class Model:
    """An ONNX graph under construction, whose input is "x"."""

    def __init__(self, inputs: int, dtype: type) -> None:
        self.inputs, self.dtype = inputs, np.dtype(dtype)
        self.nodes: list[onnx.NodeProto] = []
        self.tensors: list[onnx.TensorProto] = []

    def __call__(self, operator: str, *operands: Any) -> str:
        """Add a node, and return its output. An operand is such a name, or numbers."""
        names = [name if isinstance(name, str) else self._store(name) for name in operands]
        self.nodes.append(helper.make_node(operator, names, [f"y{len(self.nodes)}"]))
        return self.nodes[-1].output[0]

    def _store(self, values: Any) -> str:
        name = f"c{len(self.tensors)}"
        self.tensors.append(numpy_helper.from_array(np.asarray(values, self.dtype), name))
        return name

    def save(self, path: Path, outputs: int) -> None:
        """Write the graph, whose output is that of its last node."""
        kind = helper.np_dtype_to_tensor_dtype(self.dtype)
        x = helper.make_tensor_value_info("x", kind, [1, self.inputs])
        y = helper.make_tensor_value_info(self.nodes[-1].output[0], kind, [1, outputs])
        graph = helper.make_graph(self.nodes, path.stem, [x], [y], self.tensors)
        opsets = [helper.make_opsetid("", 20)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)


def generate(rng: np.random.Generator, folder: Path, *wanted: str) -> Loop:
    """Write a random loop to `folder`. It has the `wanted` features, or lacks "not FEATURE"."""
    return _Draw(rng, folder, wanted).loop()


def _sum(weights: np.ndarray, terms: list[str]) -> str:
    return " + ".join(f"{w}*{term}" for w, term in zip(weights, terms, strict=True) if w) or "0"


def _box(lower: np.ndarray, upper: np.ndarray) -> dict[str, Any]:
    return {"lower": lower.tolist(), "upper": upper.tolist()}


class _Draw:
    def __init__(self, rng: np.random.Generator, folder: Path, wanted: tuple[str, ...]) -> None:
        self.rng, self.folder, self.wanted = rng, folder, wanted
        self.size = size = int(self.pick(_STATES)[0])
        self.features = {name for name, share in _FEATURES.items() if rng.random() < share}
        self.features |= {self.pick(kind) for kind in (_PLANTS, _CONTROLLERS, _NEEDLES)}
        self.features |= {name for name in wanted if name in _FEATURES}
        self.features -= {name.removeprefix("not ") for name in wanted if name.startswith("not ")}
        self.features.add("V 1-norm" if self.has("piecewise linear") else self.pick(_CANDIDATES))
        self.drop_conflicts()
        self.discrete, self.degree = not self.has("continuous"), 2 - self.has("V 1-norm")
        self.dtype = np.float32 if self.has("float32") else np.float64
        self.units = 10 ** (rng.uniform(-3, 3, size) * self.has("badly scaled"))
        distance = 10 ** rng.uniform(0, 5) * self.has("far equilibrium")
        self.centre = distance * self.units * rng.normal(size=size) + 0.0
        self.centre = self.centre.astype(rng.choice([self.dtype, float])).astype(float)
        self.names = [f"x{axis + 1}" for axis in range(size)]
        self.z = self.offsets(self.centre)
        self.extents = rng.uniform(0.7, 1.5, (2, size)) * [[-1], [1]]
        if self.has("near wall"):
            self.extents[rng.integers(2), rng.integers(size)] *= rng.uniform(0.05, 0.4)
        self.T = np.eye(size) + 0.5 * self.mixing(size, size)
        self.margin, self.dt = rng.uniform(0.2, 0.7), 0.05 if self.has("small steps") else 1.0
        self.strength = self.margin * 10 ** rng.uniform(-1, 0.2)
        self.controls = 0 if self.has("no controller") else int(rng.integers(1, 3))
        self.rest = rng.normal(size=self.controls).round(2) * rng.integers(2)
        self.B = self.strength * self.mixing(size, self.controls)
        self.drift = self.has("drift") * self.tiny(2, 12) * rng.normal(size=size)
        self.keys: dict[str, Any] = {
            "time": "discrete" if self.discrete else "continuous",
            "equilibrium": self.centre.tolist(),
        }

    def drop_conflicts(self) -> None:
        curved = {"ranges", "partial formula", "nested formula"}
        for feature, barred in (
            ("continuous", {"small steps"}),
            ("modes", curved | {"unstable core"}),
            ("learned plant", curved | {"unstable core", "needle in plant"}),
            ("piecewise linear", curved),
            ("V matrix", {"V off centre", "needle in V"}),
        ):
            self.features -= barred if self.has(feature) else set()

    def has(self, feature: str) -> bool:
        return feature in self.features

    def pick(self, shares: dict[str, float]) -> str:
        drawn = list(shares)[self.rng.choice(len(shares), p=list(shares.values()))]
        return next((name for name in self.wanted if name in shares), drawn)

    def tiny(self, least: float, most: float) -> float:
        return float(10 ** -self.rng.uniform(least, most))

    def mixing(self, rows: int, columns: int) -> np.ndarray:
        """Return a random matrix whose gain is about 1."""
        return self.rng.normal(size=(rows, columns)) / (rows**0.5 + columns**0.5)

    def contraction(self) -> np.ndarray:
        """Return a linear motion that shrinks |T z| at the rate `margin`."""
        N = self.rng.normal(size=(self.size, self.size))
        N *= (1 - self.margin) / np.linalg.norm(N, self.degree)
        return np.linalg.solve(self.T, N @ self.T) - np.eye(self.size)

    def states(self, z: np.ndarray) -> np.ndarray:
        return self.centre + self.units * z

    def affine(self, model: Model, W: np.ndarray, b: Any = 0.0) -> str:
        """Add W z + b. Any further columns of W read the controls."""
        centre = np.append(self.centre, self.rest)[: model.inputs]
        units = np.append(self.units, np.ones(self.controls))[: model.inputs]
        if self.has("folded offsets"):
            return model("Gemm", "x", (W / units).T, b - W / units @ centre)
        return model("Gemm", model("Div", model("Sub", "x", centre), units), W.T, b + 0 * W[:, 0])

    def perceptron(self, model: Model, outputs: np.ndarray, rest: Any) -> str:
        """Add a hidden layer or two that give `rest` at x*, with the gain of `outputs`."""
        rng, signal, width = self.rng, "", int(self.rng.integers(2, 7))
        kinds = _KINKED_UNITS + _SMOOTH_UNITS * (not self.has("piecewise linear"))
        unit, at_rest = str(rng.choice(kinds)), np.zeros(model.inputs)
        for _ in range(rng.integers(1, 3)):
            W = 2 * self.mixing(width, len(at_rest))
            z = 0.5 * rng.normal(size=width) * (rng.random(width) < 0.7)
            b = z - W @ at_rest
            signal = model(
                unit, model("Gemm", signal, W.T, b) if signal else self.affine(model, W, b)
            )
            at_rest = OPERATORS[unit](z)
        W = outputs @ self.mixing(outputs.shape[1], width)
        return model("Gemm", signal, W.T, rest - W @ at_rest)

    def controller(self) -> None:
        rng, count = self.rng, self.controls
        limits = _box(*self.rest + rng.uniform(0.2, 2, (2, count)) * [[-1], [1]])
        if self.has("gain"):
            gain = 2 * self.mixing(count, self.size) / self.units
            self.keys["controller"] = limits | {"gain": gain.tolist(), "offset": self.rest.tolist()}
        elif self.has("policy"):
            self.perceptron(model := Model(self.size, self.dtype), 2 * np.eye(count), self.rest)
            model.save(self.folder / "policy.onnx", count)
            self.keys["controller"] = limits | {"onnx": "policy.onnx"}

    def linear(self, motion: np.ndarray) -> dict[str, np.ndarray]:
        """Return x' = A x + B u + c for a linear `motion` of z, with c rounded."""
        rows = self.dt * self.units[:, None]
        A, B = rows * motion / self.units, rows * self.B
        c = rows[:, 0] * self.drift - A @ self.centre - B @ self.rest
        return {"A": A + self.discrete * np.eye(self.size), "c": c} | ({"B": B} if B.size else {})

    def modes(self) -> None:
        """One mode, two that switch freely, or two that meet on a plane at or near x*."""
        rng = self.rng
        modes = [self.linear(self.contraction()) for _ in range(rng.integers(1, 3))]
        if len(modes) == 2 and rng.random() < 0.7:
            P = rng.normal(size=(1, self.size)) / self.units
            q = P @ self.centre + rng.integers(2) * self.tiny(0, 6)
            modes = [modes[0] | {"P": P, "q": q}, modes[1] | {"P": -P, "q": -q}]
        self.keys["modes"] = [{key: v.tolist() for key, v in mode.items()} for mode in modes]

    def learned_plant(self) -> None:
        model, rows = Model(self.size + self.controls, self.dtype), np.diag(self.dt * self.units)
        W = rows @ np.hstack([self.contraction(), self.B])
        W[:, : self.size] += self.discrete * np.diag(self.units)
        linear = self.affine(model, W, self.discrete * self.centre + rows @ self.drift)
        model("Add", linear, self.perceptron(model, self.strength * rows, 0.0))
        model.save(self.folder / "plant.onnx", self.size)
        self.keys["dynamics"] = "plant.onnx"

    def formulas(self) -> None:
        rng, z, size = self.rng, self.z, self.size
        names, inputs = self.names, [f"u{i}" for i in range(self.controls)]
        motion = self.contraction()
        if self.has("folded offsets"):
            mode = self.linear(motion)
            matrix = np.hstack([mode[key] for key in "AB" if key in mode])
            rows = [
                f"{_sum(w, names + inputs)} + {c}" for w, c in zip(matrix, mode["c"], strict=True)
            ]
        else:
            terms = [
                *z,
                *(f"({u} - {rest})" for u, rest in zip(inputs, self.rest, strict=True)),
                "1",
            ]
            matrix = self.dt * self.units[:, None] * np.column_stack([motion, self.B, self.drift])
            rows = [
                f"{x} + " * self.discrete + _sum(w, terms)
                for x, w in zip(names, matrix, strict=True)
            ]
        self.keys |= {"dynamics": dict(zip(names, rows, strict=True))}
        self.keys |= {"inputs": inputs} if inputs else {}
        kinds = _KINKED_TERMS + _SMOOTH_TERMS * (not self.has("piecewise linear"))
        terms = list(rng.choice(kinds, rng.integers(4)))
        if self.has("nested formula"):
            terms.append(f"{{a}}*tanh({self.nested(3)})")
        if self.has("partial formula"):
            terms.append(rng.choice(_PARTIAL_TERMS))
        if self.has("ranges"):
            self.keys["parameters"] = {"p": {"lower": 0.6, "upper": rng.uniform(0.7, 1.5)}}
            terms.append(rng.choice(_UNCERTAIN_TERMS))
        for term in terms:
            text = term.format(a=rng.choice(z), b=rng.choice(z))
            self.add(f"({text})", self.strength * rng.normal() * np.eye(size)[rng.integers(size)])
        if self.has("unstable core"):
            axis, width = rng.integers(size), self.tiny(1, 7)
            shape = "clip({}, -1, 1)" if self.has("piecewise linear") else "tanh({})"
            self.add(
                shape.format(f"{z[axis]}/{width}"), rng.uniform(0, 2) * width * np.eye(size)[axis]
            )

    def nested(self, depth: int) -> str:
        if not depth:
            return f"({10 ** self.rng.uniform(-0.5, 1.2)}*{self.rng.choice(self.z)})"
        nesting = self.rng.choice(_NESTINGS)
        return f"({nesting.format(a=self.nested(depth - 1), b=self.nested(depth // 3))})"

    def add(self, term: str, motion: np.ndarray) -> None:
        """Add `term` times `motion` to the formulas."""
        for axis in np.flatnonzero(motion):
            weight = self.dt * self.units[axis] * motion[axis]
            self.keys["dynamics"][self.names[axis]] += f" + {weight}*{term}"

    def bump(self, offsets: list[str], width: float) -> str:
        """Return a formula that is 1 where all `offsets` vanish, and about 0 beyond `width`."""
        # In a narrower round bump, the rounding of the squares alone leaves most answers unknown.
        if self.has("piecewise linear") or width < 1e-5 or self.rng.random() < 0.3:
            return f"max(0, 1 - ({' + '.join(f'abs({d})' for d in offsets)})/{width})"
        squares = " + ".join(f"({d}/{width})^2" for d in offsets)
        return f"exp(-({squares}))" if self.rng.integers(2) else f"max(0, 1 - ({squares}))^2"

    def offsets(self, x: np.ndarray) -> list[str]:
        """Return formulas for the offset from the state `x`, in units."""
        axes = zip(self.names, x, self.units, strict=True)
        return [f"(({name} - {at})/{unit})" if at or unit != 1 else name for name, at, unit in axes]

    def candidate(self, dent: np.ndarray, width: float) -> Path:
        """Write V, which is about |T z|^degree, and is lower at the state `dent` if it has one."""
        rng, size, T = self.rng, self.size, self.T
        shift = self.has("V off centre") * self.tiny(1, 6) * rng.normal(size=size)
        height = np.linalg.norm(T @ ((dent - self.centre) / self.units), self.degree) ** self.degree
        depth = height * rng.choice([0.1, 0.9, 1.1])
        if self.has("V matrix"):
            P = (T / self.units).T @ (T / self.units)
            (path := self.folder / "V.yaml").write_text(yaml.safe_dump((P / 2 + P.T / 2).tolist()))
        elif self.has("V formula"):
            shapes = rng.choice(_BOWLS if rng.random() < 0.8 else _CONES, size)
            rows = [f"({_sum(row, self.z)} + {b})" for row, b in zip(T, shift, strict=True)]
            text = " + ".join(shape.format(y) for shape, y in zip(shapes, rows, strict=True))
            if self.has("needle in V"):
                text += f" - {depth}*{self.bump(self.offsets(dent), width)}"
            (path := self.folder / "V.txt").write_text(text)
        else:
            model = Model(size, self.dtype)
            y = self.affine(model, T, shift)
            if self.degree == 2 or rng.random() < 0.3:
                y = model("Add", y, self.perceptron(model, 0.3 * self.margin * np.eye(size), 0.0))
            y = model("Mul", y, y) if self.degree == 2 else model("Abs", y)
            value = model("Gemm", y, np.ones((size, 1)), rng.normal(size=1) * rng.integers(2))
            if self.has("needle in V"):
                slopes = -1 / (width * self.units[:, None])
                tent = model("Gemm", model("Abs", model("Sub", "x", dent)), slopes, [1.0])
                model("Sub", value, model("Mul", model("Relu", tent), depth))
            model.save(path := self.folder / "V.onnx", 1)
        return path

    def needle(self, stored: Stored, point: np.ndarray, width: float) -> None:
        """Make V fall at `point` as fast as is asked, or just more slowly, or just faster."""
        x, rng = point[: self.size], self.rng
        rate = self.keys.get("eps2", 0.0)
        rate = 1 - (1 - rate) ** (1 / self.degree) if self.discrete else rate / self.degree
        motion = (rng.choice([-1, -1, 0, 1, 1]) * self.dt * self.tiny(1, 7) - rate) * (
            x - self.centre
        )
        if self.has("modes"):
            rows, reach = np.kron([[1], [-1]], np.eye(self.size)), width * self.units
            island = {"P": rows, "q": np.append(x + reach, reach - x), "c": motion}
            island["A"] = self.discrete * np.eye(self.size)
            island |= {"B": 0 * self.B} if self.controls else {}
            self.keys["modes"].append({key: value.tolist() for key, value in island.items()})
            return
        offsets = [f"(p - {point[self.size]})"] * self.has("ranges")
        offsets += self.offsets(x) if not offsets or rng.random() < 0.7 else []
        change = motion - stored.motion(point[None])[0]
        self.add(self.bump(offsets, width), np.nan_to_num(change) / (self.dt * self.units))

    def question(self) -> None:
        rng, size, keys = self.rng, self.size, self.keys
        if not self.has("no region"):
            keys["region"] = _box(*self.states(self.extents))
        if self.has("stated eps"):
            keys["eps2"] = self.dt * self.margin * rng.uniform(0.05, 0.9)
            keys["eps1"] = float(rng.uniform(0.05, 0.8) / self.units.sum() ** self.degree)
        if self.has("disturbance"):
            reach = (
                self.dt * self.margin * self.tiny(0.5, 4) * self.units * (rng.random(size) < 0.6)
            )
            keys["disturbance"] = _box(*np.sort(rng.uniform(-1, 1, (2, size)) * reach, 0))
        if self.has("avoid"):
            z = rng.uniform(*self.extents)
            keys["avoid"] = [_box(self.states(z), self.states(z + self.tiny(0, 6)))]
        if self.has("initial"):
            keys["initial"] = _box(*self.states(self.extents * rng.uniform(0, 0.7, (2, size))))
            keys["steps"] = int(rng.integers(1, 7))

    def loop(self) -> Loop:
        rng, problem = self.rng, self.folder / "problem.yaml"
        self.controller()
        if self.has("formulas"):
            self.formulas()
        elif self.has("modes"):
            self.modes()
        else:
            self.learned_plant()
        self.question()
        # The needle lies anywhere, on a wall, or next to x*.
        z = rng.uniform(*self.extents) * rng.choice([1, 1, self.tiny(0, 2), self.tiny(2, 6)])
        if rng.random() < 0.15:
            z[axis] = self.extents[rng.integers(2), axis := rng.integers(self.size)]
        x, width = self.states(z), float(np.abs(z).max() * self.tiny(1.5, 5))
        x = x.astype(self.dtype).astype(float) if self.has("needle in V") else x
        lyapunov = self.candidate(x, width)
        problem.write_text(yaml.dump(self.keys, Dumper=yaml.CSafeDumper, sort_keys=False))
        stored = Stored(problem, lyapunov)
        needles = stored.points(x[None], rng)
        if self.has("needle in plant"):
            self.needle(stored, needles[0], width)
            problem.write_text(yaml.dump(self.keys, Dumper=yaml.CSafeDumper, sort_keys=False))
        level = float(stored.V(x[None])[0]) * (1 + rng.choice([-1, 1, 1]) * self.tiny(1, 9))
        if self.has("no needle") or not level > 0 or rng.random() < 0.5:
            level = 3 * self.tiny(0, 2)
        features = frozenset({*self.features, f"{self.size} states"})
        return Loop(problem, lyapunov, self.centre, self.units, level, needles, features)
