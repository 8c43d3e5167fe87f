import inspect
import pickle
from dataclasses import replace

import control
import numpy as np
import pytest
import torch

import lyapcert
from lyapcert import InputError, Problem
from lyapcert.adapters.problem_file import build_box
from lyapcert.adapters.problem_file.schema import ProblemKeys
from lyapcert.core.builder import affine_graph
from lyapcert.core.network import Network
from lyapcert.encoders.dynamics import closed_loop
from lyapcert.inputs import load_problem

A, B = np.array([[0.5, 1], [0, 0.25]]), np.array([[0.0], [1]])
POLICY = Network(affine_graph(np.array([[-1.0, -2]])))


def test_the_keywords_are_the_keys_of_the_file():
    assert list(inspect.signature(Problem).parameters) == list(ProblemKeys.model_fields)


def test_arrays_tensors_and_columns_are_accepted_and_copied():
    given = A.copy()
    modes = [{"A": given, "c": B}, {"A": torch.tensor(A, requires_grad=True)}, {"A": list(A)}]
    problem = Problem(time="discrete", modes=modes, eps1=np.float32(0.5), steps=np.int64(2))
    given[:] = 0
    assert [mode.A.tolist() for mode in problem.modes] == [A.tolist()] * 3
    assert (problem.modes[0].c.tolist(), problem.eps1, problem.steps) == ([0, 1], 0.5, 2)


@pytest.mark.parametrize("matrix", [A * 1j, A > 0, np.ones((2, 2, 2)), np.ones((2, 3))])
def test_an_array_that_is_no_real_square_matrix_is_refused(matrix):
    with pytest.raises(InputError, match=r"modes\[0\]\.A"):
        Problem(time="discrete", modes=[{"A": matrix}])


def test_a_torch_controller_is_read_as_it_is_now():
    policy = torch.nn.Sequential(torch.nn.Linear(2, 1, bias=False), torch.nn.ReLU())
    torch.nn.init.ones_(policy[0].weight)
    problem = Problem(time="discrete", modes=[{"A": A, "B": B}], controller={"onnx": policy})
    torch.nn.init.zeros_(policy[0].weight)
    assert closed_loop(problem)[0].field([2, 4]).tolist() == [5, 7]


def test_replace_changes_only_the_given_keys_and_validates_again():
    problem = Problem(
        time="discrete",
        modes=[{"A": A, "B": B, "P": [[1, 0]], "q": [2]}, {"A": A, "c": [1, 0]}],
        controller={"onnx": POLICY, "upper": 1},
        region={"lower": -1, "upper": 1},
        avoid=[{"lower": 3}, {"lower": -np.inf}],
        goal={"upper": 1},
        eps1=0.1,
    )
    changed = problem.replace(eps2=0.5, eps1=None)
    assert (changed.eps1, changed.eps2, problem.eps1) == (None, 0.5, 0.1)
    assert repr(changed.replace(eps1=0.1, eps2=None)) == repr(problem)
    with pytest.raises(InputError, match="interior"):
        problem.replace(equilibrium=[2, 0])


def test_a_problem_can_be_sent_to_a_worker_and_copied_by_an_analysis():
    problem = pickle.loads(pickle.dumps(Problem(time="discrete", modes=[{"A": A}])))
    assert replace(load_problem(problem), eps2=0.5).modes[0].A.tolist() == A.tolist()


@pytest.mark.parametrize(("dt", "time"), [(0, "continuous"), (0.1, "discrete"), (True, "discrete")])
def test_a_state_space_gives_the_matrices_and_the_time_domain(dt, time):
    system = control.ss(A, B, np.eye(2), 0, dt)
    free = Problem.from_state_space(system)
    closed = Problem.from_state_space(system, controller={"onnx": POLICY})
    assert free.time == closed.time == time
    assert closed_loop(free)[0].field([2, 4]).tolist() == [5, 1]
    assert closed_loop(closed)[0].field([2, 4]).tolist() == [5, -9]


def test_a_state_space_with_an_unclear_time_domain_is_refused():
    with pytest.raises(InputError, match="dt = None"):
        Problem.from_state_space(control.ss(A, B, np.eye(2), 0, None))
    with pytest.raises(InputError, match="dt = 0"):
        Problem.from_state_space(control.ss(A, B, np.eye(2), 0), time="discrete")
    with pytest.raises(InputError, match=r"control\.ss"):
        Problem.from_state_space(control.tf([1], [1, 1]))


@pytest.mark.parametrize(
    "box",
    [
        {"lower": -1, "upper": [2, 3]},
        ([-1, -1], np.array([2, 3])),
        [-1, torch.tensor([2, 3])],
        np.array([[-1, -1], [2, 3]]),
        lyapcert.Box(-np.ones(2), np.array([2.0, 3])),
    ],
)
def test_every_box_takes_the_same_forms(box):
    keys = {"initial": box, "disturbance": box, "goal": box, "avoid": [box]}
    problem = Problem(time="discrete", modes=[{"A": A}], region=box, **keys)
    for read in (problem.region, problem.initial, problem.disturbance, build_box("box", box, 2)):
        assert (read.lower.tolist(), read.upper.tolist()) == ([-1, -1], [2, 3])
    assert problem.goal.q.tolist() == problem.avoid[0].q.tolist() == [2, 3, 1, 1]
    assert problem.replace(goal=problem.goal).goal.q.tolist() == [2, 3, 1, 1]


def test_two_rows_that_may_be_the_range_of_each_state_are_not_guessed_at():
    with pytest.raises(InputError, match="two corners, or the range of each state"):
        Problem(time="discrete", modes=[{"A": A}], initial=[[0, 1], [2, 3]])
