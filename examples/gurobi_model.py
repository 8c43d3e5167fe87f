"""Add the dV chain to a Gurobi model of your own: which push makes V rise fastest?

The model has a state x and a bounded push w, with x' = A x + w. The chain supplies V(x) and its
derivative along x', on the model's own variables.
"""

from pathlib import Path

import gurobipy
import numpy as np

import lyapcert
from lyapcert.core.sets import Box
from lyapcert.encoders.milp.blocks import dv_chain
from lyapcert.encoders.milp.builder import ProgramBuilder
from lyapcert.inputs import load_network

A = np.array([[-5.0, -4.0], [-1.0, -2.0]])
PUSH = 0.5

# Big-M constants need bounds: |x| <= 1, and so |x'| <= speed.
speed = np.abs(A).sum(1) + PUSH
builder = ProgramBuilder()
state = builder.variables(Box(-np.ones(2), np.ones(2)))
velocity = builder.variables(Box(-speed, speed))
network = load_network(Path(__file__).with_name("V.onnx"))
(value,), (change,) = dv_chain(builder, network.graph, state, velocity)
chain = lyapcert.MILP(builder.finish(), {"x": state, "dx": velocity, "V": value, "dV": change})

with gurobipy.Env(params={"OutputFlag": 0}) as env, gurobipy.Model(env=env) as model:
    x = model.addMVar(2, lb=[-1, -1], ub=[0, 1], name="x")
    w = model.addMVar(2, lb=-PUSH, ub=PUSH, name="w")
    handles = chain.add_to(model, x)
    model.addConstr(gurobipy.MVar.fromlist(handles.dx) == A @ x + w)
    model.addConstr(handles.V == 1)
    model.setObjective(handles.dV, gurobipy.GRB.MAXIMIZE)
    model.optimize()
    worst, at, push = handles.dV.X, x.X, w.X

print(f"On the level set V = 1, dV reaches {worst:.3f}, at x = {at.round(3)} with w = {push}.")
