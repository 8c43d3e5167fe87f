import csv
import warnings

import numpy as np
import pytest

import lyapcert
from tests.support.models import mlp_model

ROWS = np.array([[1.0, 0.25], [0.0, 1.0]])
V = mlp_model([np.vstack([ROWS, -ROWS]), np.ones((1, 4))], activation="LeakyRelu")
REGION = {"lower": [-1, -1], "upper": [1, 1]}


def switched(gain, q=0.0, **keys):
    modes = [{"A": [[0.5, 0.1], [0, 0.5]]}, {"A": [[0.5, 0], [0.1, gain]], "P": [[1, 1]], "q": [q]}]
    return lyapcert.Problem(**{"time": "discrete", "modes": modes, "eps1": 0.1, "eps2": 0.1} | keys)


CASES = [
    (switched(0.4), "proved"),
    (switched(1.1), "refuted"),
    (switched(0.4, -0.5, region=REGION), "proved"),
    (switched(1.1, -0.5, region=REGION), "refuted"),
]


@pytest.mark.parametrize(("problem", "verdict"), CASES)
def test_the_instances_together_give_the_verdict_of_verify(tmp_path, problem, verdict):
    lyapcert.export(problem, V, tmp_path, format="vnnlib")
    assert lyapcert.verify(problem, V).verdict == verdict
    assert lyapcert.vnnlib(tmp_path / "instances.csv").verdict == verdict


@pytest.mark.parametrize(("problem", "verdict"), CASES)
def test_marabou_agrees(tmp_path, problem, verdict):
    with warnings.catch_warnings(action="ignore"):
        marabou = pytest.importorskip("maraboupy.Marabou")
        lyapcert.export(problem, V, tmp_path, format="vnnlib")
        answers, options = set(), marabou.createOptions(verbosity=0, timeoutInSeconds=20)
        for network, asked, _ in csv.reader((tmp_path / "instances.csv").read_text().splitlines()):
            model = marabou.read_onnx(str(tmp_path / network))
            answers.add(
                model.solve(propertyFilename=str(tmp_path / asked), options=options, verbose=False)[
                    0
                ]
            )
    assert answers == ({"unsat"} if verdict == "proved" else {"unsat", "sat"})


def test_the_dv_chain_is_left_out_openly(tmp_path):
    result = lyapcert.export(switched(0.4, time="continuous"), V, tmp_path, format="vnnlib")
    assert (
        "NOT exported" in result.summary and "NOT exported" in (tmp_path / "README.txt").read_text()
    )
    assert {path.name for path in tmp_path.glob("*.csv")} == {"positivity_only.csv"}
