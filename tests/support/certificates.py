"""Small proved problems, their certificates, and forged ones.

The certificates in tests/data are bound to the numbers of these problems.
"""

from dataclasses import replace

import numpy as np

import lyapcert
from lyapcert.adapters.certificate_file import read_certificate
from lyapcert.analyses.verification.analysis import verify
from lyapcert.analyses.verification.certification import certify, recording_search
from lyapcert.checker import Rejected, check_proof
from lyapcert.core.budget import Budget
from lyapcert.core.certificate import Certificate, ConeHint, Cover, Step
from lyapcert.inputs import load_lyapunov, load_network
from tests.support.models import mlp_model, norm_model

HEXAGON = [[1, 0.25], [-0.25, 1], [0.5, 0.5]]
CENTRE = np.array([0.1, -0.3])


def switched(time="discrete", **keys):
    """Two modes that turn opposite ways, and a norm that both shrink."""
    shift = (time == "continuous") * np.eye(2)
    modes = [
        {"A": np.array([[0.5, -0.3], [0.3, 0.5]]) - shift, "P": [[1, 0.25]]},
        {"A": np.array([[0.6, 0.2], [-0.25, 0.4]]) - shift, "P": [[-1, -0.25]]},
    ]
    keys = {"time": time, "modes": modes, "eps1": 0.5, "eps2": 0.1} | keys
    return lyapcert.Problem(**keys), norm_model(HEXAGON)


def saturated(time="discrete", reach=1.0, **keys):
    """An unstable plant under saturated feedback. In float32, all miss CENTRE by rounding."""
    plant, gain = np.array([[1.125, 0.125], [-0.125, 0.5]]), np.array([[-0.75, -0.125]])
    shift = (time == "continuous") * np.eye(2)
    mode = {"A": plant - shift, "B": [[1], [0]], "c": [0.025, -0.1375]}
    policy = mlp_model([gain], [[0.0375]], dtype=np.float32)
    rows = np.vstack([HEXAGON, np.negative(HEXAGON)])
    model = mlp_model(
        [rows, np.ones((1, 6))],
        [[-0.025, 0.325, 0.1, 0.025, -0.325, -0.1], [0.7]],
        dtype=np.float32,
    )
    fixed = {
        "time": time,
        "modes": [mode],
        "controller": {"onnx": policy, "lower": [-0.4], "upper": [0.5]},
        "equilibrium": CENTRE,
        "region": {"lower": CENTRE - reach, "upper": CENTRE + reach},
    }
    return lyapcert.Problem(**fixed | {"eps1": 0.5, "eps2": 0.05} | keys), model


def small_steps(**keys):
    """Three states that barely move in a step, and a V of two layers."""
    rows = np.array([[4, 1, 0], [-1, 4, 1], [1, -1, 4], [2, 2, 1], [2, -1, -2], [1, -2, 2]]) / 4
    mixing = [np.ones(12), (np.arange(12) % 5 - 2) / 32, (np.arange(12) % 3 - 1) / 16]
    model = mlp_model([np.vstack([rows, -rows]), mixing, np.ones((1, 3))], activation="LeakyRelu")
    step = np.eye(3) + np.array([[-8, 2, 0], [-2, -7, 1], [1, -1, -9]]) / 2**13
    keys = {"time": "discrete", "modes": [{"A": step}], "eps1": 0.01, "eps2": 1e-4} | keys
    return lyapcert.Problem(**keys), model


def octagons():
    """Four planes that turn and shrink, with an octagon in each."""
    flow = np.kron(np.eye(4), [[-0.75, -1], [1, -0.75]]) + np.eye(8, k=2) / 16
    rows = np.kron(np.eye(4), [[1, 0], [0.75, 0.75], [0, 1], [-0.75, 0.75]])
    problem = lyapcert.Problem(time="continuous", modes=[{"A": flow}], eps1=0.5, eps2=0.125)
    return problem, norm_model(rows)


