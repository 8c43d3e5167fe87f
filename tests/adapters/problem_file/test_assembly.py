import copy
import random
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
import yaml

import lyapcert
from lyapcert.adapters.problem_file import build_problem, read_problem
from lyapcert.core.builder import affine_graph
from lyapcert.core.errors import InputError
from lyapcert.core.network import Network
from lyapcert.encoders.dynamics import closed_loop

A = [[0.5, 0.1], [0, 0.5]]
BOX = {"lower": [-1, -2], "upper": [1, 2]}
FULL = {
    "time": "discrete",
    "modes": [{"A": A, "B": [[0], [1]], "c": [0, 0.25], "P": [[1, -1]], "q": [3]}, {"A": A}],
    "controller": {"onnx": "policy.onnx", "lower": [-1], "upper": [0.5]},
    "equilibrium": [0.1, 0.2],
    "region": BOX,
    "eps1": 0.01,
    "eps2": 1,
    "initial": {"lower": [0, 1], "upper": [0, 1]},
    "steps": 5,
    "avoid": [{"lower": [1, -np.inf]}, {"P": [[1, 1]], "q": [-4]}],
    "goal": BOX,
    "disturbance": {"lower": -0.1, "upper": 0.1},
}
MODELS = {
    "policy.onnx": "g (double[N,2] x) => (double[N,1] u) <double[2,1] K = {2, 3}>"
    "{u = MatMul(x, K)}",
    "step.onnx": "g (double[N,2] x, double[N,1] u) => (double[N,2] y) {y = Add(x, u)}",
}


@pytest.fixture
def folder(tmp_path):
    for name, text in MODELS.items():
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
        onnx.save(model, tmp_path / name)
    return tmp_path


def linear(outputs, inputs):
    return Network(affine_graph(np.ones((outputs, inputs))))


def build(**keys):
    return build_problem({"time": "discrete", "modes": [{"A": A}]} | keys, "here", Path())


def test_every_key_reaches_the_problem(folder):
    (folder / "system.yaml").write_text(yaml.safe_dump(FULL))
    problem = read_problem(folder / "system.yaml")
    first, second = closed_loop(problem.nominal)
    assert first.field([1, 1]) == pytest.approx([0.6, 0.5 + 0.5 + 0.25])
    assert first.field([-1, 0]) == pytest.approx([-0.5, -1 + 0.25])
    assert second.field([1, 1]) == pytest.approx([0.6, 0.5])
    assert (first.guard([5, 1]).tolist(), second.guard([5, 1]).tolist()) == ([1], [])
    assert (problem.eps1, problem.eps2, problem.steps) == (0.01, 1, 5)
    assert problem.equilibrium.tolist() == [0.1, 0.2]
    assert (problem.region.upper.tolist(), problem.initial.upper.tolist()) == ([1, 2], [0, 1])
    assert problem.disturbance.lower.tolist() == [-0.1, -0.1]
    states = np.array([[1, -1e300], [0.9, 0], [-2, -2]])
    assert problem.avoid[0].contains(states).tolist() == [True, False, False]
    assert problem.avoid[1].contains(states).tolist() == [True, False, True]
    assert problem.goal.contains(states).tolist() == [False, True, False]


def test_dynamics_with_two_inputs_take_the_state_and_then_the_control(folder):
    keys = {"time": "discrete", "dynamics": "step.onnx", "controller": {"onnx": "policy.onnx"}}
    (flow,) = closed_loop(build_problem(keys, "here", folder))
    assert flow.field([1, 10]).tolist() == [33, 42]


