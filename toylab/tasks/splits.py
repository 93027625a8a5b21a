"""For tasks that are generated: an input's own contents decide what it is for, so no two splits can share one."""

import zlib
from collections.abc import Callable
from typing import Literal, TypeVar

from toylab.errors import UserError
from toylab.tasks.task import SPLITS, Split

Use = Split | Literal["training"]
USES: tuple[Use, ...] = ("training", *SPLITS)
T = TypeVar("T")
ATTEMPTS = 1000


def use_of(contents: str) -> Use:
    tenth = zlib.crc32(contents.encode()) % 10
    return SPLITS[tenth] if tenth < len(SPLITS) else "training"


def draw_for(use: Use, draw: Callable[[], T], contents: Callable[[T], str]) -> T:
    for _ in range(ATTEMPTS):
        if use_of(contents(drawn := draw())) == use:
            return drawn
    raise UserError("The task has too few different inputs to keep its splits apart. Make it larger.")
