"""One study for each question: its tables, its figures and its claims."""

from toylab.report import charts

__all__ = ["charts"]
