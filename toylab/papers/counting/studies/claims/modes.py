"""The two modes' quantities."""

from functools import partial

from toylab.study.claims import Quantity

nonthinking = partial(Quantity, "nonthinking")
thinking = partial(Quantity, ("thinking", "bullet"))
"""Appendix F finds the same in an instructed list, which stands in for Thinking where there is no such run."""
