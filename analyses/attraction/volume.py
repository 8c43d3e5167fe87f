"""How much of the simulated basin a proved set covers. It is an estimate, and is marked as one."""

from dataclasses import replace

from lyapcert.analyses.attraction.analysis import Attraction
from lyapcert.analyses.system.basin import simulated_basin
from lyapcert.core.arrays import Bools, Floats
from lyapcert.core.budget import Budget

_SIMULATED = 4000
_SIMULATION_SECONDS = 5.0


def with_basin(result: Attraction, volume: float) -> Attraction:
    """Add the `volume` of the simulated basin. It is at least that of the proved set."""
    proved = result.volume or 0.0
    volume = max(volume, proved)
    remark = (
        f"The set is about {100 * proved / volume:.3g}% of the basin, whose volume is estimated at "
        f"{volume:.4g} by simulation."
    )
    summary = f"{result.summary}\n{remark}"
    return replace(result, summary=summary, basin_volume=volume, basin_share=proved / volume)


def with_simulated_basin(result: Attraction, budget: Budget) -> Attraction:
    """Add the basin to a proved result, if it can be simulated in a few seconds."""
    claim, level, box = result.claim, result.level, result.box
    if claim is None or level is None or box is None or not result.volume:
        return result
    problem, lyapunov = claim.loop.problem, claim.loop.as_stored.lyapunov
    if problem.region is None:
        return result

    def proved(x: Floats) -> Bools:
        return (lyapunov(x)[:, 0] <= level) & box.contains(x)

    budget = budget.within(_SIMULATION_SECONDS)
    basin = simulated_basin(problem, problem.region, proved, _SIMULATED, budget)
    return result if budget.expired else with_basin(result, basin.volume)