def test_dynamics_alone_give_the_number_of_states():
    assert build(modes=None, dynamics=linear(3, 3)).equilibrium.tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"equilibrum": [0, 0]}, "unknown key 'equilibrum'. Did you mean 'equilibrium'?"),
        ({"modes": [{"a": A}]}, "modes[0]: unknown key 'a'. Did you mean 'A'?"),
        ({"zzz": 1}, "The keys here are time, modes"),
        ({"time": "hybrid"}, "time: expected 'discrete' or 'continuous', found 'hybrid'"),
        ({"modes": [{"P": A}]}, "modes[0]: the key 'A' is missing"),
        ({"modes": []}, "either 'modes' or 'dynamics'; found neither"),
        ({"dynamics": linear(2, 2)}, "found both"),
        ({"modes": [{"A": []}]}, "modes[0].A is empty"),
        ({"modes": [{"A": [1, 2]}]}, "A matrix is a list of rows"),
        ({"modes": [{"A": [[1, 2], [3]]}]}, "modes[0].A: row 1 has length 1, but row 0 has 2"),
        ({"modes": [{"A": A}, {"A": [[1]]}]}, "modes[1].A is 1 x 1, but must be 2 x 2"),
        ({"modes": [{"A": A, "P": [[1]]}]}, "modes[0].P is 1 x 1, but must be 1 x 2"),
        ({"modes": [{"A": A, "P": A, "q": [0]}]}, "modes[0].q has length 1, but needs 2"),
        ({"modes": [{"A": A, "q": [0]}]}, "'q' needs a 'P'"),
        ({"modes": [{"A": [[np.nan]]}]}, "modes[0].A[0][0]: expected a finite number"),
        ({"modes": [{"A": [[True]]}]}, "expected a number, found true"),
        ({"modes": [{"A": [["1/3"]]}]}, "found '1/3'"),
        ({"modes": [{"A": np.eye(201)}]}, "201 states, and the limit is 200"),
        ({"modes": [{"A": A, "B": [[0], [1]]}]}, "modes[0].B: there is no 'controller'"),
        ({"controller": {"onnx": linear(1, 2)}}, "no mode has a 'B'"),
        ({"controller": {"onnx": linear(1, 3)}}, "has 3 inputs, but the system has 2 states"),
        ({"controller": {"onnx": linear(1, 2), "lower": np.nan}}, "found NaN"),
        ({"controller": {"onnx": "policy.pt"}}, "controller.onnx: policy.pt: a checkpoint"),
        ({"modes": None, "dynamics": linear(2, 3)}, "add a 'controller'"),
        ({"eps1": 0}, "eps1: expected a positive number, found 0"),
        ({"eps2": 1.5}, "can only hold for eps2 <= 1"),
        ({"steps": 2.5}, "steps: expected a whole number"),
        ({"region": BOX, "equilibrium": [0, 2]}, "equilibrium[1] = 2.0 is not strictly between"),
        ({"region": {"lower": -np.inf, "upper": 1}}, "region.lower[0]: expected a finite"),
        ({"initial": {"lower": [0, 2], "upper": 1}}, "from lower[1] = 2.0 up to upper[1] = 1.0"),
        ({"goal": {"lower": 0, "P": A}}, "goal: a set has either"),
        ({"avoid": BOX}, "avoid: expected a list"),
        ({"avoid": [BOX] * 1001}, "at most 1,000 sets"),
    ],
)
def test_a_fault_is_named_with_its_key(keys, message):
    with pytest.raises(InputError, match=r"^here: ") as refusal:
        build(**keys)
    assert message in str(refusal.value)


def test_a_rate_above_one_is_fine_in_continuous_time():
    assert build(time="continuous", eps2=3).eps2 == 3


ODD_VALUES = [
    None,
    True,
    0,
    -1,
    1e308,
    10**400,
    np.nan,
    np.inf,
    "",
    "x",
    "\0",
    [],
    [[]],
    {},
    A,
    BOX,
]


def slots(value):
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from slots(value[key])


def mutated_keys(rng):
    keys = copy.deepcopy(FULL)
    parent, key = rng.choice(list(slots(keys)))
    parent[key] = rng.choice(ODD_VALUES)
    if rng.random() < 0.2:
        del parent[key]
    return yaml.dump(keys, Dumper=yaml.CSafeDumper).encode()


