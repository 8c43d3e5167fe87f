"""One sample's graph is exactly that part of the whole batch's."""

import math

import numpy as np

from lyapcert.adapters.onnx import read_network, updated_model
from lyapcert.core.rational import evaluate_exactly
from tests.support.random_models import random_model


def first_sample(values, ports, batch):
    parts = np.split(values, np.cumsum([port.size for port in ports])[:-1])
    return np.concatenate([part[: len(part) // batch] for part in parts]).tolist()


def test_the_first_sample_of_a_random_batch_is_exact_after_tuning():
    rng, batches = np.random.default_rng(0), 0
    for seed in range(40):
        model, shape = random_model(seed, steps=3)
        network = read_network(model)
        if (batch := network.model.batch) == 1:
            continue
        batches += 1
        tuned = network.with_parameters(rng.standard_normal(len(network.parameters)))
        whole = read_network(updated_model(tuned), inputs=math.prod(shape))
        x = rng.standard_normal(shape)
        values = evaluate_exactly(whole.graph, x.ravel())
        expected = first_sample(values, whole.model.outputs, batch)
        assert evaluate_exactly(tuned.graph, x[0].ravel()).tolist() == expected
    assert batches >= 8
