"""The settings of the counting task. The defaults are the paper's."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from toylab.errors import UserError
from toylab.settings import Share, settings

Trace = Literal["paper", "numbered", "filler", "jittered"]
LONGEST_WINDOW = 100_000
LARGEST_COUNT = 1000


@settings
class CountingSettings:
    name: Literal["counting"] = "counting"
    window: Annotated[int, Field(ge=1, le=LONGEST_WINDOW)] = 256
    min_count: PositiveInt = 1
    max_count: Annotated[int, Field(ge=1, le=LARGEST_COUNT)] = 10
    set_size: PositiveInt = 3
    pool_size: PositiveInt = 100
    permute: bool = True
    trace: Trace = "paper"
    seed: NonNegativeInt = 21_234
    selection_blocks: PositiveInt = 20
    evaluation_blocks: PositiveInt = 10
    curriculum: Share = 0.0

    def __post_init__(self) -> None:
        if self.min_count > self.max_count:
            raise UserError(f"task.min_count={self.min_count} is above task.max_count={self.max_count}. Lower it.")
        if self.max_count > self.window:
            raise UserError(
                f"A count of {self.max_count} cannot be reached in a window of {self.window} characters. "
                "Lower task.max_count or raise task.window."
            )

    @property
    def counts(self) -> range:
        return range(self.min_count, self.max_count + 1)

    def window_at(self, progress: float) -> int:
        """The curriculum: training windows grow linearly, from half as long again as the largest count."""
        shortest = min(self.window, self.max_count * 3 // 2)
        if progress >= self.curriculum:
            return self.window
        return shortest + int((self.window - shortest) * progress / self.curriculum)
