import csv
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from click.testing import CliRunner

import lyapcert
from lyapcert import cli, solver
from tests.support.models import mlp_model, random_mlp
from tests.support.properties import boxed, declared, instance

IDENTITY = mlp_model([[[1.0]]], dtype=np.float32)
SCRIPTS = Path(__file__).parents[3] / "integrations" / "vnncomp"
VERSION_2 = """(vnnlib-version <2.0>)
(declare-network f (declare-input X real [1, 1]) (declare-output Y real [1, 1]))
(assert (and (>= X[0,0] 0.0) (<= X[0,0] 0.5) (>= Y[0,0] 0.5)))
"""


def run(model, x):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {"x": np.atleast_2d(x).astype(np.float32)})[0]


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
        (random_mlp([1, 2, 1], activation="Softplus"), boxed(1, 1), "Softplus"),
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
    assert "--network f=FILE" in call("verify", query, "--network", f"g={network}").stderr
    query.write_text(VERSION_2.replace("real", "float32"))
    refused = call("verify", query, "--network", f"f={network}")
    assert (refused.exit_code, refused.stdout) == (2, "") and "float32" in refused.stderr
