import json
import os
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from click.testing import CliRunner
from onnx.reference import ReferenceEvaluator

import lyapcert
from lyapcert.cli import main
from tests.support.models import mlp_model, norm_model, random_mlp, saved
from tests.support.switching import contracting, problem, rotation, sampled_rate
from tests.support.training import UPRIGHT, controlled, perceptron, policy, switched

TURNING = problem("discrete", [0.8 * rotation(0.7)])
"""The 1-norm grows under this turn, but a rounder V falls."""
UNSTABLE = problem("discrete", [1.1 * rotation(0.7)])


def evaluator(model):
    return lambda x: ReferenceEvaluator(model).run(None, {model.graph.input[0].name: x})[0]


def weights(model):
    return np.concatenate([onnx.numpy_helper.to_array(t).ravel() for t in model.graph.initializer])


def flawed(dtype=np.float64):
    """Four lines, crowded about the axes."""
    return norm_model([[1, 0.1], [1, -0.1], [0.1, 1], [-0.1, 1]], dtype=dtype)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_the_file_is_proved_as_written_and_only_its_weights_differ(tmp_path, dtype):
    source = saved(flawed(dtype), tmp_path / "V.onnx")
    stored = source.read_bytes()
    assert lyapcert.verify(TURNING, source).verdict == "refuted"
    result = lyapcert.finetune(TURNING, source, output=tmp_path / "out.onnx")
    assert result.verdict == lyapcert.verify(TURNING, result.output).verdict == "proved"
    before, after = onnx.load(source).graph, onnx.load(result.output).graph
    assert list(before.node) == list(after.node)
    for old, new in zip(before.initializer, after.initializer, strict=True):
        assert (old.name, old.dims, old.data_type) == (new.name, new.dims, new.data_type)
    assert source.read_bytes() == stored


@pytest.mark.parametrize(("time", "states"), [("discrete", 1), ("discrete", 2), ("continuous", 3)])
def test_an_untrained_network_becomes_one_whose_values_fall(time, states):
    system = contracting(time, states, seed=states, guarded=states > 1)
    network = random_mlp([states, 12, 6, 1], bias=False, activation="LeakyRelu")
    result = lyapcert.finetune(system, network)
    assert result.verdict == "proved"
    assert sampled_rate(system, evaluator(result.model), 4000) >= system.eps2


def test_the_report_matches_the_files_and_the_change_is_near_the_least():
    """V = a relu(w x) + b relu(-v x) needs a w >= eps1: least at 0.8 -> 0.894 for both factors."""
    system = problem("continuous", [[[-1.0]]], eps1=0.8)
    network = mlp_model([[[0.8], [-1.0]], [[0.8, 1.0]]])
    result = lyapcert.finetune(system, network)
    change = weights(result.model) - weights(network)
    assert change == pytest.approx([0.094, 0, 0.094, 0], abs=0.012)
    assert result.moved.largest_weight == np.abs(change).max()
    assert result.moved.weights == pytest.approx(np.linalg.norm(change) / np.sqrt(3.28))
    outputs = [evaluator(model)(np.ones((1, 1))).item() for model in (network, result.model)]
    assert result.moved.largest_output == pytest.approx(outputs[1] - outputs[0])


def test_a_valid_network_is_written_unchanged(tmp_path):
    source = saved(norm_model(np.eye(2), dtype=np.float32), tmp_path / "V.onnx")
    result = lyapcert.finetune(problem("discrete", [np.eye(2) / 2]), source, output=tmp_path / "o")
    assert result.verdict == "proved"
    assert result.output.read_bytes() == source.read_bytes()
    assert result.moved.weights == result.moved.outputs == 0


def test_the_same_seed_gives_the_same_network():
    first, second = (lyapcert.finetune(TURNING, flawed(), seed=7, threads=n) for n in (1, 2))
    assert first.model == second.model


def test_omitted_constants_are_found():
    result = lyapcert.finetune(TURNING.replace(eps1=None, eps2=None), flawed())
    assert 0 < result.eps2 <= sampled_rate(TURNING, evaluator(result.model))


def test_biases_of_zero_stay_zero_so_that_the_claim_stays_global():
    rows = [[1, 0.1], [1, -0.1], [0.1, 1], [-0.1, 1]]
    layers = [np.vstack([rows, np.negative(rows)]), np.ones((1, 8))]
    result = lyapcert.finetune(TURNING, mlp_model(layers, [np.zeros(8), np.zeros(1)]))
    assert result.verdict == "proved"
    biases = [t for t in result.model.graph.initializer if t.name.startswith("b")]
    assert [onnx.numpy_helper.to_array(t).any() for t in biases] == [False, False]


@pytest.mark.parametrize("centre", [[0.0, 0.0], [0.7, -0.3]])
def test_kinks_that_noise_moved_off_the_equilibrium_are_drawn_back(centre):
    A = 0.5 * rotation(0.3)
    system = lyapcert.Problem(
        time="discrete",
        modes=[{"A": A, "c": centre - A @ centre}],
        equilibrium=centre,
        region={"lower": [-1, -1], "upper": [1, 1]},
    )
    rows = np.vstack([np.eye(2), -np.eye(2)])
    biases = [[0.01, -0.02, 0.015, 0.01] - rows @ centre, None]
    network = mlp_model([rows, np.ones((1, 4))], biases, dtype=np.float32)
    assert lyapcert.verify(system, network).verdict == "refuted"
    result = lyapcert.finetune(system, network)
    assert result.verdict == lyapcert.verify(system, result.model).verdict == "proved"
    assert result.moved.weights < 0.02


