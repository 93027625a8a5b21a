"""How a task is made easier at the start of training."""

from dataclasses import dataclass
from typing import Literal

from toylab.settings import Share

Curriculum = Share | Literal["mastery"]
"""The share of a run over which a task grows to its full difficulty, or a gate on what the model has learnt."""


@dataclass(frozen=True)
class Levels:
    """The difficulties that a model must master in turn. The last is the task itself."""

    name: str
    values: tuple[int, ...]
