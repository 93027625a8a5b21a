"""The settings of the needles task."""

from typing import Annotated, Literal

from pydantic import Field

from toylab.tasks import UserError, settings

Domain = Literal["city", "flower", "animal"]
Length = Annotated[int, Field(ge=1, le=2_000_000)]
Count = Annotated[int, Field(ge=1, le=50)]
"""There are only 51 different scores."""
FIRST_SEED = 1234
MOST_TOKENS = 2 * 10**9
"""In all passages together. The paper's largest grid has a seventh of this."""
STUDIED_LENGTH = 10_000


@settings
class NeedlesSettings:
    """Records hidden in a long passage, for a pretrained model to count."""

    name: Literal["needles"] = "needles"
    haystack: str | None = None
    """A UTF-8 text file, or a folder of them, for the background. By default it is generated."""
    lengths: Annotated[tuple[Length, ...], Field(min_length=1, max_length=100)] = (1000,)
    """The passages' lengths in tokens, records included."""
    counts: Annotated[tuple[Count, ...], Field(min_length=1, max_length=50)] = tuple(range(1, 11))
    """How many records a passage holds."""
    seeds: Annotated[int, Field(ge=1, le=1000)] = 30
    """How many passages there are of each length and count. A seed gives the same ones to every model and mode."""
    first_seed: Annotated[int, Field(ge=FIRST_SEED, le=1_000_000)] = FIRST_SEED
    """The seeds count up from this. Raise it for records that had no part in an earlier choice."""
    selection_seeds: Annotated[int, Field(ge=1)] | None = None
    """On how many of the seeds heads and layers are chosen. The rest evaluate that choice. By default, two thirds."""
    question: Literal["count", "kth", "category"] = "count"
    """What is asked: how many records there are, which is the k-th, or how many are of one of two kinds."""
    domain: Domain = "city"
    """What the records give scores to."""
    cue: bool = True
    """Whether the message says what to look for before the passage."""
    wording: Literal["usual", "explicit"] = "usual"
    """`explicit` asks for the number of records in place of a total, says that scores are not to be added, and gives
    each slot a line of its own in place of a `[Note]`."""
    found: bool = False
    """In `mode=bullet`, begin each line with `FOUND:` and not with a dash."""
    max_tokens: Annotated[int, Field(ge=1, le=131_072)] | None = None
    """The longest output. By default, 64 tokens without a trace and 4,096 with one."""

    def __post_init__(self) -> None:
        if self.question == "category" and self.domain == "flower":
            raise UserError("task.question=category mixes a domain with flowers. Use task.domain=city or animal.")
        for key, values in (("lengths", self.lengths), ("counts", self.counts)):
            if len(set(values)) < len(values):
                raise UserError(f"task.{key} names a value twice, which would count its inputs twice. Name it once.")
        if self.selection_seeds and self.selection_seeds >= self.seeds:
            raise UserError(f"task.selection_seeds leaves none of the {self.seeds} task.seeds to evaluate. Lower it.")
        if (tokens := self.grid_tokens) > MOST_TOKENS:
            raise UserError(
                f"These passages would have {tokens:,} tokens in all, and the limit is {MOST_TOKENS:,}. "
                "Lower task.seeds, or give fewer task.lengths or task.counts."
            )

    @property
    def grid_tokens(self) -> int:
        """In all the passages that `behavior` reads."""
        return self.seeds * len(self.counts) * sum(self.lengths)

    @property
    def slots(self) -> int:
        """The most records in a passage."""
        other_kind = 1 if self.question == "category" else 0
        return max(self.counts) + other_kind

    @property
    def studied_length(self) -> int:
        """The one length at which mechanisms are studied: the nearest to the paper's."""
        return min(self.lengths, key=lambda length: abs(length - STUDIED_LENGTH))

    @property
    def all_seeds(self) -> range:
        return range(self.first_seed, self.first_seed + self.seeds)

    @property
    def split_seeds(self) -> tuple[range, range]:
        """The first seeds select, and the rest evaluate."""
        edge = self.selection_seeds or self.seeds * 2 // 3
        return self.all_seeds[:edge], self.all_seeds[edge:]
