"""Training batches of the boxes task, and the held-out stories that a run stores."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from toylab.papers.boxes.task.designs import draw_trial
from toylab.papers.boxes.task.generator import Worlds
from toylab.papers.boxes.task.replies import answer_text, trace_text
from toylab.papers.boxes.task.settings import BoxesSettings
from toylab.papers.boxes.task.wording import context_of, query_of, tell
from toylab.papers.boxes.task.words import Words
from toylab.papers.boxes.task.world import Contents, Phrase, Story
from toylab.tasks import BOS, FIRST_COMPONENT, PROMPT, SPLITS, Batch, Levels, Mode, TrainingData, Use, UserError

TRACE, ANSWER = FIRST_COMPONENT, FIRST_COMPONENT + 1
SCENARIO_SHARE = 0.1
"""Of the training stories, for each of `task.scenarios`."""
MONITORED = 100
IN_ORDER, DESCRIPTIONS, WHOLE_TASK = 1, 2, 3
"""The levels. Operations are learnt sooner all at once than one by one."""


class BoxesData(TrainingData):
    """A row is one story, and then a query for every box in random order.

    Each statement lists its objects in random order, so that none is due before another.
    """

    vocabulary: Words

    def __init__(self, task: BoxesSettings, mode: Mode) -> None:
        for key, idle in (("path", None), ("prompt", "completion")):
            if getattr(task, key) != idle:
                raise UserError(f"task.{key} is for pretrained models, and cannot apply to training. Leave it out.")
        self.task, self.mode, self.vocabulary = task, mode, Words.build(task)
        # An upper bound: no phrase, answer or step of a trace has more than four tokens beside its objects.
        steps = task.boxes + 2 * task.operations + 4 if mode == "thinking" else 0
        statements = task.boxes + steps
        phrases = task.boxes + max(task.operations, 2)
        self.longest_sequence = 1 + (phrases + statements) * (task.max_objects + 4)
        self.levels = Levels("level", (IN_ORDER, DESCRIPTIONS, WHOLE_TASK))

    def batch(self, seed: int, step: int, size: int, progress: float = 1.0) -> Batch:
        """The timed curriculum begins with descriptions alone: among operations, binding is learnt far later."""
        begun = self.task.curriculum == "mastery" or progress >= self.task.curriculum
        return self._batch(f"training {seed} {step}", size, "training", WHOLE_TASK if begun else DESCRIPTIONS)

    def length_at(self, level: int) -> int:
        """A phrase, and a query with its answer, each have about four tokens."""
        operations = self.task.operations if level == WHOLE_TASK else 0
        return 4 * (2 * self.task.boxes + operations)

    def batch_at(self, level: int, seed: int, step: int, size: int) -> Batch:
        """At first boxes are described in order. A box's place then hints at its number, which starts off binding."""
        return self._batch(f"training {seed} {step}", size, "training", level)

    def monitored(self) -> dict[str, Batch]:
        uses: dict[str, Use] = {"train": "training", "validation": "selection"}
        return {name: self._batch(f"monitored {self.task.seed}", MONITORED, use) for name, use in uses.items()}

    def record(self) -> dict[str, Any]:
        return self.fixtures() | {
            split: [(world, tell(story)) for world, story in self._worlds(f"{self.task.seed} {split}").held_out(split)]
            for split in SPLITS
        }

    def _worlds(self, seed: str) -> Worlds:
        return Worlds(self.task, self.vocabulary.nouns[: self.task.objects], Random(seed))

    def _batch(self, seed: str, size: int, use: Use, level: int = WHOLE_TASK) -> Batch:
        # The orders have a stream of their own, so that both modes get the same stories.
        worlds, orders = self._worlds(seed), Random(f"{seed} orders")
        rows = []
        for _ in range(size):
            phrases = self._phrases(worlds, use) if level == WHOLE_TASK else self._description(worlds, use, level)
            queried = worlds.rng.sample(range(self.task.boxes), self.task.boxes)
            rows.append(self._row(Story(phrases, 0), queried, orders))
        batch = Batch.of_rows(rows)
        return replace(batch, lookahead=self._objects_to_come(batch))

    def _description(self, worlds: Worlds, use: Use, level: int) -> tuple[Phrase, ...]:
        phrases = worlds.world(use, 0)
        return tuple(sorted(phrases, key=lambda phrase: phrase.boxes)) if level == IN_ORDER else phrases

    def _objects_to_come(self, batch: Batch) -> Int[Tensor, "batch token"]:
        """At each object, how many more its statement lists. Nouns are the last tokens of the vocabulary."""
        is_noun = batch.tokens >= len(self.vocabulary) - len(self.vocabulary.nouns)
        unbroken, to_come = is_noun, torch.zeros_like(batch.tokens)
        for distance in range(1, self.task.max_objects):
            unbroken = unbroken & is_noun.roll(-distance, dims=1)
            to_come += unbroken
        return to_come

    def _phrases(self, worlds: Worlds, use: Use) -> tuple[Phrase, ...]:
        """Each of `task.scenarios` gets its share of the stories, and the rest are ordinary."""
        index = int(worlds.rng.random() / SCENARIO_SHARE)
        if index < len(self.task.scenarios):
            return draw_trial(self.task.scenarios[index], worlds, use).stories["original"].phrases
        return worlds.world(use, worlds.rng.randint(0, self.task.operations))

    def _row(self, story: Story, boxes: Sequence[int], orders: Random) -> list[tuple[Sequence[int], int]]:
        def shuffled(contents: Contents) -> Contents:
            return tuple(orders.sample(contents, len(contents))) if len(contents) > 1 else contents

        words = self.vocabulary
        row: list[tuple[Sequence[int], int]] = [([BOS, *words.of(context_of(story.phrases))], PROMPT)]
        for box in boxes:
            history = story.history(box)
            row.append((words.of(query_of(box)), PROMPT))
            if self.mode == "thinking":
                row.append((words.of(trace_text(list(map(shuffled, history)), self.mode)), TRACE))
            row.append((words.of(answer_text(shuffled(history[-1]))), ANSWER))
        return row