def mutated_bytes(rng):
    text = bytearray(yaml.dump(FULL, Dumper=yaml.CSafeDumper, default_flow_style=None).encode())
    at = rng.randrange(len(text))
    text[at : at + rng.randrange(3)] = rng.choices(b"[]{}:,-&*!<|>?%#'\"\\\t\n .e09\0\xff", k=2)
    return text


@pytest.mark.parametrize("mutated", [mutated_keys, mutated_bytes])
def test_a_damaged_file_is_refused_or_gives_a_usable_problem(folder, mutated):
    rng, path, accepted = random.Random(0), folder / "system.yaml", 0
    for _ in range(150):
        path.write_bytes(mutated(rng))
        try:
            problem = read_problem(path)
        except InputError as error:
            assert str(error).startswith(str(path))
            continue
        accepted += 1
        for flow in closed_loop(problem.nominal) if problem.controller else ():
            assert flow.field(problem.equilibrium * 0).shape == (problem.states,)
            assert all(np.isfinite(stage.bias).all() for stage in flow.field.stages)
    assert 0 < accepted < 100


def test_formulas_matrices_a_gain_and_uncertainty_make_one_loop():
    keys = {
        "time": "discrete",
        "inputs": ["u"],
        "state_names": ["a", "b"],
        "parameters": {"m": {"lower": 1, "upper": 2}, "push": "u/m"},
        "modes": [
            {"dynamics": {"b": "sin(a) + push", "a": "b"}, "P": [[1, 0]]},
            {"A": [[1, 2], [3, 4]], "B": [[0], [1]], "P": [[-1, 0]]},
        ],
        "controller": {"gain": [[1, 2]], "offset": 0.5, "upper": 0.25},
        "equilibrium": [0, 1],
        "disturbance": {"lower": [0, -1], "upper": [0, 1]},
    }
    formulas, matrices = closed_loop(build_problem(keys, "loop", Path()))
    assert (formulas.uncertainty.lower.tolist(), formulas.uncertainty.upper.tolist()) == (
        [1, -1],
        [2, 1],
    )
    for a, b, m, gust in ([1, 2, 1.5, 0.5], [-1, 0, 2, -1]):
        u = min(0.5 - a - 2 * (b - 1), 0.25)
        assert formulas.field([a, b, m, gust]) == pytest.approx([b, np.sin(a) + u / m + gust])
        assert matrices.field([a, b, m, gust]).tolist() == [a + 2 * b, 3 * a + 4 * b + u + gust]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"parameters": {"x": 1}}, "'x' names two"),
        ({"parameters": {"m": [1, 2]}}, r"parameters\.m: no formula reads this range"),
        ({"parameters": {"m": [2, 1]}}, "no number lies from 2"),
        ({"controller": {"gain": 1}}, r"inputs: \[u\]"),
        ({"controller": {"gain": 1}, "inputs": ["u"]}, "no formula reads u"),
        ({"inputs": ["u"]}, "there is no 'controller'"),
        ({"controller": {"offset": 1}, "inputs": ["u"]}, "'offset' belongs to 'gain'"),
        ({"state_names": ["y"]}, "List the same states"),
        ({"dynamics": {"x": None}}, r"dynamics\.x: expected a formula"),
        ({"equilibrium": "closest"}, "or 'nearest'"),
    ],
)
def test_names_that_do_not_fit_together_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        build_problem({"time": "discrete", "dynamics": {"x": "x/2"}} | changes, "loop", Path())


def test_numbers_may_be_written_with_pi():
    keys = {"time": "continuous", "dynamics": {"angle": "sin(angle)"}, "equilibrium": ["pi"]}
    problem = lyapcert.Problem(**keys, region={"lower": "pi/2", "upper": ["2*pi"]})
    assert (problem.region.lower, problem.equilibrium) == (np.pi / 2, np.pi)
    assert problem.region.upper == 2 * np.pi
    with pytest.raises(InputError, match=r"region.lower.*unknown name 'angle'"):
        lyapcert.Problem(**keys, region={"lower": "pi*angle", "upper": 7})
