"""The two modes' quantities."""

from functools import partial

from toylab.study import Quantity

nonthinking = partial(Quantity, mode="nonthinking")
thinking = partial(Quantity, mode=("thinking", "bullet"))
"""Appendix F finds the same in an instructed list, which stands in for Thinking where there is no such run."""
