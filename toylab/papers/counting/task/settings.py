"""The settings of the counting task. The defaults are the paper's."""

import math
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from toylab.tasks import Curriculum, UserError, settings

Trace = Literal["paper", "numbered", "filler", "jittered"]
LONGEST_WINDOW = 100_000
LARGEST_COUNT = 1000
MOST_STORED_CHARACTERS = 100_000_000
FIRST_WINDOW = 4
GROWTH = 1.3
DENSEST = 2 / 3
"""The largest share of needles in a window that the curriculum has shortened."""


@settings
class CountingSettings:
    name: Literal["counting"] = "counting"
    """Count how many characters of a window belong to a target set."""
    window: Annotated[int, Field(ge=1, le=LONGEST_WINDOW)] = 256
    """Characters to search."""
    min_count: PositiveInt = 1
    """The fewest needles."""
    max_count: Annotated[int, Field(ge=1, le=LARGEST_COUNT)] = 10
    """The most needles."""
    held_out_counts: tuple[PositiveInt, ...] = ()
    """Counts in that range that no training or stored input has. `'test_on={held_out_counts:[]}'` tests them."""
    count_tokens: Annotated[int, Field(ge=1, le=LARGEST_COUNT)] | None = None
    """Give the vocabulary a token for each count up to this, so that counts above `max_count` can be tested."""
    set_size: Annotated[int, Field(ge=1, le=100)] = 3
    """Characters in a target set."""
    pool_size: Annotated[int, Field(ge=1, le=100_000)] = 100
    """Target sets, which training and testing share."""
    permute: bool = True
    """Shuffle each window's characters, so that spelling gives nothing away."""
    trace: Trace = "paper"
    """What `mode=thinking` writes before its answer."""
    seed: NonNegativeInt = 21_234
    """Chooses the target sets and the stored inputs, which therefore are the same for every training seed."""
    selection_blocks: Annotated[int, Field(ge=1, le=10_000)] = 20
    """Blocks of one input for each count, on which studies choose heads and layers."""
    evaluation_blocks: Annotated[int, Field(ge=1, le=10_000)] = 10
    """Blocks on which they measure."""
    curriculum: Curriculum = 0.0
    """`mastery` lengthens the window whenever the model has learnt it. A number does so over that share of the run."""

    def __post_init__(self) -> None:
        if self.min_count > self.max_count:
            raise UserError(f"task.min_count={self.min_count} is above task.max_count={self.max_count}. Lower it.")
        if self.max_count > self.window:
            raise UserError(
                f"A count of {self.max_count} cannot be reached in a window of {self.window} characters. "
                "Lower task.max_count or raise task.window."
            )
        if not self.drawn_counts:
            raise UserError(
                f"Every count from {self.min_count} to {self.max_count} is held out. Set held_out_counts:[]."
            )
        if outside := set(self.held_out_counts) - set(self.counts):
            raise UserError(f"task.held_out_counts has {min(outside)}, which is not a count of the task. Leave it out.")
        stored = (self.selection_blocks + self.evaluation_blocks) * len(self.counts) * self.window
        if stored > MOST_STORED_CHARACTERS:
            raise UserError(
                f"The stored inputs would have {stored:,} characters, and the limit is {MOST_STORED_CHARACTERS:,}. "
                "Lower task.evaluation_blocks or task.window."
            )

    @property
    def counts(self) -> range:
        return range(self.min_count, self.max_count + 1)

    @property
    def drawn_counts(self) -> list[int]:
        return [count for count in self.counts if count not in self.held_out_counts]

    def window_at(self, progress: float) -> int:
        """The timed curriculum: windows grow linearly, from half as long again as the largest count."""
        shortest = min(self.window, self.max_count * 3 // 2)
        if self.curriculum == "mastery" or progress >= self.curriculum:
            return self.window
        return shortest + int((self.window - shortest) * progress / self.curriculum)

    def windows_to_master(self) -> tuple[int, ...]:
        """The first has room for three counts, and each is about 30% longer than the last."""
        third_count = self.drawn_counts[:3][-1]
        window, windows = max(FIRST_WINDOW, int(third_count / DENSEST)), []
        while window < self.window:
            windows.append(window)
            window = int(GROWTH * window) + 1
        return (*windows, self.window)

    def counts_in(self, window: int) -> list[int]:
        """The counts that training draws at a window of the gated curriculum."""
        most = self.max_count if window == self.window else math.ceil(DENSEST * window)
        return [count for count in self.drawn_counts if count <= most]
