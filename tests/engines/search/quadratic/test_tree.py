from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import minimize

from lyapcert.adapters.formulas import Scope
from lyapcert.core.balls import Undefined, evaluate_in_balls
from lyapcert.core.budget import Budget
from lyapcert.core.functions import FUNCTIONS
from lyapcert.core.query import Query
from lyapcert.core.sets import Box
from lyapcert.encoders.transforms.tangent import call_with_secant, call_with_tangent
from lyapcert.engines import search
from lyapcert.engines.search.quadratic.assembly import assemble
from lyapcert.engines.search.quadratic.tree import search_box
from lyapcert.engines.search.walks import CLOSED, PROVE, SPLIT, Goal
from tests.support.tangles import changing, probes, random_box, smooth_tangle


def walk(graph, box, threshold, nodes):
    goal = Goal(threshold, -np.inf, 0.0, 0.0, PROVE, nodes, 0)
    return search_box(np.zeros(1, np.int64), assemble(graph, 0 * box.lower), box, np.inf, goal)


def formulas(*texts, box=((-1, -1), (1, 1))):
    graph = Scope(["x", "y"], [], [], {}).lower(dict(zip("fgh", texts, strict=False)))
    return Query(graph, Box(*np.array(box, float)))


def some_graph(seed, outputs=1):
    rng = np.random.default_rng(seed)
    inputs = (1, 2, 3, 5, 2, 9, 18)[seed % 7]
    graph = smooth_tangle(rng, inputs, width=(3, 11)[seed % 2], outputs=outputs)
    call = (None, call_with_tangent, call_with_secant)[seed % 3]
    return rng, changing(graph, rng, call) if call else graph


@pytest.mark.parametrize("seed", range(60))
def test_the_bound_on_a_box_of_any_size_lies_above_the_graph(seed):
    rng, graph = some_graph(seed)
    for radius in (3, 0.3, 0.03, 1e-3, 1e-7, 1e-14, 0):
        centre = rng.normal(size=graph.inputs)
        half = radius * rng.uniform(0, 1, graph.inputs) * (rng.random(graph.inputs) < 0.9)
        box = Box(centre - half, centre + half)
        x = probes(rng, box, 400).clip(box.lower, box.upper)
        (highest,) = evaluate_in_balls(graph, x[graph(x).argmax()])
        outcome = walk(graph, box, np.inf, 1)
        bound = np.inf if outcome.leftovers else outcome.ceiling
        assert highest < bound
        assert radius > 1e-7 or bound < highest + 1e-6 * (1 + abs(highest))


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("sign", ["", "-"])
def test_each_function_stays_under_its_model_at_any_tilt(name, sign):
    rng, function = np.random.default_rng(0), FUNCTIONS[name]
    unit = replace(formulas("sin(x)").graph.stages[0].unit, function=function)
    for _ in range(25):
        lower, width = rng.normal() * 3, 10 ** rng.uniform(-2, 1)
        x = np.linspace(lower, lower + width, 500)
        if function.defined(x[0], x[-1]):
            tilt = float(function.slope(rng.choice(x)))
            graph = formulas(f"{sign}(sin(x) - {tilt!r}*x)").graph
            graph = replace(graph, stages=(replace(graph.stages[0], unit=unit), *graph.stages[1:]))
            box = Box(np.array([x[0], 0]), np.array([x[-1], 0]))
            assert graph(np.column_stack([x, 0 * x])).max() < walk(graph, box, np.inf, 1).ceiling


@pytest.mark.parametrize("seed", range(30))
def test_no_feasible_state_above_the_threshold_is_lost(seed):
    rng, graph = some_graph(seed, outputs=1 + seed % 4)
    box = random_box(rng, graph.inputs, 0.5)
    x = probes(rng, box, 3000)
    y = graph(x)
    last = graph.stages[-1]
    bias = last.bias - np.quantile(y, 0.6, axis=0)
    graph = replace(graph, stages=(*graph.stages[:-1], replace(last, bias=bias)))
    y = graph(x)
    leftovers = walk(graph, box, 0.0, 400).leftovers
    lower, upper = (
        np.array([getattr(o.box, end) for o in leftovers]) for end in ("lower", "upper")
    )
    bounds = np.array([left.bound for left in leftovers])
    for state, (value, *constraints) in zip(x, y, strict=True):
        if value > 0 and max(constraints, default=0) <= 0:
            assert (((lower <= state) & (state <= upper)).all(1) & (value <= bounds)).any()


