"""Networks are matched to their properties, and checked where a claim will use them."""

import numpy as np
import pytest

import lyapcert
from lyapcert.adapters.networks import load_for_property
from lyapcert.adapters.onnx.operators import OPERATORS
from lyapcert.adapters.vnnlib import read_property
from lyapcert.core.errors import InputError
from tests.support.sketches import Sketch


def model(build):
    s = Sketch((1, 1))
    return s.model(build(s))


@pytest.mark.parametrize("misread", ["controller", "plant", "V", "V at the next state"])
def test_a_misreading_beyond_the_first_probes_stops_a_proof(misread, monkeypatch):
    monkeypatch.setitem(OPERATORS, "Min", lambda tape, x, limit: x)

    def capped(s, y, role, limit=2000.0):
        return s.Min(y, limit) if misread == role else y

    plant = Sketch((1, 2))
    gain = 4.0 if misread == "V at the next state" else 1.0
    problem = lyapcert.Problem(
        time="discrete",
        dynamics=plant.model(capped(plant, plant.MatMul("x", [[gain], [0.5]]), "plant")),
        controller={"onnx": model(lambda s: capped(s, s.Neg("x"), "controller"))},
        region=(-1e4, 1e4),
        equilibrium=[0],
    )
    lyapunov = model(lambda s: capped(s, capped(s, s.Abs("x"), "V"), "V at the next state", 2e4))
    for verb in (lyapcert.verify, lyapcert.attraction, lyapcert.finetune):
        with pytest.raises(InputError, match="where onnxruntime gives"):
            verb(problem, lyapunov)


def test_the_shapes_of_vnnlib_2_must_be_the_models_own(tmp_path):
    def load(inputs, outputs):
        ports = f"(declare-input X real {inputs}) (declare-output Y real {outputs})"
        (tmp_path / "p.vnnlib").write_text(f"(vnnlib-version <2.0>) (declare-network f {ports})")
        s = Sketch(("N", 2))
        return load_for_property(s.model(s.Transpose("x")), read_property(tmp_path / "p.vnnlib"))

    assert load([3, 2], [2, 3]).graph(np.arange(6)).tolist() == [0, 2, 4, 1, 3, 5]
    for shapes in (([3, 2], [3, 2]), ([2, 3], [2, 3]), ([6], [6])):
        with pytest.raises(InputError, match="shape"):
            load(*shapes)
