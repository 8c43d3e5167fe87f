"""Answering a VNN-LIB property."""

from lyapcert.analyses.satisfiability.analysis import Satisfiability, solve, undecided

__all__ = ["Satisfiability", "solve", "undecided"]
