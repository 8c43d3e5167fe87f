"""The whole argument: the modes cover the states, each claim's domain is covered and closed, and
what is left of the distance from x* fits the radius.
"""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from flint import arb, ctx, fmpq

from lyapcert.checker import claims
from lyapcert.checker.claims import Subclaim
from lyapcert.checker.covering import Prover, within
from lyapcert.checker.outcomes import Rejected, require
from lyapcert.checker.reals import PRECISION, ZERO, exact, rounded_up
from lyapcert.checker.system import System, output_ranges, require_coverage
from lyapcert.checker.trees import Walker, count_leaves, require_whole
from lyapcert.core.budget import Budget
from lyapcert.core.certificate import Certificate, InnerCertificate
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem

LARGEST_BALL = 0.01
"""The share of the box, on each axis, that the ball which trajectories end in may span."""
_CORES = (2**7, 2**20, 2**33)
"""The sizes to try for the core of moved faces, as multiples of the farthest move."""


@dataclass(frozen=True)
class Checked:
    """What a check found.

    Attributes:
        residual: The largest miss that was set to zero.
        radius: Trajectories end within this 1-norm distance of x*; None if that is not claimed.
        core: Positivity was not shown within this 1-norm distance of x*.
        leaves, refined: The boxes that were closed, and those that needed further splits.
    """

    residual: float
    radius: float | None
    core: float
    leaves: int
    refined: int


def check_proof(
    problem: Problem, network: Network, certificate: Certificate, budget: Budget
) -> Checked:
    """Return only if the claim of `certificate` is a theorem; else raise `Rejected`."""
    eps1, eps2 = certificate.eps1, certificate.eps2
    require((eps1 or 0) >= (problem.eps1 or 0), "it claims a smaller eps1 than the problem")
    require(eps2 >= (problem.eps2 or 0), "it claims a smaller eps2 than the problem")
    trees = certificate.trees
    for tree in trees:
        require_whole(tree)
    with ctx.workprec(PRECISION), ThreadPoolExecutor(budget.threads) as pool:
        walker = Walker(budget, pool, sum(map(count_leaves, trees)))
        checked = _Argument(problem, network, certificate, walker).check()
    require(
        checked.radius is not None or problem.uncertain,
        "it stops at a floor, though nothing disturbs the loop",
    )
    return checked


