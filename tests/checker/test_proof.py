from dataclasses import replace

import numpy as np
import pytest

import lyapcert
from lyapcert.checker import Unfinished, check_proof
from lyapcert.core.budget import Budget
from lyapcert.core.certificate import Certificate, ConeHint, Slab, Step, Sublevel
from lyapcert.core.rational import round_down
from lyapcert.core.sets import Box
from lyapcert.inputs import load_network
from tests.support.certificates import (
    CENTRE,
    at_level,
    certified,
    forged,
    random_words,
    rejection,
    saturated,
    slivers,
    small_steps,
    switched,
    tree,
    with_cover,
    word,
    written,
)
from tests.support.enumeration import largest_constants
from tests.support.models import mlp_model, norm_model

TIMES = ["discrete", "continuous"]
LEAF = tree(Step.BOUND)
L1 = norm_model(np.eye(2))


def above(value):
    return float(np.nextafter(value, np.inf))


def linear(time, *modes, **keys):
    return lyapcert.Problem(time=time, modes=list(modes), **keys)


@pytest.mark.parametrize("seed", range(8))
def test_any_trees_prove_the_largest_constants_and_not_the_next_float(seed):
    rng, time, size = np.random.default_rng(seed), TIMES[seed % 2], 2 + (seed == 3)
    rows = np.eye(size) + 0.2 * rng.normal(size=(size, size))
    mixing = np.vstack([np.ones(2 * size), 0.1 * rng.normal(size=2 * size)])
    weights = [np.vstack([rows, -rows]) * 10.0 ** rng.integers(-30, 30), mixing, np.ones((1, 2))]
    wall = rng.normal(size=(1, size))
    matrices = 0.1 * rng.normal(size=(2, size, size)) - (time == "continuous") * np.eye(size)
    modes = list(zip(matrices, (wall, -wall), strict=True))
    eps1, eps2 = map(round_down, largest_constants(weights, 0.25, modes, time == "discrete"))
    assert min(eps1, eps2) > 0
    problem = linear(time, *({"A": A, "P": P} for A, P in modes))
    model = load_network(mlp_model(weights, activation="LeakyRelu", slope=0.25))
    leaves = rng.choice([Step.BOUND, Step.ENUMERATE], 2 * size)
    faces = tuple(tree(*random_words(rng, size - 1, leaf)) for leaf in leaves)
    for cone in (None, ConeHint(rng.normal(size=(size, size)), faces)):
        secant = seed % 4 == 0
        assert rejection(problem, model, forged(problem, eps1, eps2, cone, secant)) is None
        for constants, condition in (
            ((above(eps1), eps2), "positivity"),
            ((eps1, above(eps2)), "decrease"),
        ):
            fault = rejection(problem, model, forged(problem, *constants, cone, secant))
            assert fault.startswith(condition)


@pytest.mark.parametrize(
    "case",
    [
        *(switched(time) for time in TIMES),
        *(saturated(time) for time in TIMES),
    ],
)
def test_the_searchs_trees_hold_at_the_best_rate_and_fail_just_above_it(case):
    result, certificate = certified(*case, best_rate=True)
    assert certificate.eps2 == result.rate.lower > case[0].eps2
    assert rejection(*case, certificate) is None
    assert "decrease" in rejection(*case, replace(certificate, eps2=result.rate.upper))


@pytest.mark.parametrize("region", [None, {"lower": -1, "upper": 2}])
def test_small_steps_close_on_secants_without_more_splits(region):
    problem, model = small_steps(region=region)
    _, certificate = certified(problem, model)
    assert certificate.covers[1].secant
    checked = check_proof(problem, load_network(model), certificate, Budget())
    assert checked.refined <= checked.leaves // 8
    assert "decrease" in rejection(problem, model, replace(certificate, eps2=0.001))


