"""`mode=both`: one model learns both formats, and the output's first token says which is wanted."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from toylab.errors import UserError
from toylab.tasks.batch import FIRST_COMPONENT, PROMPT, Batch
from toylab.tasks.data import TrainingData
from toylab.tasks.task import Mode

OPENING_TAGS = ("<Think>", "<Ans>")


def in_modes(modes: Sequence[Mode], data_in: Callable[[Mode], TrainingData]) -> TrainingData:
    return BothModes({mode: data_in(mode) for mode in modes}) if len(modes) > 1 else data_in(modes[0])


class BothModes(TrainingData):
    """Half of each batch is in each mode, on different inputs."""

    def __init__(self, by_mode: Mapping[Mode, TrainingData]) -> None:
        self._by_mode, self._first = by_mode, by_mode["thinking"]
        self.vocabulary, self.components = self._first.vocabulary, self._first.components
        self.fixed_shapes, self.longest_sequence = self._first.fixed_shapes, self._first.longest_sequence
        self.levels = self._first.levels
        if not set(OPENING_TAGS) <= set(self.vocabulary.tokens):
            raise UserError("This task has no token that asks for one mode. Train -m mode=thinking,nonthinking.")

    def batch(self, seed: int, step: int, size: int, progress: float = 1.0) -> Batch:
        return self._halves(lambda data: data.batch(seed, step, size, progress))

    def length_at(self, level: int) -> int:
        return self._first.length_at(level)

    def batch_at(self, level: int, seed: int, step: int, size: int) -> Batch:
        return self._halves(lambda data: data.batch_at(level, seed, step, size))

    def monitored(self) -> dict[str, Batch]:
        return {
            f"{mode}/{name}": self._with_tag_given(batch)
            for mode, data in self._by_mode.items()
            for name, batch in data.monitored().items()
        }

    def fixtures(self) -> dict[str, Any]:
        return self._first.fixtures()

    def record(self) -> dict[str, Any]:
        return self._first.record()

    def _halves(self, draw: Callable[[Any], Batch]) -> Batch:
        batches = [self._with_tag_given(draw(data)) for data in self._by_mode.values()]
        half = len(batches[0].tokens) // 2
        return Batch.of_modes([batches[0].rows(slice(half, None)), batches[1].rows(slice(half))])

    def _with_tag_given(self, batch: Batch) -> Batch:
        """Nothing in a prompt tells the mode, so a tag that opens an output is part of the prompt."""
        supervised = batch.roles >= FIRST_COMPONENT
        opens_output = supervised & (supervised.cumsum(dim=1) == 1)
        think, answer = self.vocabulary.encode(OPENING_TAGS)
        is_tag = (batch.tokens == think) | (batch.tokens == answer)
        return replace(batch, roles=torch.where(opens_output & is_tag, PROMPT, batch.roles))
