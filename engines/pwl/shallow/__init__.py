"""Deciding a homogeneous query with one layer of kinks, such as a 1-norm's, without a search."""

from lyapcert.engines.pwl.shallow.form import Settled
from lyapcert.engines.pwl.shallow.shortcuts import Shortcuts

__all__ = ["Settled", "Shortcuts"]