@pytest.mark.parametrize("cone", [None, ConeHint(np.eye(2), (LEAF,) * 4)])
class TestTraps:
    def test_a_tie_holds(self, cone):
        problem = linear("discrete", {"A": [[0, 0.5], [-0.5, 0]]})
        assert rejection(problem, L1, forged(problem, 1.0, 0.5, cone)) is None

    def test_sliding_along_a_kink_counts(self, cone):
        left = {"A": [[-1, 0], [0, -1]], "P": [[1, 0]]}
        right = {"A": [[-9, -2], [0, 1]], "P": [[-1, 0], [0, -1]]}
        rest = {"A": [[-1, 0], [0, -1]], "P": [[0, 1]]}
        problem = linear("continuous", left, right, rest)
        assert "mode 1" in rejection(problem, L1, forged(problem, 0.5, 0.01, cone))

    def test_a_mode_on_a_line_counts(self, cone):
        flat = {"A": 2 * np.eye(2), "P": [[1, -3], [-1, 3]]}
        problem = linear("discrete", {"A": 0.5 * np.eye(2)}, flat)
        assert "mode 1" in rejection(problem, L1, forged(problem, 0.5, 0.1, cone))

    def test_slopes_that_never_occur_together_do_not_count(self, cone):
        both = np.vstack([np.eye(2), -np.eye(2)])
        rows = np.array([[1, 1], [0, 0.125]]) @ both.T
        model = mlp_model([both, np.vstack([rows, -rows]), np.ones((1, 4))])
        problem = linear("continuous", {"A": -np.eye(2) + [[0, 0.01], [0, 0]]})
        assert rejection(problem, model, forged(problem, 0.01, 0.9, cone)) is None

    def test_a_thin_gap_between_modes_is_found(self, cone):
        half = 0.5 * np.eye(2)
        problem = linear("discrete", {"A": half, "P": [[1, 0]]}, {"A": half, "P": [[-1, 1e-300]]})
        assert "do not cover" in rejection(problem, L1, forged(problem, 0.5, 0.1, cone))


def test_a_piece_outside_the_region_counts_where_it_touches():
    """V turns down at the wall x = 1, where its outer slope makes V rise along x' = -x."""
    model = mlp_model([[[1], [-1], [1]], [[1, 1, -2]]], [[0, 0, -1], None])
    for upper, holds in ((np.nextafter(1, 0), True), (1, False)):
        problem = linear("continuous", {"A": [[-1]]}, region={"lower": [-0.5], "upper": [upper]})
        certificate = forged(problem, 0.5, 0.5)
        for index in range(2):
            slab = Box(np.array([0.5]), np.array([float(upper)]))
            certificate = with_cover(certificate, index, slabs=(Slab(slab, LEAF),))
        assert (rejection(problem, model, certificate) is None) == holds


@pytest.mark.parametrize(
    ("words", "fault"),
    [
        ([], "lacks a leaf"),
        ([word(Step.SPLIT, 1), Step.BOUND], "lacks a leaf"),
        ([word(Step.CLIP, 1, 1, 15)], "lacks a leaf"),
        ([Step.BOUND, Step.BOUND], "after its last leaf"),
        ([7], "unknown step"),
        ([word(Step.SPLIT, 2), Step.BOUND, Step.BOUND], "axis"),
        ([word(Step.SPLIT, 0), Step.BOUND, Step.BOUND], "axis"),
        ([word(Step.SPLIT, 1)] * 5000 + [Step.BOUND] * 5001, "deep"),
    ],
)
def test_a_malformed_tree_is_rejected(words, fault):
    problem, model = switched()
    cone = ConeHint(np.eye(2), (LEAF, LEAF, LEAF, tree(*words)))
    assert fault in rejection(problem, model, forged(problem, 0.5, 0.1, cone))


@pytest.mark.parametrize(
    ("cone", "fault"),
    [
        (ConeHint(np.ones((2, 2)), (LEAF,) * 4), "singular"),
        (ConeHint(np.eye(2), (LEAF,) * 3), "wrong size"),
        (ConeHint(np.eye(3), (LEAF,) * 4), "wrong size"),
    ],
)
def test_a_cone_must_span_every_direction(cone, fault):
    problem, model = switched()
    assert fault in rejection(problem, model, with_cover(forged(problem, 0.5, 0.1), 2, cone=cone))


def test_a_condition_without_hints_is_still_checked():
    problem, model = switched()
    bare = replace(forged(problem, 0.5, 0.1), covers=())
    assert rejection(problem, model, bare) is None
    assert "decrease" in rejection(problem, model, replace(bare, eps2=0.4))


