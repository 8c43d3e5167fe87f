import math
from dataclasses import replace

import numpy as np
import pytest

import lyapcert
from lyapcert.analyses.verification.analysis import verify
from lyapcert.analyses.verification.resuming import Checkpoint
from lyapcert.checker import Unfinished, claims, shallow
from lyapcert.checker.exact import Flat
from lyapcert.checker.shallow import dominated, holds_on_rays
from lyapcert.checker.system import System
from lyapcert.core.budget import Budget
from lyapcert.core.rational import round_down
from lyapcert.engines.shallow.form import shallow_form
from lyapcert.inputs import load_network, load_problem
from tests.support.certificates import certified, rejection, with_cover
from tests.support.models import norm_model
from tests.support.norms import one_layer, queries, rotations


def forms(problem, model, eps1, eps2):
    system = System(load_problem(problem), load_network(model), frozenset(), 0.0)
    stated = [claims.positivity(system, None, eps1, 1, 0.0)]
    stated += [
        claims.decrease(system, None, *mode, eps2, 0.0, 1) for mode in enumerate(system.flows)
    ]
    return [shallow.shallow_form(Flat(claim.violation())) for claim in stated]


@pytest.mark.parametrize("seed", range(16))
def test_rays_agree_with_brute_force_and_forms_with_the_searchs(seed):
    problem, model, best = one_layer(seed)
    eps = [*map(round_down, best)]
    for ours, query in zip(forms(problem, model, *eps), queries(problem, model, *eps), strict=True):
        theirs = shallow_form(query.graph)
        assert np.array_equal(ours.planes, theirs.planes)
        assert np.array_equal(ours.terms, theirs.terms)
    assert all(holds_on_rays(f, Budget()) for f in forms(problem, model, eps[0], eps[1] / 2))
    positivity, *modes = forms(problem, model, *(math.nextafter(e, math.inf) for e in eps))
    assert not holds_on_rays(positivity, Budget())
    assert not all(holds_on_rays(form, Budget()) for form in modes)


def test_shares_prove_their_claim_and_no_other():
    problem, model, rate = rotations(4)
    _, certificate = certified(problem, model)
    cone = certificate.covers[1].cone
    assert cone.shares.any() and not cone.faces
    assert rejection(problem, model, certificate) is None
    assert "decrease" in rejection(problem, model, replace(certificate, eps2=1.001 * rate))
    assert "positivity" in rejection(problem, model, replace(certificate, eps1=100.0))
    for shares, fault in ((cone.shares[1:], "wrong size"), (1e300 * cone.shares, "do not bound")):
        changed = with_cover(certificate, 1, cone=replace(cone, shares=shares))
        assert fault in rejection(problem, model, changed)


@pytest.mark.parametrize("axis", range(3))
def test_shares_are_checked_in_every_column_until_time_runs_out(axis, monkeypatch):
    monkeypatch.setattr(shallow, "_SOLVED_BITS", 1)
    matrix = -np.eye(3)
    matrix[axis - 1, axis] = 0.5
    problem = lyapcert.Problem(time="continuous", modes=[{"A": matrix}])
    true, false = (
        forms(problem, norm_model(np.eye(3)), 0.5, eps2)[1]
        for eps2 in (0.5, math.nextafter(0.5, 1))
    )
    assert dominated(true, np.zeros((4, 3)), Budget())
    assert not dominated(false, np.zeros((4, 3)), Budget())
    with pytest.raises(Unfinished):
        dominated(true, np.zeros((4, 3)), Budget().within(0))


def test_shares_survive_a_checkpoint_and_the_file(tmp_path):
    problem, model, _ = rotations(4)
    files = {"checkpoint": tmp_path / "saved", "certificate": tmp_path / "proof"}
    engine = Checkpoint(files["checkpoint"], record=True)
    for budget in (Budget(), Budget().within(0)):
        verify(problem, load_network(model), budget, engine=engine)
    assert lyapcert.verify(problem, model, **files).nodes == 0
    assert lyapcert.check(problem, model, files["certificate"], timeout=20).verdict == "proved"
