"""Answering a VNN-LIB property."""

from lyapcert.analyses.satisfiability.analysis import Satisfiability, solve

__all__ = ["Satisfiability", "solve"]
