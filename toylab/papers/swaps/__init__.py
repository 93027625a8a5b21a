"""Swaps: a ball under cups that change places. Here a chain of thought is needed."""

import toylab
from toylab.papers.swaps.task import Swaps

toylab.register(Swaps)
