"""What a loop does next to x* in place of converging, where that can be proved."""

from dataclasses import replace

import numpy as np
from scipy import linalg

from lyapcert.analyses.local.derivatives import Derivatives, Interval
from lyapcert.analyses.local.sectors import always_negative
from lyapcert.analyses.system.equilibria import enclosure, other_equilibrium
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.intervals import intersection, output_range
from lyapcert.core.problem import Problem
from lyapcert.core.sets import Box
from lyapcert.encoders.dynamics import closed_loop

_MARGINAL = 1e-7
"""Growth under this share of the largest eigenvalue may be an effect of rounding."""
_SHIFT = 0.37
"""The share of the fastest growth that is proved. An odd one keeps Lyapunov's equation regular."""


@np.errstate(all="ignore")
def instability(problem: Problem) -> float | None:
    """Return the linearisation's fastest growth, if Chetaev's theorem shows that x* is unstable.

    That is a factor a step, or an exponent. The proof is a quadratic U, positive somewhere, that
    grows at a part of that rate under every Jacobian next to the stored loop's equilibrium.
    """
    x, discrete, identity = problem.equilibrium, problem.discrete, np.eye(problem.states)
    if (rest := enclosure(problem, x)) is None:
        return None
    reach = 2 * (rest.radius + np.spacing(np.abs(x)))
    box = Box(*Interval(x, reach).ends)
    acting = [flow for flow in closed_loop(problem) if flow.may_act_in(box)]
    if len(acting) != 1 or (output_range(acting[0].guard, box).upper > 0).any():
        return None
    jacobian = Derivatives(acting[0].field, Interval.exact(x), reach[None]).jacobian[0]
    if not np.isfinite(jacobian.size).all():
        return None
    # Powers of two even out the states' units, which changes neither the poles nor the theorem.
    _, (units, _) = linalg.matrix_balance(jacobian.mid, permute=False, separate=True)
    jacobian = jacobian * Interval.exact(units / units[:, None])
    poles = np.linalg.eigvals(jacobian.mid)
    growth = float(np.abs(poles).max() if discrete else poles.real.max())
    rate = discrete + _SHIFT * (growth - discrete)
    if not growth - discrete > _MARGINAL * np.abs(poles).max():
        return None
    if discrete:
        shifted = jacobian * Interval.exact(1 / rate)
        matrix = Interval.exact(_symmetric(linalg.solve_discrete_lyapunov(shifted.mid.T, identity)))
        change = shifted.T @ matrix @ shifted + matrix * Interval.exact(-1.0)
    else:
        shifted = jacobian + Interval.exact(-rate * identity)
        matrix = Interval.exact(
            _symmetric(linalg.solve_sylvester(shifted.mid.T, shifted.mid, -identity))
        )
        change = matrix @ shifted
    # U is minus the quadratic of `matrix`.
    lowest = Interval.exact(np.linalg.eigh(matrix.mid)[1][:, :1])
    rises = always_negative(change, change[:0], np.ones(len(x)), slack=2.0)
    return growth if rises and (lowest.T @ matrix @ lowest).ends[1].item() < 0 else None


def _symmetric(matrix: Floats) -> Floats:
    return np.nan_to_num(matrix + matrix.T)


def second_equilibrium(problem: Problem, near: Box, budget: Budget) -> Floats | None:
    """Return a state about the box `near`, apart from x*, next to which the loop provably rests."""
    x = problem.equilibrium
    wider = near.scaled(2, x)
    region = wider if problem.region is None else intersection(wider, problem.region)
    rest = other_equilibrium(replace(problem, region=region), budget)
    box = rest and enclosure(problem, rest.x)
    return rest.x if rest and box and not box.contains(x) else None
