"""What training needs of a task: batches, levels of difficulty, and inputs that are kept apart for testing."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from toylab.errors import UserError
from toylab.settings import Share
from toylab.tasks.vocabulary import Vocabulary

if TYPE_CHECKING:
    from toylab.tasks.batch import Batch

Split = Literal["selection", "evaluation"]
"""Held-out inputs: heads and layers are chosen on the first, and effects are measured on the second."""
SPLITS: tuple[Split, ...] = ("selection", "evaluation")
Use = Split | Literal["training"]
USES: tuple[Use, ...] = ("training", *SPLITS)
Record = Mapping[str, Any]
"""What a run stores of its task: the vocabulary and the held-out inputs."""
Curriculum = Share | Literal["mastery"]
"""The share of a run over which a task grows to its full difficulty, or a gate on what the model has learnt."""
ATTEMPTS = 1000
"""After so many draws in a row that are for other uses, a task is taken to have no input for this one."""
T = TypeVar("T")


@dataclass(frozen=True)
class Levels:
    """The difficulties that a model must master in turn. The last is the task itself."""

    name: str
    """The column of the metrics that holds the level."""
    values: tuple[int, ...]


class TrainingData:
    """The batches of one task in one mode, and the held-out inputs that a run stores."""

    vocabulary: Vocabulary
    longest_sequence: int
    components: tuple[str, ...] = ("trace", "answer")
    """The names of the components of the task's loss."""
    fixed_shapes: bool = False
    """Whether all batches are equally long."""
    levels: Levels | None = None
    """What the gated curriculum climbs. Data that has levels also has `batch_at` and `length_at`."""

    def batch(self, seed: int, step: int, size: int, progress: float = 1.0) -> "Batch":
        """The batch of a one-based step, `progress` of the way through training: a pure function of its arguments."""
        raise NotImplementedError

    def batch_at(self, level: int, seed: int, step: int, size: int) -> "Batch":
        """Like `batch`, at any whole level from the first to the last."""
        raise NotImplementedError

    def length_at(self, level: int) -> int:
        """About how many tokens a row has at a level."""
        return self.longest_sequence

    def monitored(self) -> dict[str, "Batch"]:
        """Fixed batches of the full task, named `train` and `validation`, on which to follow loss and accuracy."""
        raise NotImplementedError

    def fixtures(self) -> dict[str, Any]:
        """The part of `record` on which training depends, and which a resumed run must therefore find unchanged."""
        return {"vocabulary": list(self.vocabulary.tokens)}

    def record(self) -> dict[str, Any]:
        """All that analysis needs, as plain data: the fixtures, and the inputs of each split."""
        raise NotImplementedError

    def use_tokens_of(self, record: Record) -> None:
        """Write batches in the vocabulary of a run, so that they can test it."""
        if unknown := [token for token in self.vocabulary.tokens if token not in record["vocabulary"]]:
            raise UserError(
                f"With those settings the task has the token {unknown[0]!r}, which the model lacks. "
                "Test on others, or train with a vocabulary that has room for it."
            )
        self.vocabulary = type(self.vocabulary)(record["vocabulary"])


def use_of(contents: str) -> Use:
    """A hash of an input's own contents decides what it is for, 8 to 1 to 1, so no two splits can share one."""
    tenth = zlib.crc32(contents.encode()) % 10
    return SPLITS[tenth] if tenth < len(SPLITS) else "training"


def draw_for(use: Use, draw: Callable[[], T], contents: Callable[[T], str]) -> T:
    """Draw until an input comes that is for this use."""
    for _ in range(ATTEMPTS):
        drawn = draw()
        if use_of(contents(drawn)) == use:
            return drawn
    raise UserError("The task has too few different inputs to keep its splits apart. Make it larger.")
