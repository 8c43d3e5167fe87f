import csv
import os
import re
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner

import lyapcert
from lyapcert import cli, solver
from tests.support.models import mlp_model, random_mlp
from tests.support.properties import boxed, declared, instance
from tests.support.sketches import Sketch

IDENTITY = mlp_model([[[1.0]]], dtype=np.float32)
SCRIPTS = Path(__file__).parents[3] / "integrations" / "vnncomp"
VERSION_2 = """(vnnlib-version <2.0>)
(declare-network f (declare-input X real [1, 1]) (declare-output Y real [1, 1]))
(assert (and (>= X[0,0] 0.0) (<= X[0,0] 0.5) (>= Y[0,0] 0.5)))
"""


def run(model, x):
    """Return the outputs of onnxruntime for each row of `x`."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    rows = np.atleast_2d(x).astype(np.float32)
    return np.vstack([session.run(None, {"x": row[None]})[0] for row in rows])


@pytest.mark.parametrize(("inputs", "radius"), [(2, 1), (4, 1), (30, 0.02)])
def test_the_answer_turns_at_the_maximum_that_a_milp_finds(tmp_path, inputs, radius):
    model = random_mlp([inputs, 10, 10, 2], seed=inputs, dtype=np.float32)
    ends = np.full(inputs, -radius), np.full(inputs, radius)
    top = lyapcert.bound(model, *ends, method="milp", tolerance=1e-5).upper[0]

    def answer(threshold):
        goal = f"(or (>= Y_0 {threshold:.9f}) (and (> Y_1 1e3) (< Y_0 X_0)))"
        text = boxed(inputs, 2, goal, lower=-radius, upper=radius)
        return lyapcert.vnnlib(*instance(tmp_path, model, text))

    assert answer(top + 1e-3).verdict == "proved"
    found = answer(top - 1e-3).counterexample
    assert np.abs(found.x).max() <= radius and np.array_equal(found.x, found.x.astype(np.float32))
    assert run(model, found.x)[0, 0] == found.y[0] >= top - 1e-3


@pytest.mark.parametrize(
    ("upper", "goal", "answer"),
    [
        ("1", "(>= Y_0 1)", "sat"),
        ("1", "(> Y_0 1)", "unsat"),
        ("1", "(and (>= Y_0 1) (< X_0 1))", "unsat"),
        ("1", "(and (> Y_0 0.5) (< Y_0 0.5))", "unsat"),
        ("1", "(and (> Y_0 -5) (> Y_0 1))", "unsat"),
        ("1", "(and (> Y_0 0.3) (< Y_0 0.3000002))", "sat"),
        ("1", "(= Y_0 0.25)", "sat"),
        ("1", "(= Y_0 0.3)", "unknown"),
        ("0.1", "(>= Y_0 0.100000000000000001)", "unsat"),
        ("0.1", "(>= Y_0 0.1)", "unknown"),
        ("1", "(and (= X_0 0.1) (>= Y_0 0.05))", "sat"),
        ("1", "(or (= Y_0 0.3) (<= Y_0 -0.9))", "sat"),
        ("-2", "true", "unsat"),
        ("1", "true", "sat"),
    ],
)
def test_boundaries_are_decided_as_written(tmp_path, upper, goal, answer):
    text = boxed(1, 1, goal, upper=upper)
    assert lyapcert.vnnlib(*instance(tmp_path, IDENTITY, text)).answer == answer


def policy(inputs, last):
    """Two ReLU layers, and then `last` of one wide-ranging output."""
    sketch = Sketch((1, inputs))
    hidden = sketch.Relu(sketch.MatMul("x", sketch.random(inputs, 12)))
    hidden = sketch.Relu(sketch.MatMul(hidden, sketch.random(12, 12) / 8))
    return sketch.model(last(sketch, sketch.MatMul(hidden, sketch.random(12, 1))))


@pytest.mark.parametrize(
    ("last", "goal", "answer"),
    [
        (lambda s, z: s.Relu(z), "(<= Y_0 -0.1)", "unsat"),
        (lambda s, z: s.Relu(z), "(< Y_0 0)", "unsat"),
        (lambda s, z: s.Relu(z), "(<= Y_0 0)", "sat"),
        (lambda s, z: s.Clip(z, -0.25, 0.25), "(or (> Y_0 0.25) (< Y_0 -0.25))", "unsat"),
        (lambda s, z: s.Clip(z, -0.25, 0.25), "(>= Y_0 0.25)", "sat"),
        (lambda s, z: s.Mul(s.Tanh(z), 2.0), "(>= Y_0 2.001)", "unsat"),
    ],
)
def test_what_the_last_unit_cannot_put_out_is_unsat_with_many_inputs(tmp_path, last, goal, answer):
    paths = instance(tmp_path, policy(20, last), boxed(20, 1, goal))
    assert lyapcert.vnnlib(*paths, timeout=100).answer == answer


def test_a_squashed_policy_turns_where_its_piecewise_linear_part_does(tmp_path):
    top = lyapcert.bound(policy(20, lambda _, z: z), -0.1, 0.1, method="milp", tolerance=1e-6)
    for shift, answer in ((1e-4, "unsat"), (-1e-4, "sat")):
        goal = f"(>= Y_0 {np.tanh(top.upper[0]) + shift:.9f})"
        text = boxed(20, 1, goal, lower=-0.1, upper=0.1)
        paths = instance(tmp_path, policy(20, lambda s, z: s.Tanh(z)), text)
        assert lyapcert.vnnlib(*paths, timeout=100).answer == answer


@pytest.mark.parametrize(("inputs", "radius"), [(2, 1.0), (14, 0.02)])
def test_a_smooth_network_is_sat_just_below_a_sampled_value_and_unsat_above_its_range(
    tmp_path, inputs, radius
):
    model = random_mlp([inputs, 8, 8, 1], activation="Tanh", dtype=np.float32)
    corners = np.random.default_rng(0).uniform(-1.5, 1.5, (3000, inputs)).clip(-1, 1)
    seen = run(model, radius * corners)[:, 0]

    def answer(level):
        text = boxed(inputs, 1, f"(>= Y_0 {level:.9f})", lower=-radius, upper=radius)
        return lyapcert.vnnlib(*instance(tmp_path, model, text))

    assert answer(seen.max() + (0.02 if inputs == 2 else 0.5) * np.ptp(seen)).answer == "unsat"
    found = answer(seen.max() - 1e-5).counterexample
    assert run(model, found.x)[0, 0] == found.y[0] >= seen.max() - 2e-5


def test_a_network_that_is_undefined_on_the_box_is_never_unsat(tmp_path):
    sketch = Sketch((1, 1))
    paths = instance(tmp_path, sketch.model(sketch.Tanh(sketch.Log("x"))), boxed(1, 1, "(> Y_0 2)"))
    with pytest.raises(lyapcert.InputError, match="undefined"):
        lyapcert.vnnlib(*paths)


@pytest.mark.parametrize(
    ("equations", "check"),
    [
        ("(= X_0 (* 3 X_1)) (>= X_1 0.1) (<= X_1 0.3)", lambda x: x[0] == 3 * x[1]),
        ("(= (* 7 X_0) (* 3 X_5)) (> X_5 0.7)", lambda x: 7 * x[0] == 3 * x[5]),
        (
            "(= (+ X_0 X_1 X_2) 1) (= X_3 (- X_0 X_4))",
            lambda x: sum(x[:3]) == 1 + x[3] - x[0] + x[4],
        ),
        ("(= (+ X_0 X_1) 0.3)", lambda x: abs(x[0] + x[1] - Fraction(3, 10)) < 1e-15),
        ("(= (+ X_0 X_1) 2.5)", None),
        ("(= X_0 X_1) (= X_0 (+ X_1 0.5))", None),
    ],
)
def test_equations_among_the_inputs_are_met_exactly(tmp_path, equations, check):
    text = boxed(6, 1, f"(and {equations} (>= Y_0 -100))")
    result = lyapcert.vnnlib(*instance(tmp_path, random_mlp([6, 8, 1], dtype=np.float32), text))
    assert result.answer == ("sat" if check else "unsat")
    assert not check or check([*map(Fraction, result.counterexample.x)])


@pytest.mark.parametrize(("radius", "answer"), [(0.3, "sat"), (-0.01, "unsat")])
def test_thousands_of_rows_are_all_obeyed(tmp_path, radius, answer):
    turns = np.linspace(0, 2 * np.pi, 3000, endpoint=False)
    disc = [
        f"(<= (+ (* {np.cos(t):.6f} (- Y_0 0.5)) (* {np.sin(t):.6f} Y_1)) {radius})" for t in turns
    ]
    paths = instance(tmp_path, mlp_model([np.eye(2)], dtype=np.float32), boxed(2, 2, *disc))
    result = lyapcert.vnnlib(*paths)
    assert result.answer == answer
    assert answer == "unsat" or np.hypot(*(result.counterexample.y - [0.5, 0])) < 0.3001


@pytest.mark.parametrize("activation", ["Relu", "Tanh"])
def test_among_hundreds_of_boxes_the_one_that_is_sat_is_found(tmp_path, activation):
    model = random_mlp([1, 16, 16, 1], activation=activation, dtype=np.float32)
    starts = np.linspace(-2, 2, 200).round(3)
    tops = np.max([run(model, starts[:, None] + d)[:, 0] for d in (0, 0.01, 0.02)], axis=0)

    def answer(levels):
        cases = (
            f"(and (>= X_0 {x}) (<= X_0 {x + 0.02:.3f}) (>= Y_0 {level:.7f}))"
            for x, level in zip(starts, levels, strict=True)
        )
        text = f"{declared(1, 1)}(assert (or {' '.join(cases)}))"
        return lyapcert.vnnlib(*instance(tmp_path, model, text))

    assert answer(tops + 5e-3).answer == "unsat"
    (x,) = answer(np.where(np.arange(200) == 137, tops - 1e-5, tops + 5e-3)).counterexample.x
    assert starts[137] <= x <= starts[137] + 0.0201


def test_the_result_never_replaces_external_weights(tmp_path):
    network, asked = instance(tmp_path, IDENTITY, boxed(1, 1))
    model = random_mlp([1, 8, 1], dtype=np.float32)
    onnx.save(model, network, save_as_external_data=True, location="w.data", size_threshold=0)
    stored = (tmp_path / "w.data").read_bytes()
    with pytest.raises(lyapcert.InputError, match="also an input"):
        lyapcert.vnnlib(network, asked, result=tmp_path / "w.data")
    assert (tmp_path / "w.data").read_bytes() == stored


def test_a_disjunction_of_inputs_leaves_out_what_lies_between(tmp_path):
    sides = "(or (<= X_0 -0.5) (>= X_0 0.5))"
    for goal, answer in (("(and (>= Y_0 -0.4) (<= Y_0 0.4))", "unsat"), ("(>= Y_0 0.4)", "sat")):
        assert (
            lyapcert.vnnlib(*instance(tmp_path, IDENTITY, boxed(1, 1, sides, goal))).answer
            == answer
        )


@pytest.mark.parametrize(
    ("model", "text", "cause"),
    [
        (random_mlp([1, 2, 1], activation="Sign"), boxed(1, 1), "Sign"),
        (IDENTITY, boxed(1, 1, "(<= (* Y_0 Y_0) 1)"), "nonlinear"),
        (IDENTITY, declared(1, 1) + "(assert (<= X_0 1))", "input 0 has no lower bound"),
        (IDENTITY, boxed(1, 2), "1 outputs"),
    ],
    ids=["operator", "nonlinear", "unbounded", "size"],
)
def test_bad_input_gives_the_protocols_error(tmp_path, model, text, cause):
    arguments = [*instance(tmp_path, model, text), "--result", tmp_path / "result"]
    outcome = CliRunner().invoke(cli.main, ["vnnlib", *map(str, arguments)])
    assert outcome.exit_code == 2 and cause in outcome.stderr
    assert (tmp_path / "result").read_text() == "error\n"


def test_the_competitions_scripts_write_a_counterexample(tmp_path):
    paths = instance(tmp_path, IDENTITY, boxed(1, 1, "(>= Y_0 1)"))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    subprocess.run([SCRIPTS / "prepare_instance.sh", "v1", "test", *paths], check=True)
    command = [SCRIPTS / "run_instance.sh", "v1", "test", *paths, tmp_path / "out", "100"]
    subprocess.run(command, check=True, env=environment, capture_output=True)
    assert (tmp_path / "out").read_text() == "sat\n((X_0 1.0)\n (Y_0 1.0))\n"


def test_a_list_of_instances_becomes_a_table(tmp_path):
    instance(tmp_path, IDENTITY, boxed(1, 1, "(>= Y_0 2)"), "a")
    instance(tmp_path, IDENTITY, boxed(1, 1, "(>= Y_0 0)"), "b")
    rows = [
        "a.onnx,a.vnnlib,60",
        "a.onnx,b.vnnlib,60",
        "gone.onnx,a.vnnlib,60",
        "a.onnx,a.vnnlib,1e-9",
    ]
    (tmp_path / "instances.csv").write_text("\n".join(rows))
    table = lyapcert.vnnlib(tmp_path / "instances.csv", result=tmp_path / "table.csv")
    written = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    assert [row["answer"] for row in written] == ["unsat", "sat", "error", "timeout"]
    assert table.verdict == "unknown" and "gone.onnx" in written[2]["note"]


def test_the_standard_solver_interface(tmp_path):
    def call(*words):
        return CliRunner().invoke(solver.main, list(map(str, words)))

    network, query = instance(tmp_path, IDENTITY, VERSION_2)
    assert call("--name").stdout == "lyapcert\n"
    assert re.fullmatch(r"\d+\.\d+\.\d+\n", call("--version").stdout)
    assert call("supports", "--onnx-element-types").stdout == "real\n"
    assert "Gemm" in call("supports", "--onnx-operators").stdout.split()
    found = call("verify", query, "--network", f"f={network}", "--timeout", 60)
    assert (found.exit_code, found.stdout) == (0, "sat\nX real [1,1]\n0.5\nY real [1,1]\n0.5\n")
    late = call("verify", query, "--network", f"f={network}", "--timeout", 1e-9)
    assert (late.exit_code, late.stdout) == (0, "timed-out\n")
    assert "--network f=FILE" in call("verify", query, "--network", f"g={network}").stderr
    query.write_text(VERSION_2.replace("real", "float32"))
    refused = call("verify", query, "--network", f"f={network}")
    assert (refused.exit_code, refused.stdout) == (2, "") and "float32" in refused.stderr