@pytest.mark.parametrize("seed", range(12))
def test_both_questions_agree_with_a_local_optimiser(seed):
    rng = np.random.default_rng(seed)
    graph, box = (
        smooth_tangle(rng, 2 + seed % 2, outputs=1 + seed % 3),
        random_box(rng, 2 + seed % 2),
    )
    x = probes(rng, box, 20_000)
    last = graph.stages[-1]

    def lowered(by):
        bias = last.bias - np.append(by, graph(x[-1])[1:] + 0.05)
        return Query(replace(graph, stages=(*graph.stages[:-1], replace(last, bias=bias))), box)

    plain = lowered(0.0).graph
    y = plain(x)
    start = x[np.where((y[:, 1:] <= 0).all(1), y[:, 0], -np.inf).argmax()]
    feasible = {"type": "ineq", "fun": lambda x: np.append(-1e-7 - plain(x)[1:], 1.0)}
    limits = np.array([box.lower, box.upper]).T
    found = minimize(lambda x: -plain(x)[0], start, bounds=limits, constraints=feasible).x
    best = max(plain(point)[0] for point in (start, found) if (plain(point)[1:] <= 0).all())
    top = search.maximize([lowered(0.0)], Budget(), 1e-6, 0.0)
    assert best <= top.upper < top.lower + 2e-6
    assert plain(top.x)[0] >= top.lower and (plain(top.x)[1:] <= 0).all()
    assert search.decide([lowered(top.upper + 1e-6)], Budget()).verdict == "proved"
    refuted = search.decide([query := lowered(top.lower - 1e-6)], Budget())
    objective, *constraints = query.graph(refuted.witness.x.astype(float))
    assert objective > 0 >= max(constraints, default=0)


def test_a_thin_concave_quadratic_closes_at_once():
    decision = search.decide([formulas("1.999*x*y - x^2 - y^2 - 1e-9")], Budget())
    assert (decision.verdict, decision.nodes) == ("proved", 1)


def test_tanh_is_not_read_as_a_relu():
    assert search.decide([formulas("-tanh(x) - 0.5")], Budget()).verdict == "refuted"
    assert search.decide([formulas("-tanh(x) - 0.7616")], Budget()).verdict == "proved"


@pytest.mark.parametrize(
    "text", ["1e-3 - (1e4*(x - 0.3))^2 - y^2", "exp(-(1e7*(x - 0.3))^2) - 0.5"]
)
def test_a_needle_is_found(text):
    assert search.decide([formulas(text)], Budget()).verdict == "refuted"


@pytest.mark.parametrize("text", ["sin(x)^2 + cos(x)^2 - 1", "-(x - y)^2", "-x^2 - y^2"])
def test_a_tie_is_never_proved_and_ends(text):
    query = formulas(text)
    decision = search.decide([query], Budget().within(60))
    assert decision.verdict == "unknown" and "within rounding" in decision.reason
    assert 0 <= search.maximize([query], Budget().within(60), 1e-9).upper < 1e-8


@pytest.mark.parametrize(
    ("text", "operation"),
    [
        ("1/x", "division"),
        ("1/(x + y - 0.3)^2", "division"),
        ("sqrt(x + 0.9)", "sqrt"),
        ("log(x + 1)", "log"),
        ("tan(2*y)", "tan"),
    ],
)
def test_an_undefined_unit_is_bad_input_unless_it_is_infeasible(text, operation):
    with pytest.raises(Undefined, match=operation):
        search.decide([formulas(f"0*({text}) - 1")], Budget().within(60))
    away = formulas(f"0*({text}) - 1", "(x - 0.7)^2 + y^2 - 0.01")
    assert search.decide([away], Budget()).verdict == "proved"


