"""Deciding a homogeneous query with one layer of kinks, such as a 1-norm's, without a search."""

from lyapcert.engines.shallow.form import Settled
from lyapcert.engines.shallow.shortcuts import Shortcuts

__all__ = ["Settled", "Shortcuts"]
