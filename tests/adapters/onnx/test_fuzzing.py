"""Seeded fuzzing. LYAPCERT_FUZZ=50 runs fifty times as many cases."""

import math
import os

import numpy as np
import pytest

from lyapcert.adapters.onnx import model_from_graph, read_network, updated_model
from lyapcert.core.errors import InputError
from lyapcert.core.rational import evaluate_exactly
from tests.support.random_models import random_model
from tests.support.sketches import run_model

EFFORT = int(os.environ.get("LYAPCERT_FUZZ", "1"))


@pytest.mark.parametrize("seed", range(60 * EFFORT))
def test_a_random_graph_matches_onnxruntime_and_survives_tuning_and_writing(seed):
    model, shape = random_model(seed)
    inputs = math.prod(shape)
    network = read_network(model, inputs=inputs)
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(shape).astype(np.float32)
    expected = np.concatenate([y.ravel() for y in run_model(model, {"x": x})], dtype=float)
    x = x.ravel().astype(float)
    assert network.graph(x) == pytest.approx(expected, abs=3e-5 * (1 + np.abs(expected).max()))

    tuned = network.with_parameters(network.parameters + rng.normal(size=len(network.parameters)))
    exact = evaluate_exactly(tuned.graph, x).tolist()
    again = read_network(updated_model(tuned), inputs=inputs)
    assert evaluate_exactly(again.graph, x).tolist() == exact

    try:
        written = model_from_graph(tuned.graph)
    except InputError as error:
        assert tuned.graph.irrational or "denominator" in str(error)
    else:
        assert evaluate_exactly(read_network(written).graph, x).tolist() == exact


@pytest.mark.parametrize("seed", range(8 * EFFORT))
def test_a_corrupt_file_is_read_or_refused_with_its_name(seed, tmp_path):
    data = random_model(seed, steps=4)[0].SerializeToString()
    rng, path, refused = np.random.default_rng(seed), tmp_path / "model.onnx", 0
    for _ in range(40):
        damaged = bytearray(data)
        for at in rng.integers(len(data), size=rng.integers(1, 4)):
            damaged[at] = rng.choice([rng.integers(256), rng.integers(8), damaged[at] ^ 1])
        path.write_bytes(damaged)
        try:
            read_network(path)
        except InputError as error:
            assert str(error).startswith(str(path))
            refused += 1
    assert refused