def drifting():
    """A plant that rests at x2 = 1026, outside its region. In float32 that passes for rounding."""
    policy = mlp_model([[[-0.25, 0]]], dtype=np.float32)
    mode = {"A": [[0.5, 0], [0, 1 - 2.0**-13]], "B": [[1], [0]], "c": [0, 2.0**-3 + 2.0**-12]}
    keys = {"equilibrium": [0, 1024], "region": {"lower": [-1, 1023], "upper": [1, 1025]}}
    problem = lyapcert.Problem(time="discrete", modes=[mode], controller={"onnx": policy}, **keys)
    return problem, distance_from([0, 1024])


def slivers():
    """Two modes whose shared face misses x* in the last bit."""
    centre = np.array([0.1, 0.7])
    matrices = np.array([[[0.5, -0.25], [0.25, 0.5]], [[0.5, 0.125], [-0.25, 0.375]]])
    modes = [
        {"A": A, "c": centre - A @ centre, "P": [[side, side]], "q": [side * 0.8]}
        for A, side in zip(matrices, (1, -1), strict=True)
    ]
    keys = {"equilibrium": centre, "region": {"lower": -1, "upper": 2}, "eps1": 0.5, "eps2": 0.125}
    return lyapcert.Problem(time="discrete", modes=modes, **keys), distance_from(centre)


def distance_from(centre):
    """V(x) = |x - centre|_1."""
    rows = np.vstack([np.eye(len(centre)), -np.eye(len(centre))])
    return mlp_model([rows, np.ones((1, len(rows)))], [-rows @ centre, None])


def certified(problem, model, best_rate=False):
    """Return the verification and its certificate."""
    network = load_network(model)
    result = verify(problem, network, Budget(), best_rate=best_rate, engine=recording_search)
    assert result.verdict == "proved"
    return result, certify(problem, network, result, Budget())


def written(verb, problem, model, folder, **options):
    """Return the result of `verb`, and the certificate that it wrote."""
    result = verb(problem, model, certificate=folder / "proof.cert", threads=1, **options)
    assert result.verdict == "proved", result.summary
    return result, read_certificate(folder / "proof.cert")


def rejection(problem, model, certificate):
    """Return why the proof is rejected, or None if it holds. Fingerprints play no part."""
    try:
        check_proof(problem, load_lyapunov(model, problem), certificate, Budget().within(60))
    except Rejected as fault:
        return str(fault)
    return None


def word(step, axis=0, upper=0, sixteenths=0):
    return step | upper << 3 | sixteenths << 4 | axis << 8


def tree(*words):
    return np.array(words, np.uint32)


def random_words(rng, axes, leaf, depth=2):
    if not axes or not depth:
        return [leaf]
    cut = rng.integers(1, axes + 1), rng.integers(2), rng.integers(16)
    step = rng.choice([Step.SPLIT, Step.CLIP, Step.PLAIN], p=[0.4, 0.4, 0.2])
    parts = [random_words(rng, axes, leaf, depth - 1) for _ in range(1 + (step == Step.SPLIT))]
    return [word(step, *cut), *(entry for part in parts for entry in part)]


def forged(problem, eps1, eps2, cone=None, secant=False):
    """Claim the constants everywhere, with one cone for each condition; by default, no trees."""
    cone = cone or ConeHint(np.eye(problem.states), ())
    keys = [("positivity", None), *(("decrease", mode) for mode in range(len(problem.modes)))]
    covers = tuple(Cover(*key, None, secant, (), cone) for key in keys)
    return Certificate("", "", eps1, eps2, None, frozenset(), covers)


def at_level(certificate, level):
    return replace(certificate, sublevel=replace(certificate.sublevel, level=level))


def with_cover(certificate, index, **changes):
    covers = list(certificate.covers)
    covers[index] = replace(covers[index], **changes)
    return replace(certificate, covers=tuple(covers))
