import runpy
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import lyapcert
from lyapcert.inputs import load_network

EXAMPLES = Path(__file__).parents[1] / "examples"


def evaluate(path, x):
    return onnxruntime.InferenceSession(path).run(None, {"x": x.astype("float32")})[0]


@pytest.mark.parametrize(("name", "verdict"), [("V.onnx", "proved"), ("V_flawed.onnx", "refuted")])
def test_the_script_makes_the_bundled_networks(tmp_path, monkeypatch, name, verdict):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(EXAMPLES / "make_networks.py", run_name="__main__")
    x = np.random.default_rng(0).normal(size=(100, 2))
    assert evaluate(name, x) == pytest.approx(evaluate(EXAMPLES / name, x), rel=1e-4)
    assert lyapcert.verify(EXAMPLES / "system.yaml", EXAMPLES / name).verdict == verdict


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # torch's older, quicker exporter.
def test_the_script_trains_the_bundled_policy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(EXAMPLES / "train_pendulum.py")
    x = np.random.default_rng(0).uniform(-0.3, 0.3, (20, 2))
    ours, bundled = (load_network(at / "pendulum_policy.onnx").graph for at in (tmp_path, EXAMPLES))
    assert ours(x) == pytest.approx(bundled(x), abs=0.1)


def test_the_pendulum_of_the_demo_is_proved_on_most_of_its_basin():
    result = lyapcert.attraction(EXAMPLES / "pendulum.yaml", EXAMPLES / "V_pendulum.onnx")
    assert result.verdict == "proved" and result.volume > 14
