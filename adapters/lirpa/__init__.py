"""Big-M constants from auto_LiRPA: the 0.3 on PyPI, or the current one from its repository."""

from lyapcert.adapters.lirpa.bounds import METHODS, graph_bounds, module_bounds
from lyapcert.adapters.lirpa.compatibility import auto_lirpa

__all__ = ["METHODS", "auto_lirpa", "graph_bounds", "module_bounds"]
