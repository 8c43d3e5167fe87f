from functools import partial

import numpy as np
import pytest
import torch

import lyapcert
from lyapcert.adapters.lirpa import auto_lirpa
from lyapcert.core.builder import affine_graph, compose
from lyapcert.core.network import Network
from lyapcert.inputs import load_lyapunov
from tests.support.programs import closed_loop, halves, needs_lirpa, norm_network
from tests.support.tangles import perceptron

ROWS = np.array([[1, 0.3], [-0.2, 1], [1, 1]])
V = norm_network(ROWS)
PROBLEM = halves(np.random.default_rng(0), "discrete")


def step(problem, x):
    controller = problem.controller
    u = controller.network.graph(x).clip(controller.lower, controller.upper)
    if problem.dynamics is not None:
        return problem.dynamics.graph(np.append(x, u))
    mode = next(mode for mode in problem.modes if mode.domain.contains(x))
    return mode.A @ x + mode.B @ u + mode.c


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("time", ["discrete", "continuous"])
def test_at_a_fixed_state_the_variables_equal_a_simulation(time, learned):
    rng = np.random.default_rng(1)
    problem, graph = closed_loop(rng, time, learned), perceptron(rng, 2, 5, 4, 1)
    milps = [lyapcert.encode(problem, Network(graph), name) for name in ("positivity", "decrease")]
    for x in problem.region.sample(rng, 3):
        for milp in milps:
            milp.program.lower[milp.variables["x"]] = milp.program.upper[milp.variables["x"]] = x
        positivity, decrease = (milp.solve().at for milp in milps)
        value, successor = (graph(x) - graph(np.zeros(2)))[0], step(problem, x)
        change = graph(successor) - graph(x)
        if time == "continuous":
            change = (graph(x + 1e-7 * successor) - graph(x)) / 1e-7
        assert decrease.x_next == pytest.approx(successor, abs=1e-7)
        assert [decrease.V, decrease.dV] == pytest.approx([value, change[0]], abs=1e-6)
        assert decrease.violation == pytest.approx(change[0] + 0.05 * value, abs=1e-6)
        assert positivity.violation == pytest.approx(0.01 * np.abs(x).sum() - value, abs=1e-7)


def test_a_valid_network_has_optimum_zero_on_the_box_and_a_margin_on_its_boundary():
    problem = lyapcert.Problem(time="discrete", modes=[{"A": 0.5 * np.eye(2)}], eps2=0.25)
    optima = [
        lyapcert.encode(problem, norm_network(np.eye(2)), "decrease", domain=domain).solve().value
        for domain in ("box", "boundary")
    ]
    assert optima == pytest.approx([0, -0.25], abs=1e-7)


def test_the_callers_bounds_set_the_constants():
    norm = norm_network(np.eye(2)).graph
    # The unit inputs are x1 - x1 + x2 and x2, which interval arithmetic cannot see.
    doubled, undone = (
        affine_graph(np.eye(2)[[0, 0, 1]]),
        affine_graph(np.array([[1.0, -1, 1], [0, 0, 1]])),
    )
    network, box = Network(compose(doubled, undone, norm)), ([-1, 0.5], [1, 1])
    exact = [([0.5, 0.5], [1, 1])]
    sources = "interval", exact, lambda lower, upper: [(lower[[1, 1]], upper[[1, 1]])]
    problem = PROBLEM.replace(eps1=None)
    milps = [lyapcert.encode(problem, network, "positivity", box=box, bounds=b) for b in sources]
    assert [(m.program.binaries, m.bounds) for m in milps] == [(1, "interval"), *[(0, "given")] * 2]
    assert [milp.solve().value for milp in milps] == pytest.approx([-1] * 3)


def test_bounds_for_the_box_are_not_applied_to_a_successor_outside_it():
    problem = lyapcert.Problem(time="discrete", modes=[{"A": 3 * np.eye(2)}])
    given = [(-np.ones(2), np.ones(2))]
    milp = lyapcert.encode(problem, norm_network(np.eye(2)), "decrease", bounds=given)
    assert milp.solve().value == pytest.approx(4)


def module_and_bounded(slope):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(2, 6), torch.nn.ReLU(), torch.nn.Linear(6, 6)]
    module = torch.nn.Sequential(*layers, torch.nn.LeakyReLU(slope), torch.nn.Linear(6, 1))
    with auto_lirpa() as library:
        return module, library.BoundedModule(module, torch.zeros(1, 2))


@needs_lirpa
@pytest.mark.parametrize("time", ["discrete", "continuous"])
def test_a_bounded_module_or_a_method_tightens_the_constants_and_keeps_the_optimum(time):
    module, bounded = module_and_bounded(0.1)
    problem, box = halves(np.random.default_rng(0), time), ([0.1, -0.5], [1, 0.5])
    plain, *tight = (
        lyapcert.encode(problem, module, "decrease", box=box, bounds=bounds)
        for bounds in ("interval", bounded, "crown")
    )
    for milp in tight:
        assert milp.solve().value == pytest.approx(plain.solve().value, abs=1e-6)
        assert np.ptp([milp.program.lower, milp.program.upper], 0).sum() < (
            np.ptp([plain.program.lower, plain.program.upper], 0).sum()
        )