def test_a_module_is_left_alone_and_a_proved_copy_comes_back():
    system, module = switched("continuous"), perceptron(2, 8, 8, 1, dtype=torch.float32)
    before = [weight.clone() for weight in module.parameters()]
    result = lyapcert.finetune(system, module)
    assert all(map(torch.equal, before, module.parameters(), strict=True))
    assert lyapcert.verify(system, result.module).verdict == "proved"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_controller_that_does_not_stabilise_is_tuned_and_keeps_the_equilibrium(tmp_path, dtype):
    """Without damping the loop circles for ever, so no V alone can be proved."""
    system = controlled("continuous", policy([-0.5, 0.0], dtype))
    rows = np.array([[np.cos(angle), np.sin(angle)] for angle in np.arange(6) * np.pi / 6])
    rows = np.vstack([rows, -rows])
    network = mlp_model([rows, np.ones((1, 12))], [-rows @ UPRIGHT, None])
    result = lyapcert.finetune(system, network, controller_out=tmp_path / "policy.onnx")
    assert result.verdict == "proved"
    tuned = controlled("continuous", result.controller_output)
    assert lyapcert.verify(tuned, result.model).verdict == "proved"
    assert tuned.controller.network.graph(UPRIGHT) == pytest.approx([0.25], abs=1e-6)
    assert 0 < result.controller_moved.weights < 0.1


def test_ctrl_c_keeps_the_best_network_under_a_name_that_says_unproved(tmp_path):
    lines = []

    def interrupt(line):
        lines.append(line)
        if line.startswith("step 2:"):
            os.kill(os.getpid(), signal.SIGINT)

    result = lyapcert.finetune(UNSTABLE, flawed(), output=tmp_path / "V.onnx", progress=interrupt)
    assert result.verdict == "unknown"
    assert "interrupted" in result.summary
    assert list(tmp_path.iterdir()) == [result.output] == [tmp_path / "V.unproved.onnx"]
    shown = [float(line.split()[-1]) for line in lines if "worst violation" in line]
    assert result.violation == pytest.approx(min(shown), rel=1e-2)
    assert result.violation < shown[0]
    worst = UNSTABLE.eps2 - sampled_rate(UNSTABLE, evaluator(result.model))
    assert result.violation == pytest.approx(worst, rel=1e-2)


def test_a_hopeless_repair_ends_without_a_timeout():
    result = lyapcert.finetune(problem("discrete", [[[1.5]]]), norm_model([[1.0]]))
    assert result.verdict == "unknown"
    assert "stalled" in result.summary
    assert result.violation == pytest.approx(0.51)


@pytest.mark.parametrize(
    ("network", "keys", "message"),
    [
        (mlp_model([np.ones((1, 2))]), {}, "is affine"),
        (norm_model(np.eye(3)), {}, "3 inputs"),
        (flawed(), {"seed": -1}, "seed"),
        (flawed(), {"controller_out": "policy.onnx"}, "no `controller`"),
        (random_mlp([2, 4, 1]), {}, "region"),
    ],
)
def test_bad_input_is_refused_with_its_cause(network, keys, message):
    with pytest.raises(lyapcert.InputError, match=message):
        lyapcert.finetune(TURNING, network, **keys)


def test_the_command_reports_in_json_and_never_overwrites_its_input(tmp_path):
    source = str(saved(onnx.load("examples/V_flawed.onnx"), tmp_path / "V.onnx"))
    line = ["finetune", "examples/system.yaml", source, "--json", "-o"]
    refused = CliRunner().invoke(main, [*line, source])
    assert refused.exit_code == 2
    assert "also an input" in refused.stderr
    done = CliRunner().invoke(main, [*line, str(tmp_path / "out.onnx")])
    answer = json.loads(done.stdout)
    assert (done.exit_code, answer["verdict"]) == (0, "proved")
    assert answer["moved"]["weights"] > 0


def test_repairing_a_file_never_imports_torch():
    program = (
        "import sys, lyapcert;"
        "result = lyapcert.finetune('examples/system.yaml', 'examples/V_flawed.onnx');"
        "print(result.verdict, 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["proved", "False"]


def test_a_smooth_network_is_repaired_at_a_level(tmp_path):
    class Quadratic(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).square().sum(1, keepdim=True)

    V = Quadratic(2, 2, bias=False)
    V.weight.data = torch.tensor([[1.0, -0.01], [0, 1]])
    dynamics = {"a": "b", "b": "-sin(a) - b"}
    loop = lyapcert.Problem(time="continuous", dynamics=dynamics, region=(-2, 2))
    assert lyapcert.verify(loop, V, level=1).verdict == "refuted"
    found = lyapcert.finetune(loop, V, level=1, output=tmp_path / "V.onnx", threads=1)
    assert (found.verdict, found.level, found.box.upper.tolist()) == ("proved", 1, [2, 2])
    assert 0 < found.moved.weights < 0.3
    assert lyapcert.verify(loop, found.output, level=1).verdict == "proved"
