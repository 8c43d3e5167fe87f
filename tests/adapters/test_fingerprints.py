import numpy as np
import onnx
import pytest

from lyapcert.adapters.fingerprints import network_fingerprint, problem_fingerprint
from lyapcert.inputs import load_network
from tests.support.certificates import CENTRE, saturated, switched
from tests.support.models import mlp_model, random_mlp


def fingerprint(model):
    return network_fingerprint(load_network(model))


def test_a_network_keeps_its_fingerprint_however_it_is_saved(tmp_path):
    model = random_mlp([2, 4, 1])
    before = fingerprint(model)
    model.doc_string, model.graph.node[0].name = "saved again", "renamed"
    model.graph.initializer.reverse()
    onnx.save(model, tmp_path / "V.onnx", save_as_external_data=True, size_threshold=0)
    assert fingerprint(tmp_path / "V.onnx") == before


def test_a_weight_of_a_dead_unit_a_slope_and_an_operator_each_change_it():
    def model(dead=1.0, **options):
        return mlp_model([[[1, 0], [-1, 0], [0, dead]], [[1, 2, 0]]], **options)

    leaky = [model(activation="LeakyRelu", slope=slope) for slope in (0.1, 0.2)]
    models = [model(), model(np.nextafter(1, 2)), model(activation="Abs"), *leaky]
    assert len(set(map(fingerprint, models))) == len(models)


@pytest.mark.parametrize(
    "changes",
    [
        {"eps1": None},
        {"eps2": np.nextafter(0.05, 0)},
        {"time": "continuous"},
        {"region": None},
        {"region": {"lower": CENTRE - 1, "upper": CENTRE + 2}},
        {"equilibrium": [0, 0]},
        {"controller": {"onnx": saturated()[0].controller.network, "lower": [-0.4]}},
        {"controller": {"onnx": random_mlp([2, 1]), "lower": [-0.4], "upper": [0.5]}},
        {"modes": [{"A": np.eye(2), "B": [[1], [0]]}]},
        {"modes": None, "dynamics": random_mlp([3, 2])},
    ],
)
def test_each_key_of_the_question_changes_a_problems_fingerprint(changes):
    problem = saturated()[0]
    assert problem_fingerprint(problem.replace(**changes)) != problem_fingerprint(problem)


def test_defaults_and_the_keys_of_reach_do_not():
    problem = switched()[0]
    same = problem.replace(equilibrium=[-0.0, 0], steps=3, initial={"lower": 0, "upper": 1})
    assert problem_fingerprint(same) == problem_fingerprint(problem)
