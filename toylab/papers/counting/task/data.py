"""From a corpus to training batches and to the held-out inputs that a run stores."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from toylab.papers.counting.task.layout import FILLER, LONGEST_GAP, CountingVocabulary, Layout
from toylab.papers.counting.task.pool import choose_pool
from toylab.papers.counting.task.render import COMPONENTS, Inputs, render
from toylab.papers.counting.task.sampler import Draw, WindowSampler
from toylab.papers.counting.task.settings import CountingSettings
from toylab.tasks import Batch, Levels, Mode, TrainingData, UserError

MONITORED_BLOCKS = 10
DRAWS_FOR_A_BLOCK = 200
# Independent random streams, so that no training batch repeats a held-out draw's randomness.
TRAINING, MONITORING, HELD_OUT = range(3)


class CountingData(TrainingData):
    components: tuple[str, ...] = COMPONENTS
    vocabulary: CountingVocabulary

    def __init__(
        self,
        text: str,
        task: CountingSettings,
        mode: Mode,
        trained: Mapping[str, Any] | None = None,
    ) -> None:
        """With the record of a `trained` run, the data is only for testing it: it keeps that run's tokens and sets."""
        self.task = task
        self.regions = split_regions(len(text), task.window)
        self.vocabulary = _trained_vocabulary(trained, task) if trained else CountingVocabulary.build(text, task)
        self.layout = Layout(task, mode, self.vocabulary)
        self.longest_sequence, self.fixed_shapes = self.layout.longest_sequence, task.curriculum == 0
        self.levels = Levels("window", task.windows_to_master())
        ids = _encode(text, self.vocabulary)
        if trained:
            self.pool = np.array([self.vocabulary.encode(members) for members in trained["target_sets"]])
        else:
            self.pool = choose_pool(ids[self.regions["train"]], task)
        if self.pool.shape != (task.pool_size, task.set_size):
            raise UserError("A test keeps the run's own target sets, so set_size and pool_size cannot change.")
        self.samplers = {
            name: WindowSampler(name, ids[region], self.pool, task) for name, region in self.regions.items()
        }
        share_of_each_set = self.samplers["train"].joint.sum(axis=1)
        if not trained and np.abs(share_of_each_set * task.pool_size - 1).max() > 0.01:
            raise UserError(
                "Too few target sets reach some of the counts in this corpus for both to be sampled "
                "uniformly. Narrow the range of counts or use a longer corpus."
            )

    def batch(self, seed: int, step: int, size: int, progress: float = 1.0) -> Batch:
        return self._batch(self.task.window_at(progress), self.task.drawn_counts, seed, step, size)

    def length_at(self, level: int) -> int:
        """With the paper's trace, whatever the mode, so that all get the same inputs."""
        return self.layout.window_start + level + 2 * self.task.counts_in(level)[-1] + 5

    def batch_at(self, level: int, seed: int, step: int, size: int) -> Batch:
        return self._batch(level, self.task.counts_in(level), seed, step, size)

    def _batch(self, window: int, counts: Sequence[int], seed: int, step: int, size: int) -> Batch:
        """`counts` are the task's first few, or all of them."""
        generator = _generator(TRAINING, seed, step)
        count_index = torch.randint(len(counts), (size,), generator=generator)
        _, inputs = self._draw("train", count_index, generator)
        # A layout for the largest count that can occur spares the padding.
        fitted = replace(self.task, min_count=1, max_count=counts[-1], held_out_counts=())
        inputs = replace(inputs, gaps=inputs.gaps[:, : counts[-1] + 1])
        return render(replace(self.layout, task=fitted), _shorten(inputs, window, generator))

    def monitored(self) -> dict[str, Batch]:
        batches = {}
        for region in ("train", "validation"):
            counts = torch.arange(len(self.task.drawn_counts)).repeat(MONITORED_BLOCKS)
            _, inputs = self._draw(region, counts, _generator(MONITORING, self.task.seed))
            batches[region] = render(self.layout, inputs)
        return batches

    def fixtures(self) -> dict[str, Any]:
        return {"vocabulary": list(self.vocabulary.tokens), "target_sets": [self._text(each) for each in self.pool]}

    def record(self) -> dict[str, Any]:
        """`CountingTask` reads it back without the corpus."""
        rows, edge = self._held_out(), self.task.selection_blocks * len(self.task.drawn_counts)
        return self.fixtures() | {"selection": rows[:edge], "evaluation": rows[edge:]}

    def _held_out(self) -> list[dict[str, Any]]:
        """Blocks of one input for each count, from the test region."""
        generator = _generator(HELD_OUT, self.task.seed)
        seen: set[tuple[str, int | str]] = set()
        blocks = range(self.task.selection_blocks + self.task.evaluation_blocks)
        return [row for block in blocks for row in self._block(block, generator, seen)]

    def _block(self, block: int, generator: torch.Generator, seen: set[tuple[str, int | str]]) -> list[dict[str, Any]]:
        """No two inputs share their target set and also their place in the corpus or their window. `seen` has those."""
        counts = self.task.drawn_counts
        found: dict[int, dict[str, Any]] = {}
        for _ in range(DRAWS_FOR_A_BLOCK):
            draw, inputs = self._draw("test", torch.arange(len(counts)), generator)
            for index, count in enumerate(counts):
                members = self._text(self.pool[draw.target_set[index]])
                start = self.regions["test"].start + int(draw.start[index])
                window = self._text(inputs.window[index])
                keys = {(members, start), (members, window)}
                if count in found or keys & seen:
                    continue
                seen |= keys
                found[count] = {
                    "block": block,
                    "count": count,
                    "query": self._text(inputs.query[index]),
                    "window": window,
                    "start": start,
                    "gaps": inputs.gaps[index].tolist(),
                }
            if len(found) == len(counts):
                return [found[count] for count in counts]
        raise UserError(
            f"The corpus is too short: its test region has only {block} distinct inputs with a count "
            f"of {min(set(counts) - set(found))}. Use a longer text, or lower task.evaluation_blocks."
        )

    def _draw(self, region: str, counts: Int[Tensor, " batch"], generator: torch.Generator) -> tuple[Draw, Inputs]:
        sampler, rows = self.samplers[region], len(counts)
        draw = sampler.draw(counts, generator)
        query = sampler.pool[draw.target_set].gather(1, _random(generator, rows, self.task.set_size).argsort(dim=1))
        # Drawn whether or not they are used, so that every variant of the task sees the same windows.
        offsets = _random(generator, rows, self.task.window).argsort(dim=1)
        # Each input has its own longest gap, which blurs the trace's length far more than one shared rate.
        gap_choices = (_random(generator, rows, 1) * (LONGEST_GAP + 1)).floor() + 1
        gaps = (_random(generator, rows, self.task.max_count + 1) * gap_choices).long()
        if not self.task.permute:
            offsets = torch.arange(self.task.window)
        return draw, Inputs(query, sampler.text[draw.start[:, None] + offsets].long(), gaps)

    def _text(self, ids: Tensor | np.ndarray) -> str:
        return "".join(self.vocabulary.spell(ids.tolist()))