@needs_lirpa
def test_a_bounded_module_with_an_unsound_slope_is_refused():
    module, bounded = module_and_bounded(-1.0)
    with pytest.raises(lyapcert.InputError, match="unsound"):
        lyapcert.encode(
            halves(np.random.default_rng(0), "discrete"),
            module,
            "decrease",
            box=(-1, 1),
            bounds=bounded,
        )


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"condition": "descent"}, "positivity or decrease"),
        ({"domain": "face"}, "box or boundary"),
        ({"domain": "boundary", "box": (-1, 1)}, "global claim"),
        ({"box": (1, -1)}, "no number lies from"),
        ({"box": ([0, 0, 0], 1)}, "length 3, but needs 2"),
        ({"bounds": "crwon"}, "alpha-crown"),
        ({"bounds": 3}, "pair of arrays"),
        ({"bounds": [([-9], [9])]}, "3 units"),
        ({"bounds": [(-np.ones(3), np.ones(3))]}, "must hold on the whole box"),
        ({"network": norm_network(np.eye(2), centre=np.ones(2))}, "region"),
    ],
)
def test_bad_arguments_are_named(keywords, message):
    with pytest.raises(lyapcert.InputError, match=message):
        lyapcert.encode(PROBLEM, **{"network": V, "condition": "decrease", **keywords})


def test_a_mode_of_piecewise_linear_formulas_is_encoded():
    folding = {"dynamics": {"a": "0.5*abs(b)", "b": "max(a, 0.2*b)"}, "P": [[1, 0]]}
    modes = [folding, {"A": 0.25 * np.eye(2), "P": [[-1, 0]]}]
    milp = lyapcert.encode(lyapcert.Problem(time="discrete", modes=modes), V, "decrease")
    for x, successor in [([-0.1, -1], [0.5, -0.1]), ([0.4, -1], [0.1, -0.25])]:
        milp.program.lower[milp.variables["x"]] = milp.program.upper[milp.variables["x"]] = x
        assert milp.solve().at.x_next == pytest.approx(successor)


@pytest.mark.parametrize(
    ("formula", "lyapunov", "unit"), [("0.5*sin(x)", "abs(x)", "sin"), ("0.5*x", "x*x", "square")]
)
def test_every_milp_route_refuses_a_smooth_problem_by_its_unit(formula, lyapunov, unit, tmp_path):
    region = {"lower": -1, "upper": 1}
    problem = lyapcert.Problem(time="discrete", dynamics={"x": formula}, region=region)
    V = load_lyapunov(lyapunov, problem)
    for route in (
        partial(lyapcert.encode, problem, V, "positivity"),
        partial(lyapcert.export, problem, V, tmp_path / "out"),
        partial(lyapcert.verify, problem, V, engine="milp"),
    ):
        with pytest.raises(lyapcert.InputError, match=f"A MILP needs .*{unit}.*the search"):
            route()


@pytest.mark.parametrize("centre", [0.0, 0.5])
@pytest.mark.parametrize("kind", ["list", "function"])
def test_verify_takes_the_callers_bounds(centre, kind):
    # V is |x - x*|_1, by way of x1 + x2 - x2, which interval arithmetic cannot see through.
    spread = affine_graph(np.eye(2)[[0, 1, 1]], -centre)
    undone = affine_graph(np.array([[1.0, 1, -1], [0, 1, 0]]))
    network = Network(compose(spread, undone, norm_network(np.eye(2)).graph))
    modes = [{"A": 0.5 * np.eye(2), "c": [centre / 2] * 2}]
    problem = lyapcert.Problem(
        time="discrete", modes=modes, equilibrium=[centre] * 2, eps1=0.1, eps2=0.1
    )
    given = {
        "list": [(-np.ones(2), np.ones(2))],
        "function": lambda *ends: [np.array(ends) - centre],
    }
    plain, ours = (
        lyapcert.verify(problem, network, engine="milp", bounds=b)
        for b in ("interval", given[kind])
    )
    assert ours.verdict == "proved" and {run.bounds for run in ours.milp} == {"given"}
    assert [run.value for run in ours.milp] == pytest.approx([run.value for run in plain.milp])
    if kind == "function":
        assert all(a.binaries < b.binaries for a, b in zip(ours.milp, plain.milp, strict=True))
    with pytest.raises(lyapcert.InputError, match="must hold on the whole box"):
        lyapcert.verify(problem, network, engine="milp", bounds=[([0, 0], [1, 1])])


@needs_lirpa
def test_verify_takes_a_bounded_module():
    module, bounded = module_and_bounded(0.1)
    problem = halves(np.random.default_rng(0), "discrete", region=(-1, 1))
    plain, ours = (
        lyapcert.verify(problem, module, engine="milp", bounds=b) for b in ("lp", bounded)
    )
    assert (ours.verdict, ours.milp[0].bounds) == (plain.verdict, "given")
    assert ours.milp[0].value == pytest.approx(plain.milp[0].value, abs=1e-6)
