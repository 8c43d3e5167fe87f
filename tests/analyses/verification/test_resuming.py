import itertools
import threading
from functools import partial

import numpy as np
import pytest

import lyapcert
from lyapcert.adapters.checkpoint_file import read_checkpoint
from lyapcert.adapters.formulas import Scope
from lyapcert.analyses.verification.analysis import verify
from lyapcert.analyses.verification.resuming import Checkpoint
from lyapcert.core.budget import Budget
from lyapcert.core.query import Query
from lyapcert.core.sets import Box
from lyapcert.engines import search
from lyapcert.engines.search.walks import CLOSED, OPEN, SPLIT, STALLED
from lyapcert.inputs import load_lyapunov, load_network
from tests.support.searches import long_proof


def stopped_after(walks):
    interrupt, count = threading.Event(), itertools.count(1)
    return Budget(progress=lambda _: next(count) < walks or interrupt.set(), interrupt=interrupt)


@pytest.mark.parametrize("record", [False, True])
def test_stopped_runs_add_up_to_the_whole_proof(tmp_path, record):
    (problem, model), path = long_proof(), tmp_path / "search.checkpoint"
    network, runs = load_network(model), []
    whole = verify(problem, network, Budget(), engine=partial(search.decide, record=record))
    while not runs or runs[-1].verdict == "unknown":
        runs.append(verify(problem, network, stopped_after(3), engine=Checkpoint(path, record)))
    assert len(runs) > 2 and runs[-1].verdict == whole.verdict == "proved"
    assert sum(run.nodes for run in runs) == whole.nodes
    assert len(runs[-1].proofs) == len(whole.proofs)
    for (_, resumed), (_, direct) in zip(runs[-1].proofs, whole.proofs, strict=True):
        for tree, expected in zip(resumed.trees, direct.trees, strict=True):
            kinds = np.bincount(tree & 7, minlength=6)
            assert kinds[OPEN] == 0 and kinds[CLOSED] + kinds[STALLED] == kinds[SPLIT] + 1
            assert np.array_equal(tree, expected)


def test_a_refutation_is_replayed_and_not_searched_for_again(tmp_path):
    bump = Scope(["x"], [], [], {}).lower({"f": "exp(-1e8*(x - 0.7)^2) - 0.5"})
    query, path = Query(bump, Box(np.zeros(1), np.ones(1))), tmp_path / "search.checkpoint"
    first = (engine := Checkpoint(path))([query], Budget())
    engine([], Budget(deadline=0.0))
    again = Checkpoint(path)([query], Budget())
    assert first.nodes > 0 == again.nodes and again.witness.x == first.witness.x


def test_a_stopped_smooth_proof_is_taken_up(tmp_path):
    names, path, runs = ["a", "b", "c", "d", "e", "f"], tmp_path / "search.checkpoint", []
    pairs = zip(names, [*names[1:], "a"], strict=True)
    dynamics = {x: f"-{x} + 0.9*sin(3*{y})*cos({x}*{y})/3" for x, y in pairs}
    keys = {"dynamics": dynamics, "region": {"lower": -2, "upper": 2}, "eps1": 0.1, "eps2": 0.19}
    problem = lyapcert.Problem(time="continuous", **keys).plain
    network = load_lyapunov(np.eye(6), problem)
    whole = verify(problem, network, Budget(threads=2), level=12)
    while not runs or runs[-1].verdict == "unknown":
        runs.append(verify(problem, network, stopped_after(2), level=12, engine=Checkpoint(path)))
    assert len(runs) > 1 and runs[-1].verdict == whole.verdict == "proved"
    assert runs[-1].nodes < whole.nodes


def test_the_checkpoint_of_another_problem_is_not_used(tmp_path):
    (problem, model), path = long_proof(), tmp_path / "search.checkpoint"
    engine = Checkpoint(path)
    assert verify(problem, load_network(model), Budget(), engine=engine).verdict == "proved"
    verify(problem, load_network(model), Budget().within(0), engine=engine)
    assert lyapcert.verify(problem, model, checkpoint=path).nodes == 0
    assert lyapcert.verify(problem.replace(eps2=0.3), model, checkpoint=path).verdict == "refuted"


def test_a_damaged_checkpoint_is_refused_or_reads_the_same(tmp_path):
    (problem, model), path = long_proof(), tmp_path / "search.checkpoint"
    verify(problem, load_network(model), stopped_after(5), engine=Checkpoint(path))
    data, arrays = path.read_bytes(), read_checkpoint(path)
    for place in np.random.default_rng(0).integers(len(data), size=60):
        path.write_bytes(data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :])
        try:
            damaged = read_checkpoint(path)
        except lyapcert.InputError as error:
            assert "not a checkpoint" in str(error)
        else:
            assert all(np.array_equal(array, arrays[name]) for name, array in damaged.items())


def test_only_a_stopped_run_says_where_its_work_is(tmp_path):
    (problem, model), path = long_proof(), tmp_path / "search.checkpoint"
    stopped = lyapcert.verify(problem, model, checkpoint=path, timeout=1e-9)
    assert stopped.verdict == "unknown" and path.exists() and f"saved in {path}" in str(stopped)
    finished = lyapcert.verify(problem, model, checkpoint=path)
    assert finished.verdict == "proved" and finished.advice is None


def test_a_file_that_is_no_checkpoint_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(lyapcert.InputError, match=r"notes\.txt is not a checkpoint"):
        lyapcert.verify(*long_proof(), checkpoint=tmp_path / "notes.txt", timeout=1e-3)
    assert (tmp_path / "notes.txt").read_text() == "mine"
