"""The Lyapunov conditions as instances that any VNN-LIB verifier can run."""

import numpy as np

from lyapcert.adapters.onnx import model_from_graph
from lyapcert.adapters.vnnlib import table_text, violation_text
from lyapcert.analyses.system.centring import centre
from lyapcert.analyses.system.coverage import require_coverage
from lyapcert.analyses.verification.obligations import decrease_obligations, positivity_obligations
from lyapcert.core.budget import Budget
from lyapcert.core.network import Network
from lyapcert.core.problem import Problem
from lyapcert.core.sets import Directions
from lyapcert.encoders.transforms.narrowing import narrowed, narrowing_error

LISTS = "instances.csv", "positivity_only.csv"
"""The name of the list if it has both conditions, and if not."""

_TIMEOUT = 300
_MEANING = (
    "In each network Y_0 is the violation of one condition, and any other Y is <= 0 where the mode "
    "acts. If every instance is unsat, {claim}\n"
    "The networks are rounded to float32, and each threshold is moved from 0 by a proved bound on "
    "what that changes. So sat shows a violation, a tie, or a margin within that bound.\n"
    "No box leaves out x* alone, so the `cone` networks take a direction d on a face of the unit "
    "box. They equal the condition at x* + t d, divided by t, for every small t > 0. The `region` "
    "networks take the state itself."
)
_NO_DECREASE = (
    "The decrease condition was NOT exported, so these instances do not show stability. In "
    "continuous time dV jumps at V's kinks, which no network of plain operators does. Use "
    "--format mps for it."
)


def vnnlib_instances(
    problem: Problem, network: Network, budget: Budget
) -> tuple[dict[str, bytes], str]:
    """Return the contents of each file by name, and what the instances mean together."""
    centred = centre(problem, network)
    require_coverage(problem, centred.flows, budget)
    obligations, falling = (
        positivity_obligations(centred, problem.eps1),
        decrease_obligations(centred, problem.eps2),
    )
    complete = not any(obligation.query.graph.gated for obligation in falling)
    files: dict[str, bytes] = {}
    rows: list[tuple[str, str, int]] = []
    for obligation in obligations + (falling if complete else []):
        graph, domain = obligation.query.graph, obligation.query.domain
        mode = "" if obligation.mode is None else f"_mode{obligation.mode}"
        name = (
            f"{obligation.condition}{mode}_{'cone' if isinstance(domain, Directions) else 'region'}"
        )
        if f"{name}.onnx" not in files:
            model = model_from_graph(narrowed(graph), np.float32, elementary=True)
            files[f"{name}.onnx"] = model.SerializeToString()
        for box in domain.faces() if isinstance(domain, Directions) else [domain]:
            asked = f"{name}_{sum(row[0] == f'{name}.onnx' for row in rows)}.vnnlib"
            files[asked] = violation_text(
                box, narrowing_error(graph, box), "See equivalence.txt."
            ).encode()
            rows.append((f"{name}.onnx", asked, _TIMEOUT))
    claim = "both conditions hold" if complete else "positivity holds"
    recentred = f" for the problem recentred by {centred.residual:.3g}" if centred.residual else ""
    meaning = _MEANING.format(claim=f"{claim}{recentred}.") + (
        "" if complete else f"\n{_NO_DECREASE}"
    )
    files[LISTS[not complete]] = table_text(rows).encode()
    return files | {"equivalence.txt": f"{meaning}\n".encode()}, meaning
