"""Writing VNN-LIB: properties, and satisfying assignments."""

from decimal import Decimal

import numpy as np

from lyapcert.core.arrays import Floats
from lyapcert.core.properties import Property
from lyapcert.core.sets import Box


def violation_text(box: Box, slack: Floats, title: str) -> str:
    """Return the property that some X in `box` has Y_0 >= 0 and the other Y <= 0, to `slack`."""
    lines = [f"; {title}"]
    lines += [f"(declare-const X_{i} Real)" for i in range(len(box.lower))]
    lines += [f"(declare-const Y_{j} Real)" for j in range(len(slack))]
    for i, (lower, upper) in enumerate(zip(box.lower, box.upper, strict=True)):
        lines += [f"(assert (>= X_{i} {_exact(lower)}))", f"(assert (<= X_{i} {_exact(upper)}))"]
    lines += [f"(assert (>= Y_0 {_exact(0.0 - slack[0])}))"]
    lines += [f"(assert (<= Y_{j} {_exact(slack[j])}))" for j in range(1, len(slack))]
    return "\n".join(lines) + "\n"


def assignment_text(asked: Property, x: Floats, y: Floats) -> str:
    """Return the inputs and outputs in VNN-COMP's form for 1.0, and the standard's for 2.0."""
    values = (np.format_float_positional(value, trim="0") for value in np.concatenate([x, y]))
    variables = (*asked.inputs, *asked.outputs)
    if asked.network is None:
        return "(" + "\n ".join(f"({v.name} {next(values)})" for v in variables) + ")\n"
    lines = []
    for variable in variables:
        shape = ",".join(map(str, variable.shape))
        lines.append(f"{variable.name} {variable.element_type} [{shape}]")
        lines += [next(values) for _ in range(variable.size)]
    return "\n".join(lines) + "\n"


def _exact(value: float) -> str:
    text = format(Decimal(value), "f")
    return text if "." in text else f"{text}.0"