@pytest.mark.parametrize("angle", [2e6, -2e6, -(2.0**20)])
def test_a_pole_of_tan_is_not_overlooked_far_from_zero(angle):
    query = formulas(f"1e-9*tan(x + {angle}) - 1", box=((-2, 0), (2, 0)))
    with suppress(Undefined):
        assert search.decide([query], Budget().within(60)).verdict != "proved"


@pytest.mark.parametrize("text", ["sqrt(abs(y))", "sqrt(2*x)", "sqrt(x^2 + y^2)", "sqrt(x*abs(y))"])
def test_a_square_root_may_touch_zero(text):
    query = formulas(f"{text} - 1.5", box=((0, -1), (1, 1)))
    assert search.decide([query], Budget().within(60)).verdict == "proved"


def test_a_paused_proof_resumes_to_the_same_whole_tree_on_any_threads():
    query = formulas("2*sin(90*x)*cos(70*y) - sin(90*x - 70*y) - sin(90*x + 70*y) - 0.05")
    whole = search.decide([query], Budget(threads=2), record=True)
    paused = search.decide([query], Budget(), record=True, pause=1)
    resumed = search.decide([query], Budget(), record=True, resume=paused.remainders)
    assert (paused.verdict, whole.verdict, resumed.verdict) == ("unknown", "proved", "proved")
    (log,) = whole.proofs[0].trees
    assert (log == CLOSED).sum() == (log & 7 == SPLIT).sum() + 1 == (whole.nodes + 1) / 2
    assert (log == resumed.proofs[0].trees[0]).all()


def tilted_ellipsoid(objective):
    """A thin set of three states, which the walls of the box cut."""
    ellipsoid = "(x/1.5)^2 + 400*(y - 0.9*x)^2 + 400*(z + x - 0.2*y)^2 - 1"
    a, b = "150*(y - 0.9*x)", "100*(z + x - 0.2*y)"
    ripple = f"0.1*(2*sin({a})*cos({b}) - sin({a} + {b}) - sin({a} - {b}))"
    texts = {"f": f"{objective} + {ripple}", "g": ellipsoid}
    box = Box(np.array([-1.4, -1, -1.0]), np.array([1.4, 1, 0.5]))
    return Query(Scope(["x", "y", "z"], [], [], {}).lower(texts), box)


@pytest.mark.parametrize("objective", ["z - 0.501", "y - 1.001", "-0.001 + 0*sqrt(y + 1)"])
def test_a_sheared_search_keeps_to_the_walls(objective):
    query = tilted_ellipsoid(objective)
    decision = search.decide([query], Budget().within(60), record=True)
    assert decision.verdict == "proved"
    assert "sqrt" in objective or decision.proofs[0].basis is not None
    paused = search.decide([query], Budget(), pause=decision.nodes // 2)
    assert search.decide([query], Budget(), resume=paused.remainders).verdict == "proved"


def test_a_sheared_search_finds_a_witness_of_the_query_as_asked():
    query = tilted_ellipsoid("0.001*exp(-(1e3*(x + 0.3))^2) - 0.0009")
    x = search.decide([query], Budget().within(60)).witness.x.astype(float)
    assert query.domain.contains(x) and query.graph(x)[0] > 0 >= query.graph(x)[1]


@pytest.mark.parametrize("seed", range(40))
def test_third_order_terms_are_bounded_in_full(seed):
    """With the lower orders taken away, nothing else can hide a fault in them."""
    rng = np.random.default_rng(seed)

    def line():
        return "({} * x + {} * y + {} * z)".format(*rng.normal(size=3) * (rng.random(3) < 0.7))

    text = " + ".join(f"{line()} * ({line()} * {line()} + {line()}^2)" for _ in range(1 + seed % 3))
    graph = Scope(["x", "y", "z"], [], [], {}).lower({"f": text})
    box = Box(-np.ones(3), np.ones(3))
    assert graph(probes(rng, box, 2000)).max() < walk(graph, box, np.inf, 1).ceiling
