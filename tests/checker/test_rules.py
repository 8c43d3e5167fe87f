from dataclasses import replace

import numpy as np
import pytest
from flint import arb, ctx

import lyapcert
from lyapcert.checker.circuits import Circuit, Difference, Smooth
from lyapcert.checker.rules import model, table
from lyapcert.core.builder import affine_graph
from lyapcert.core.functions import FUNCTIONS
from lyapcert.core.units import Gated
from lyapcert.core.units import Smooth as SmoothUnit

NAMES = sorted(FUNCTIONS.keys() - {"square"})


def true_values(name, order, z):
    """By the engines' own Arb forms, and for a derivative by a tiny central difference."""
    f, h = FUNCTIONS[name].ball, arb(2) ** -80
    with ctx.workprec(400):
        return [(f(x + h) - f(x - h)) / (2 * h) if order else f(x) for x in map(arb, z)]


def polynomial(unit, centre, z):
    steps = z - centre
    bend = sum(q * steps[i] * steps[j] for q, i, j in unit.curvature)
    return unit.offset + (unit.slopes * z[: len(unit.slopes)]).sum(0) + bend


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("order", [0, 1])
def test_a_table_encloses_the_function_to_ten_digits(name, order):
    rng = np.random.default_rng(0)
    z = rng.uniform(0.01, 1.0, 40) if name == "tan" else 10 ** rng.uniform(-2, 1.2, 40)
    z *= rng.choice([-1, 1], 40) if name not in ("log", "sqrt", "reciprocal") else 1
    (values,), (errors,) = table(name, order).coefficients(z, 1)
    with ctx.workprec(400):
        for true, value, error in zip(true_values(name, order, z), values, errors, strict=True):
            assert abs(true - value) < error + 1e-45 < 1e-10 * (1 + abs(value))


@pytest.mark.parametrize("name", NAMES)
def test_a_model_holds_on_its_interval_or_says_that_it_is_undefined(name):
    rng, f = np.random.default_rng(1), FUNCTIONS[name]
    start, radius = rng.uniform(0.2, 3, (1, 200)), 10 ** rng.uniform(-3, 0.3, (1, 200))
    step, play = rng.normal(size=(1, 200)) * 10 ** rng.uniform(-3, 0, 200), radius / 10
    centres, radii = np.array([step, start, start + step]), np.array([play, radius, radius + play])
    for layer, used in ((Smooth(None, name), slice(1, 2)), (Difference(None, name), slice(3))):
        centre, half = centres[used], radii[used]
        with np.errstate(all="ignore"):
            unit = model(layer, centre, half)
        known = np.isfinite(unit.error)
        assert known.mean() > 0.5 and f.defined(start - radius, start + radius)[known].all()
        for _ in range(30):
            d, z = centres[:2] + radii[:2] * rng.uniform(-1.5, 1.5, (2, 1, 200)).clip(-1, 1)
            true = f(z) if used.start else f(z + d) - f(z)
            missed = abs(true - polynomial(unit, centre, np.array([d, z, z + d])[used]))
            assert (missed <= unit.error + 1e-13 * (1 + abs(unit.offset)))[known].all()


def test_a_unit_without_a_rule_is_refused():
    graph, one = affine_graph(np.ones((1, 1))), np.ones(1)
    unknown = SmoothUnit(replace(FUNCTIONS["tanh"], name="asinh"), "node 7")
    for unit, cause in ((unknown, "asinh in node 7"), (Gated(0 * one, one, [0]), "jumps")):
        changed = replace(graph, stages=(replace(graph.stages[0], unit=unit),))
        with pytest.raises(lyapcert.InputError, match=f"V.onnx: .*no rule for .*{cause}"):
            Circuit(1).call_graph(changed, np.arange(1), "V.onnx")
