"""Causal variables: whether a model holds what an algorithm would, in which subspace, and for how long."""

from toylab.variables.finding import FoundVariable, find_variable

__all__ = ["FoundVariable", "find_variable"]