class _Argument:
    """The check of one certificate.

    Attributes:
        box, level: The set is the states of `box` at which the system's V is at most `level`. It
            holds those at which the stored V is at most the certificate's level.
    """

    def __init__(
        self, problem: Problem, network: Network, certificate: Certificate, walker: Walker
    ) -> None:
        self.system = System(problem, network, certificate.misses, certificate.widening)
        self.certificate, self.walker, self.box, self.level = (
            certificate,
            walker,
            problem.region,
            None,
        )
        self._prover = Prover(certificate.covers, walker)
        if (sublevel := certificate.sublevel) is not None:
            x, box, region = problem.equilibrium, sublevel.box, problem.region or sublevel.box
            require(box.lower.shape == box.upper.shape == x.shape, "its box has the wrong size")
            require(within(box, region), "its box reaches outside the region")
            require(
                bool(((box.lower < x) & (x < box.upper)).all()),
                "its box leaves out the equilibrium",
            )
            self.box, self.level = box, exact(sublevel.level) + self.system.shift

    def check(self) -> Checked:
        certificate, system = self.certificate, self.system
        require(certificate.eps1 is not None or certificate.floor > 0, "it claims no positivity")
        require(
            certificate.misses is None or not certificate.floor, "it recentres a loop with a floor"
        )
        # Where V is negative, a larger eps2 would let it rise above the level.
        require(certificate.eps2 <= 1 or not system.problem.discrete, "its eps2 is above 1")
        require_coverage(system, self.box, self.walker.budget)
        for claim in self._inequalities():
            self._prover.prove(replace(claim, level=None if certificate.throughout else self.level))
        floor = exact(certificate.floor) if certificate.misses is None else self._recentred_floor()
        radius, level = self._radius(floor), self.level
        if level is not None:
            require(floor < level, "trajectories are not shown to stay under its level")
        elif floor and self.box is not None:
            # Without some invariant set above the floor, the radius would be about no trajectory.
            level = floor * fmpq(1025, 1024)
        for claim in self._safety(level):
            self._prover.prove(claim)
        if certificate.inner is not None:
            return replace(self._hand_over(certificate.inner), core=0.0, **self._counts())
        sizes = rounded_up(system.residual), radius, rounded_up(self._prover.core)
        return Checked(*sizes, **self._counts())

    def _counts(self) -> dict[str, int]:
        return {"leaves": self.walker.leaves, "refined": self.walker.refined}

    def _inequalities(self) -> Iterator[Subclaim]:
        certificate, system, floor = self.certificate, self.system, self.certificate.floor
        if certificate.eps1 is not None:
            above = floor if certificate.inner else 0.0
            yield claims.positivity(system, self.box, certificate.eps1, certificate.degree, above)
        for mode, flow in enumerate(system.flows):
            decrease = partial(
                claims.decrease, system, self.box, mode, flow, certificate.eps2, floor
            )
            cover = self._prover.cover(claim := decrease(certificate.degree))
            yield claim if not floor or cover.cone or cover.neighbourhood else decrease(0)
            if floor and flow.field.smooth:
                yield claims.defined(system, self.box, mode, flow)

    def _hand_over(self, inner: InnerCertificate) -> Checked:
        """Check the second function's own claim, and that its set holds all under the floor."""
        require(self.certificate.floor > 0, "it hands over at no level")
        try:
            argument = _Argument(self.system.problem, inner.network, inner.certificate, self.walker)
            checked = argument.check()
        except Rejected as failure:
            raise Rejected(f"the inner function: {failure}") from None
        if self.box is None or not (argument.box is None or within(self.box, argument.box)):
            raise Rejected("the inner function's box does not hold its own")
        require(checked.radius is not None, "the inner function leaves a floor of its own")
        if argument.box is not None:
            if argument.level is None:
                raise Rejected("the inner function has no invariant set")
            heights = argument.system.lyapunov, argument.level, exact(self.certificate.floor)
            self._prover.prove(claims.containment(self.system, self.box, *heights))
        return checked

    def _safety(self, level: fmpq | None) -> Iterator[Subclaim]:
        """Yield the claims that the set is invariant, clear of `avoid`, and holds `initial`."""
        certificate, system, box, problem = (
            self.certificate,
            self.system,
            self.box,
            self.system.problem,
        )
        if box is None or level is None:
            require(
                not (certificate.avoids and problem.avoid), "it has no set that avoids anything"
            )
            require(not certificate.initial or box is None, "it has no set that holds `initial`")
            return
        for mode, (flow, stored) in enumerate(zip(system.flows, system.stored, strict=True)):
            # The stored field acts on its own domain, and wherever the proof's domain fills a gap.
            yield from claims.invariance(
                system, box, level, mode, replace(flow, field=stored.field)
            )
            if (stored.rows[:, 0] < flow.rows[:, 0]).any():
                yield from claims.invariance(system, box, level, mode, stored)
        for index, hazard in enumerate(problem.avoid if certificate.avoids else ()):
            yield claims.avoidance(system, box, level, index, hazard)
        if certificate.initial:
            if problem.initial is None or not within(problem.initial, box):
                raise Rejected("its box does not hold `initial`")
            yield claims.covering(system, problem.initial, level - 2 * system.shift)

    def _radius(self, floor: fmpq) -> float | None:
        """By positivity, the states under `floor` lie in a ball. Return its radius."""
        certificate, box = self.certificate, self.box
        stated, eps1, degree = certificate.radius, certificate.eps1, certificate.degree
        if certificate.floor and (stated is None or certificate.inner):
            return None
        if eps1 is None:
            raise Rejected("it claims a radius without positivity")
        power = max(floor / exact(eps1), self._prover.core**degree)
        needed = rounded_up(arb(power).root(degree)) if power else 0.0
        radius = needed if stated is None else stated
        failure = f"the stored system is shown to end only within {needed:.3g} of x*"
        require(
            radius < math.inf and power <= exact(radius) ** degree, f"{failure}, not {radius:.3g}"
        )
        small = box is None or not radius or (radius < LARGEST_BALL * box.radius).all()
        require(bool(small), f"{failure}, which is not small beside its box")
        return radius

    def _recentred_floor(self) -> fmpq:
        """Bound the recentred V that the stored system ends under.

        A stored field adds at most `push` to dV, which gives push / eps2. A stored mode may also
        act in a sliver outside its recentred domain. Beyond a core about x*, that lies in the
        domain widened by a small angle, where V must still fall at half the rate.
        """
        system, rate = self.system, self.certificate.eps2
        pairs = list(zip(system.flows, system.stored, strict=True))
        slivers = [(flow.rows - stored.rows)[:, 0].clip(ZERO) for flow, stored in pairs]
        moves = [
            sliver / abs(row[1:]).max()
            for flow, widths in zip(system.flows, slivers, strict=True)
            for sliver, row in zip(widths, flow.rows, strict=True)
            if sliver
        ]
        if not moves:
            return system.push / exact(rate)
        for factor in _CORES:
            core = max(moves) * factor
            try:
                for mode, (flow, widths) in enumerate(zip(system.flows, slivers, strict=True)):
                    if any(widths):
                        wider = replace(flow, angles=flow.angles + widths / core)
                        claim = claims.decrease(system, self.box, mode, wider, rate / 2, 0.0, 1)
                        self._prover.prove(replace(claim, level=self.level), whole_cone=False)
            except Rejected:
                continue
            boxes = [ball := (system.centre - core, system.centre + core)]
            for flow, stored in pairs if system.problem.discrete else ():
                if stored.holds(system.centre, core):
                    boxes.append(output_ranges(flow.field, *ball))
            height = max(output_ranges(system.lyapunov, *box)[1][0] for box in boxes)
            return max(system.push / exact(rate / 2), height + system.push)
        raise Rejected(
            "V is not shown to fall between the stored and the recentred faces of a mode"
        )