def test_the_constants_may_not_be_weaker_than_the_problems():
    problem, model = switched()
    assert "eps1" in rejection(problem, model, forged(problem, 0.4, 0.1))
    assert "eps2" in rejection(problem, model, forged(problem, 0.5, 0.09))


def test_what_the_slabs_leave_is_checked_too():
    case = saturated(reach=8)
    certificate = replace(certified(*saturated())[1], sublevel=None)
    assert "open" in rejection(*case, certificate)
    assert "decrease" in rejection(*case, replace(certificate, covers=()))
    case, slabs = saturated(), certificate.covers[1].slabs
    box, first, others = slabs[0].box, slabs[0].tree, slabs[1:]
    narrower = Box(box.lower, np.nextafter(box.upper, -np.inf))
    for kept in (slabs, slabs[:1], ()):
        assert rejection(*case, with_cover(certificate, 1, slabs=kept)) is None
    for changed, fault in (
        (slabs[1:], "leave part of the domain open"),
        ((Slab(narrower, first), *others), "leave part of the domain open"),
        ((Slab(Box(box.lower[:1], box.upper[:1]), first),), "wrong size"),
    ):
        assert fault in rejection(*case, with_cover(certificate, 1, slabs=changed))
    assert "outside" in rejection(case[0].replace(region=None), case[1], certificate)


def test_the_cone_ends_at_a_kink_that_reads_other_kinks():
    """V = |x| - 3 relu(|x| - 1)."""
    model = mlp_model([[[1], [-1]], [[1, 1], [1, 1]], [[1, -3]]], [None, [0, -1], None])
    for reach, holds in ((0.25, True), (2, False)):
        problem = linear("discrete", {"A": [[0.5]]}, region={"lower": [-reach], "upper": [reach]})
        assert (rejection(problem, model, forged(problem, 1.0, 0.5)) is None) == holds


@pytest.mark.parametrize(
    ("lower", "upper", "holds"),
    [(-1.0, 0.5, True), (-above(1), 0.5, False), (-1.0, above(0.5), False)],
)
def test_each_limit_of_a_controller_counts(lower, upper, holds):
    controller = {"onnx": mlp_model([[[-1.5]]]), "lower": [-0.75], "upper": [1.5]}
    keys = {"controller": controller, "region": {"lower": [lower], "upper": [upper]}}
    problem = linear("discrete", {"A": [[2]], "B": [[1]]}, **keys)
    slabs = tuple(Slab(Box(*np.array([ends]).T), LEAF) for ends in ((lower, -0.25), (0.25, upper)))
    certificate = with_cover(forged(problem, 1.0, 0.5), 1, slabs=slabs)
    assert (rejection(problem, norm_model([[1]]), certificate) is None) == holds


@pytest.mark.parametrize(("gain", "holds"), [(0.25, True), (0.75, False)])
def test_a_mode_away_from_the_equilibrium_counts(gain, holds):
    far = {"A": [[gain]], "c": [0.25], "P": [[-1]], "q": [-1]}
    problem = linear("discrete", {"A": [[0.5]]}, far, region={"lower": [-2], "upper": [2]})
    assert (rejection(problem, norm_model([[1]]), forged(problem, 1.0, 0.5)) is None) == holds


@pytest.mark.parametrize("case", [saturated(), saturated("continuous"), slivers()])
def test_the_radius_and_the_level_are_derived_from_the_stored_numbers(case, tmp_path):
    result, certificate = written(lyapcert.verify, *case, tmp_path)
    checked = check_proof(case[0], load_network(case[1]), certificate, Budget())
    assert checked.residual == pytest.approx(result.residual) == max(certificate.misses)
    assert (checked.radius, certificate.sublevel.level) == (result.radius, result.level)
    assert "end only within" in rejection(*case, replace(certificate, radius=result.radius / 2))
    assert "not small" in rejection(*case, replace(certificate, radius=0.1))
    assert "stay under" in rejection(*case, at_level(certificate, result.radius / 4))


