"""Switched linear systems, and the views of them that synthesis and instability work on."""

import itertools

import numpy as np

import lyapcert
from lyapcert.analyses.synthesis.candidates import ConicSystem, whitened
from lyapcert.analyses.system.centring import centre_flows
from lyapcert.analyses.system.cones import local_system
from lyapcert.encoders.dynamics import closed_loop


def problem(time, matrices, domains=None, **keys):
    """Without `domains`, every mode may act anywhere."""
    modes = [{"A": np.asarray(A, float)} for A in matrices]
    for mode, rows in zip(modes, domains or [], strict=False):
        mode["P"] = np.asarray(rows, float)
    return lyapcert.Problem(time=time, modes=modes, **{"eps1": 0.01, "eps2": 0.01} | keys)


def halves(states):
    """x1 <= 0, then x1 >= 0."""
    return [np.eye(states)[:1], -np.eye(states)[:1]]


def quadrants(states):
    """The signs of (x1, x2) are (-, -), (-, +), (+, -) and (+, +)."""
    return [np.diag(signs) @ np.eye(states)[:2] for signs in itertools.product((1, -1), repeat=2)]


def rotation(angle):
    return np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


def contracting(time, states, seed, guarded=True):
    """Four random modes under which one skewed ellipsoid's norm decays at the rate 0.3."""
    rng = np.random.default_rng(seed)
    skew = np.eye(states) + 0.3 * rng.normal(size=(states, states))
    draws = rng.normal(size=(4, states, states))
    matrices = 0.7 * draws / np.linalg.norm(draws, 2, axis=(1, 2), keepdims=True)
    matrices -= (time == "continuous") * np.eye(states)
    matrices = np.linalg.inv(skew) @ matrices @ skew
    return problem(time, matrices, quadrants(states) if guarded else None)


def localised(problem):
    return local_system(centre_flows(problem)[0], problem.equilibrium)


def system(problem):
    return whitened(ConicSystem(problem, localised(problem).cones, (), np.eye(problem.states)))


def sampled_rate(problem, lyapunov, count=20_000):
    """The least -dV / V at random states, by differences of V's values alone."""
    rng, rate = np.random.default_rng(1), np.inf
    states = rng.normal(size=(count, problem.states))
    if problem.region is not None:
        states = problem.region.sample(rng, count)
    for flow in closed_loop(problem):
        x = states[(flow.guard(states) <= 0).all(1)]
        step = 1.0 if problem.discrete else 1e-7
        moved = flow.field(x) if problem.discrete else x + step * flow.field(x)
        rate = min(rate, ((1 - lyapunov(moved) / lyapunov(x)) / step).min(initial=np.inf))
    return rate
