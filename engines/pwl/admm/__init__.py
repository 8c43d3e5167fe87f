"""DeepSplit: the linear relaxation solved by operator splitting, in torch."""

from lyapcert.engines.pwl.admm.solver import admm, usable_device

__all__ = ["admm", "usable_device"]