def test_the_level_is_that_of_the_stored_function():
    """As stored, V = |x + 1/1024| - 1/1024 is under the level a little further to the left."""
    problem = linear("discrete", {"A": [[-0.5]]}, region={"lower": [-4], "upper": [1]})
    model = mlp_model([[[1], [-1]], [[1, 1]]], [[2.0**-10, -(2.0**-10)], None])
    certificate = replace(forged(problem, 1.0, 0.5), misses=frozenset({2.0**-10}))
    for level, holds in ((1.99, True), (1.999, False)):
        claim = replace(certificate, sublevel=Sublevel(problem.region, level))
        assert (rejection(problem, model, claim) is None) == holds


def test_a_drift_cannot_be_passed_off_as_rounding():
    problem = linear("discrete", {"A": [[0.999]], "c": [0.002]}, region={"lower": -1, "upper": 1})
    certificate = replace(forged(problem, 0.5, 0.0005), misses=frozenset({0.002}))
    assert "end only within" in rejection(problem, norm_model([[1]]), certificate)


@pytest.mark.parametrize("time", TIMES)
def test_a_region_of_attraction_holds_at_its_level_and_not_above(time, tmp_path):
    case = saturated(time, 8)
    result, certificate = written(lyapcert.attraction, *case, tmp_path)
    assert rejection(*case, certificate) is None
    assert rejection(*case, at_level(certificate, 1.05 * result.upper)).startswith("decrease")
    assert rejection(*case, replace(certificate, throughout=True)).startswith("decrease")
    for shift, fault in ((-0.5, "outside the region"), (8.1, "leaves out the equilibrium")):
        box = Box(CENTRE - 8 + shift, result.box.upper)
        assert fault in rejection(*case, replace(certificate, sublevel=Sublevel(box, result.level)))


@pytest.mark.parametrize(
    ("time", "matrix", "limit"),
    [("discrete", [[0, 0], [0.5, 0]], 2.0), ("continuous", [[-1, 0], [0.5, -1]], 3.0)],
)
def test_a_set_may_touch_a_wall_until_a_state_leaves(time, matrix, limit):
    problem = linear(time, {"A": matrix}, region={"lower": [-4, -1], "upper": [4, 1]})
    for level, holds in ((limit, True), (above(limit), False)):
        claim = replace(forged(problem, 0.5, 0.25), sublevel=Sublevel(problem.region, level))
        assert (rejection(problem, L1, claim) is None) == holds


def test_a_switched_flow_may_not_run_along_a_wall():
    modes = ({"A": [[-1, 0], [0.5, -1]], "P": [[side, 0]]} for side in (1, -1))
    problem = linear("continuous", *modes, region={"lower": [-4, -1], "upper": [4, 1]})
    claim = replace(forged(problem, 0.5, 0.25), sublevel=Sublevel(problem.region, 3.0))
    assert rejection(problem, L1, claim).startswith("invariance")
    assert rejection(problem, L1, at_level(claim, 2.999)) is None


def test_modes_are_widened_only_as_far_as_stated(tmp_path):
    modes = ({"A": 0.5 * np.eye(2), "P": [row]} for row in ([1, 0.3], [-1, -above(0.3)]))
    problem = linear("discrete", *modes, eps1=0.5, eps2=0.25)
    _, certificate = written(lyapcert.verify, problem, L1, tmp_path)
    assert rejection(problem, L1, certificate) is None
    for widening in (0.0, 1e-20):
        assert "do not cover" in rejection(problem, L1, replace(certificate, widening=widening))


def test_an_expired_budget_gives_no_answer():
    problem, model = switched()
    with pytest.raises(Unfinished):
        check_proof(problem, load_network(model), forged(problem, 0.5, 0.1), Budget(deadline=0))


def test_an_eps2_above_one_cannot_lift_a_negative_v_over_the_level():
    # V is -1 at x = -0.8, which jumps to x = 0.5, where V is 0.5 and so above the level.
    boxes = {"region": {"lower": -1, "upper": 1}, "disturbance": {"lower": -0.01, "upper": 0.01}}
    dynamics = {"x": "clip(-10*x - 6, 0, 0.5)"}
    problem = lyapcert.Problem(time="discrete", dynamics=dynamics, **boxes)
    network, sublevel = "max(min(abs(x), 100*x + 50), -1)", Sublevel(problem.region, 0.05)
    certificate = Certificate("", "", None, 2.0, sublevel, None, (), floor=0.02)
    assert rejection(problem, network, certificate) == "its eps2 is above 1"
