"""Training until a given claim is proved: one sublevel set, or both conditions on the whole region.

This serves `finetune` and `synthesize` where their shortest steps on linear pieces do not apply.
The first rounds are short and slow, so that a network that nearly holds changes little.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lyapcert.adapters.onnx.writer import as_written
from lyapcert.analyses.system.basin import Basin, Envelope
from lyapcert.analyses.training.cegis import Trained
from lyapcert.analyses.training.constraints import kinks_through, with_kinks_moved_to
from lyapcert.analyses.training.design import tensor_scales
from lyapcert.analyses.training.growth.networks import (
    Model,
    lyapunov_model,
    round_frame,
    written_controller,
    written_lyapunov,
)
from lyapcert.analyses.training.growth.start import starting_loop
from lyapcert.analyses.training.growth.trainer import Schedule, Trainer
from lyapcert.analyses.verification.analysis import verify
from lyapcert.analyses.verification.obligations import required_region
from lyapcert.analyses.verification.sampling import Outline
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.result import Verdict
from lyapcert.core.sets import Box
from lyapcert.encoders.conditions.lyapunov import vanishing_at

_ROUNDS = [
    Schedule(steps, pace, (30.0, 300.0), margin, decay=0.03, grows=False)
    for steps, pace, margin in [
        (100, 1e-4, 0.003),
        (200, 3e-4, 0.003),
        (400, 1e-3, 0.01),
        (800, 3e-3, 0.01),
        (1500, 5e-3, 0.02),
        (3000, 1e-2, 0.02),
        (6000, 1e-2, 0.02),
    ]
]
_FROM_SCRATCH = 4
"""The round at which a new network starts."""
_WIDTHS = (24, 24)
_KINKS_PER_STATE = 3
_SAMPLES = 20_000
_GENERATIONS = 100
_CORRECTIONS = 3
"""How often a round is repeated for a counterexample that only the verifier found."""


def needs_descent(problem: Problem, level: float | None, *networks: Network) -> bool:
    """Whether the claim is beyond the methods for both conditions on linear pieces."""
    smooth = any(network.graph.smooth for network in (*networks, *problem.networks))
    return smooth or problem.uncertain or level is not None


def train_to_proof(
    problem: Problem,
    network: Network | None,
    budget: Budget,
    *,
    level: float | None = None,
    seed: int = 0,
    tune_controller: bool = False,
    widths: Sequence[int] | None = None,
) -> Trained:
    """Train `network`, or a new tanh network, until `verify` proves it at `level`."""
    region, x = required_region(problem, problem.region), problem.equilibrium
    rng, start = (
        np.random.default_rng(seed),
        starting_loop(problem, region, budget, tune_controller),
    )
    loop, rng = start.problem, np.random.default_rng(seed)
    controller = (
        as_written(loop.controller.network) if tune_controller and loop.controller else None
    )
    if network is not None:
        answer = verify(loop.with_controller(controller), network, budget, level=level)
        if answer.verdict == Verdict.PROVED or budget.expired:
            proof = answer if answer.verdict == Verdict.PROVED else None
            return Trained(network, controller, proof, 0.0 if proof else math.inf)
        if not (tensor_scales(network).any() or tune_controller):
            raise InputError(f"{network.name} is not proved, and has no weight that can change.")
    claimed = _claimed_states(network, x, region, level, rng)
    frame = round_frame(claimed.inside, x)
    if network is None:
        P, offsets = frame.T @ frame if start.P is None else start.P, claimed.inside - x
        model = lyapunov_model(
            P / np.median((offsets @ P * offsets).sum(1)), x, frame, widths or _WIDTHS, rng
        )
    else:
        model = Model.given_lyapunov(_with_a_corner(network, x), x)
    policy = start.controller(frame, rng) if tune_controller else None
    trainer = Trainer(
        loop,
        start.linear,
        claimed,
        model,
        rng,
        level=level or math.inf,
        controller=policy,
        floor=start.floor,
    )
    if network is not None and answer.counterexample is not None:
        trainer.add(answer.counterexample)
    for schedule in _ROUNDS[_FROM_SCRATCH if network is None else 0 :]:
        for _ in range(_CORRECTIONS):
            trainer.run(
                schedule,
                budget,
                lambda done: budget.progress(f"training, {done:.0%} of this round"),
            )
            holds = trainer.attacked_level(_GENERATIONS, budget) >= (level or math.inf)
            model, policy = trainer.models
            trained = Trained(
                written_lyapunov(loop, model, claimed.inside)[0],
                written_controller(loop, policy) if policy else None,
                None,
                trainer.worst_violation,
            )
            if budget.expired or not holds:
                break
            answer = verify(
                loop.with_controller(trained.controller), trained.network, budget, level=level
            )
            if answer.verdict == Verdict.PROVED:
                return replace(trained, verification=answer)
            if answer.counterexample is None:
                break
            trainer.add(answer.counterexample)
        if budget.expired:
            break
    return trained


def _with_a_corner(network: Network, x: np.ndarray) -> Network:
    """Give a piecewise linear V enough kinks at `x` to have its minimum there."""
    if network.graph.smooth or len(kinks_through(network, x)) >= len(x):
        return network
    return with_kinks_moved_to(network, x, tensor_scales(network), _KINKS_PER_STATE * len(x))


def _claimed_states(
    network: Network | None,
    x: np.ndarray,
    region: Box,
    level: float | None,
    rng: np.random.Generator,
) -> Basin:
    """Return samples of the set that the claim is about, which training keeps large."""
    states = region.sample(rng, _SAMPLES)
    if network is None or level is None:
        return Basin(Envelope.around(states, region), states, states[:0], region.volume)
    lyapunov = vanishing_at(network.graph, x)
    edge = Outline.of(lyapunov, x, region, level).edge
    envelope = Envelope.around(edge, region)
    states, volume = envelope.sample(rng, _SAMPLES)
    inside = lyapunov(states)[:, 0] <= level
    return Basin(envelope, np.vstack([states[inside], edge]), states[:0], volume * inside.mean())