def split_regions(length: int, window: int) -> dict[str, slice]:
    """Contiguous regions of 80, 10 and 10%, after reserving a guard of `window - 1` between neighbours."""
    guard = window - 1
    usable = length - 2 * guard
    train, validation = usable * 8 // 10, usable // 10
    if validation < window:
        raise UserError(
            f"The corpus is too short: {length:,} characters, where a window of {window} in each region "
            f"needs {10 * window + 2 * guard:,}. Use a longer text or a smaller task.window."
        )
    return {
        "train": slice(0, train),
        "validation": slice(train + guard, train + guard + validation),
        "test": slice(train + validation + 2 * guard, length),
    }


def _trained_vocabulary(record: Mapping[str, Any], task: CountingSettings) -> CountingVocabulary:
    vocabulary = CountingVocabulary(record["vocabulary"])
    if task.max_count > len(vocabulary.counts):
        raise UserError(
            f"The model has no token for a count above {len(vocabulary.counts)}. "
            f"Train it with task.count_tokens={task.max_count}."
        )
    if task.trace in ("filler", "jittered") and FILLER not in vocabulary.ids:
        raise UserError(f"The model has no filler token, which trace={task.trace} needs. Keep its own trace.")
    return vocabulary


def _encode(text: str, vocabulary: CountingVocabulary) -> Int[np.ndarray, " character"]:
    """By a table over code points: a list of ids would take seconds and gigabytes for a large corpus."""
    code_points = np.frombuffer(text.encode("utf-32-le"), dtype=np.uint32)
    table = np.zeros(sys.maxunicode + 1, dtype=np.int32)
    table[[ord(character) for character in vocabulary.spell(vocabulary.characters)]] = vocabulary.characters
    return table[code_points]


def _shorten(inputs: Inputs, length: int, generator: torch.Generator) -> Inputs:
    """Drop background characters at random, which keeps the target sets and the counts as they are."""
    if length == inputs.window.shape[1]:
        return inputs
    priority = _random(generator, *inputs.window.shape) + inputs.hits()
    return replace(inputs, window=inputs.window.gather(1, priority.topk(length).indices.sort().values))


def _generator(*key: int) -> torch.Generator:
    return torch.Generator().manual_seed(int(np.random.SeedSequence(key).generate_state(1, np.uint64)[0]))


def _random(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.rand(shape, generator=generator)
