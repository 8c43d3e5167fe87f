from dataclasses import replace

import numpy as np
import pytest

import lyapcert
from lyapcert.adapters import highs
from lyapcert.core.builder import Builder, compose
from lyapcert.core.network import Network
from lyapcert.encoders.milp.program import Solution, Status
from tests.support.programs import SOLVERS, closed_loop, halves, norm_network

L1 = norm_network(np.eye(2))


def shrinking(factor, **keys):
    return lyapcert.Problem(time="discrete", modes=[{"A": factor * np.eye(2)}], **keys)


def by_milp(problem, network=L1, **options):
    return lyapcert.verify(problem, network, engine="milp", threads=1, **options)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    ("eps2", "verdict"), [(0.25, "proved"), (0.5, "proved"), (0.5 + 1e-6, "refuted")]
)
def test_the_verdict_comes_with_the_solvers_own_numbers(solver, eps2, verdict):
    result = by_milp(shrinking(0.5, eps1=0.5, eps2=eps2), solver=solver)
    runs = result.to_json()["milp"]
    worst = max(eps2 - 0.5, 2 * (eps2 - 0.5))
    assert result.verdict == verdict
    assert [(r["condition"], r["solver"], r["bounds"]) for r in runs] == [
        ("positivity", solver, "lp"),
        ("decrease", solver, "lp"),
    ]
    assert [runs[1]["value"], runs[1]["bound"]] == pytest.approx([worst] * 2, abs=1e-8)
    assert runs[1]["seconds"] > 0


def test_an_omitted_eps_is_found_and_a_tie_at_zero_refutes():
    assert 0 < by_milp(shrinking(0.5)).eps2 <= 0.5
    assert by_milp(shrinking(1.0)).counterexample.violation == 0


def test_random_problems_get_the_verdict_of_the_search():
    verdicts = set()
    for seed in range(6):
        rng, time = np.random.default_rng(seed), ["discrete", "continuous"][seed % 2]
        problem = halves(rng, time) if seed < 2 else closed_loop(rng, time, learned=seed >= 4)
        network = norm_network(np.vstack([np.eye(2), rng.normal(size=(2, 2))]))
        verdict = by_milp(problem, network).verdict
        assert verdict == lyapcert.verify(problem, network).verdict
        verdicts.add(verdict)
    assert verdicts == {"proved", "refuted"}


@pytest.mark.parametrize(("eps2", "verdict"), [(0.05, "proved"), (0.25, "refuted")])
def test_a_slope_that_no_piece_has_does_not_decide(eps2, verdict):
    builder = Builder(2)
    parts = builder.affine(builder.input, np.array([[1.0, 0], [-1, 0]]), left=0.0)
    rejoined = builder.finish(
        builder.combine((1.0, parts[:1]), (-1.0, parts[1:])), builder.input[1:]
    )
    network = Network(compose(rejoined, norm_network([[1, 0.5], [0, 1]]).graph))
    spiral = {"A": [[-1, 0.9], [0, -1]]}
    result = by_milp(
        lyapcert.Problem(time="continuous", modes=[spiral], eps1=0.1, eps2=eps2), network
    )
    assert result.verdict == verdict
    assert result.milp[-1].value > 0


@pytest.mark.parametrize(
    ("factor", "lie", "verdict"),
    [
        (1.5, lambda _: Solution(Status.INFEASIBLE, "Infeasible", bound=-np.inf), "unknown"),
        (0.5, lambda found: replace(found, value=9.0, bound=9.0), "proved"),
        (0.5, lambda _: Solution(Status.FAILED, "Solve error"), "unknown"),
        (0.5, lambda _: Solution(Status.UNBOUNDED, "Unbounded"), "unknown"),
        (0.5, lambda found: replace(found, status=Status.STOPPED), "unknown"),
        (1.5, lambda found: replace(found, x=np.full(1, np.nan)), "unknown"),
    ],
)
def test_a_solver_that_misbehaves_never_causes_a_wrong_verdict(monkeypatch, factor, lie, verdict):
    honest = highs.solve
    monkeypatch.setattr(highs, "solve", lambda *arguments: lie(honest(*arguments)))
    result = by_milp(shrinking(factor, eps1=0.5, eps2=0.1))
    assert result.verdict == verdict
    assert verdict == "proved" or ("highs" in result.reason and "--engine search" in result.advice)


def test_a_solver_without_the_milp_engine_is_refused():
    with pytest.raises(lyapcert.InputError, match="--engine milp"):
        lyapcert.verify(shrinking(0.5), L1, solver="gurobi")
