"""The settings of the needles task."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from toylab.errors import UserError
from toylab.settings import settings

NeedlesMode = Literal["nonthinking", "thinking", "bullet"]
Domain = Literal["city", "flower", "animal"]
FIRST_SEED = 1234
STUDIED_LENGTH = 10_000


@settings
class NeedlesSettings:
    name: Literal["needles"] = "needles"
    haystack: str | None = None
    lengths: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (1000,)
    # There are only 51 different scores.
    counts: Annotated[tuple[Annotated[int, Field(ge=1, le=50)], ...], Field(min_length=1)] = tuple(range(1, 11))
    seeds: PositiveInt = 30
    question: Literal["count", "kth", "category"] = "count"
    domain: Domain = "city"
    cue: bool = True
    found: bool = False
    max_tokens: PositiveInt | None = None

    def __post_init__(self) -> None:
        if self.question == "category" and self.domain == "flower":
            raise UserError("task.question=category mixes a domain with flowers. Use task.domain=city or animal.")
        for key, values in (("lengths", self.lengths), ("counts", self.counts)):
            if len(set(values)) < len(values):
                raise UserError(f"task.{key} names a value twice, which would count its inputs twice. Name it once.")

    @property
    def slots(self) -> int:
        """The most records in a passage."""
        return max(self.counts) + (self.question == "category")

    @property
    def studied_length(self) -> int:
        """The one length at which mechanisms are studied: the nearest to the paper's."""
        return min(self.lengths, key=lambda length: abs(length - STUDIED_LENGTH))

    @property
    def all_seeds(self) -> range:
        return range(FIRST_SEED, FIRST_SEED + self.seeds)
