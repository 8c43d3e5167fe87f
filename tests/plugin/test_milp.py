import runpy

import highspy
import numpy as np
import onnxruntime
import pytest

import lyapcert
from tests.support.programs import SOLVERS, halves, needs_gurobi, norm_network

V = norm_network([[1, 0.3], [-0.2, 1], [1, 1]])
PROBLEM = halves(np.random.default_rng(0), "continuous")
STATE = np.array([0.6, -0.3])
FIELD = PROBLEM.modes[1].A @ STATE
SLOPE = (V.graph(STATE + 1e-6 * FIELD) - V.graph(STATE))[0] / 1e-6


@pytest.fixture(scope="module")
def milp():
    return lyapcert.encode(PROBLEM, V, "decrease")


def quiet_highs():
    model = highspy.Highs()
    model.silent()
    return model


def test_a_highs_model_gets_handles_on_its_own_state(milp):
    model = quiet_highs()
    x = model.addVariables(2, lb=STATE.tolist(), ub=STATE.tolist())
    handles = milp.add_to(model, x)
    model.maximize(handles.dV)
    assert model.vals(handles.x_next) == pytest.approx(FIELD)
    assert model.vals([handles.V, handles.dV]) == pytest.approx([V.graph(STATE)[0], SLOPE])


@needs_gurobi
@pytest.mark.parametrize("kind", ["matrix", "dictionary", "expressions", "numbers"])
def test_a_gurobi_model_keeps_its_objective_and_gets_handles(milp, kind):
    import gurobipy

    with gurobipy.Env(params={"OutputFlag": 0}) as env, gurobipy.Model(env=env) as model:
        own = model.addVar(ub=7)
        model.setObjective(own, gurobipy.GRB.MAXIMIZE)
        x = {
            "matrix": model.addMVar(2, lb=STATE, ub=STATE),
            "dictionary": model.addVars(2, lb=STATE, ub=STATE),
            "expressions": [own * value / 7 for value in STATE],
            "numbers": STATE,
        }[kind]
        handles = milp.add_to(model, x)
        model.optimize()
        assert model.ObjVal == pytest.approx(7)
        assert [variable.X for variable in handles.x_next] == pytest.approx(FIELD)
        found = handles.V.X, handles.dV.X
        assert found == pytest.approx((V.graph(STATE)[0], SLOPE))


def test_a_wrong_model_or_state_is_refused_before_anything_is_added(milp):
    model = quiet_highs()
    with pytest.raises(lyapcert.InputError, match="3 entries"):
        milp.add_to(model, [0, 0, 0])
    with pytest.raises(lyapcert.InputError, match=r"highspy\.Highs, not str"):
        milp.add_to("model")
    assert model.getNumCol() == 0


@pytest.mark.parametrize("reader", SOLVERS)
@pytest.mark.parametrize("suffix", ["mps", "lp"])
def test_a_written_file_has_the_same_optimum_in_either_solver(reader, suffix, tmp_path):
    milp, path = (
        lyapcert.encode(PROBLEM, V, "decrease", domain="boundary"),
        tmp_path / f"a.{suffix}",
    )
    milp.write(path)
    if reader == "highs":
        model = quiet_highs()
        model.readModel(str(path))
        model.run()
        value = model.getObjectiveValue()
    else:
        import gurobipy

        with gurobipy.Env(params={"OutputFlag": 0}) as env, gurobipy.read(str(path), env) as model:
            model.optimize()
            value = model.getVarByName("violation").X
    solved = milp.solve(reader)
    assert value == pytest.approx(solved.value, rel=1e-4)
    assert np.abs(solved.at.x).max() == pytest.approx(1)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("route", ["model", "mps", "lp"])
@pytest.mark.parametrize("scale", [1e8, 1e10, 1e15])
def test_a_huge_v_keeps_its_optimum_under_a_solvers_defaults(solver, route, scale, tmp_path):
    problem = lyapcert.Problem(time="discrete", modes=[{"A": [[0.5, 0.9], [0, 0.5]]}], eps2=0.1)
    milp = lyapcert.encode(problem, norm_network(np.eye(2), scale), "decrease")
    path = tmp_path / f"a.{route}"
    if route != "model":
        milp.write(path)
    if solver == "highs":
        model = quiet_highs()
        if route == "model":
            model.maximize(milp.add_to(model).violation)
        else:
            model.readModel(str(path))
            model.run()
        value = model.getObjectiveValue()
    else:
        import gurobipy

        env = gurobipy.Env(params={"OutputFlag": 0})
        model = gurobipy.Model(env=env) if route == "model" else gurobipy.read(str(path), env)
        if route == "model":
            model.setObjective(milp.add_to(model).violation, gurobipy.GRB.MAXIMIZE)
        model.optimize()
        value = model.ObjVal
    assert value == pytest.approx((1.4 - 0.9) * scale, rel=1e-4)  # At x = (0, 1).


def test_coefficients_that_a_solver_would_drop_are_refused():
    with pytest.raises(lyapcert.InputError, match="Scale the states and V"):
        lyapcert.encode(PROBLEM, norm_network(np.eye(2), 1e30), "decrease").render("mps")
    model = quiet_highs()
    model.setOptionValue("small_matrix_value", 0.1)
    with pytest.raises(lyapcert.InputError, match="small_matrix_value"):
        lyapcert.encode(PROBLEM, V, "decrease").add_to(model)


def test_another_suffix_is_refused(milp, tmp_path):
    with pytest.raises(lyapcert.InputError, match=r"\.mps or \.lp"):
        milp.write(tmp_path / "a.txt")


@needs_gurobi
def test_the_gurobi_example_finds_the_worst_push(pytestconfig):
    examples = pytestconfig.rootpath / "examples"
    found = runpy.run_path(examples / "gurobi_model.py")
    session = onnxruntime.InferenceSession(examples / "V.onnx")

    def value(x):
        return session.run(None, {"x": x.astype("float32")})[0]

    angles = np.linspace(0.5 * np.pi, 1.5 * np.pi, 2001)
    x = np.column_stack([np.cos(angles), np.sin(angles)])
    x = x / value(x)
    x = x[np.abs(x).max(1) <= 1]
    pushes = found["PUSH"] * np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])
    slopes = [(value(x + 1e-3 * (x @ found["A"].T + w)) - value(x)).max() / 1e-3 for w in pushes]
    assert found["worst"] == pytest.approx(max(slopes), abs=0.02)
