"""From a corpus to training batches and to the held-out inputs that a run stores."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from toylab.errors import UserError
from toylab.tasks.batch import Batch
from toylab.tasks.counting.corpus import split_regions
from toylab.tasks.counting.layout import COMPONENTS, LONGEST_GAP, Inputs, Layout
from toylab.tasks.counting.pool import choose_pool
from toylab.tasks.counting.sampler import Draw, WindowSampler
from toylab.tasks.counting.settings import CountingSettings
from toylab.tasks.counting.vocabulary import CountingVocabulary
from toylab.tasks.task import Mode

CPU = torch.device("cpu")
MONITORED_BLOCKS = 10
# Independent random streams, so that no training batch repeats a held-out draw's randomness.
TRAINING, MONITORING, HELD_OUT = range(3)


class CountingData:
    components: tuple[str, ...] = COMPONENTS

    def __init__(self, text: str, task: CountingSettings, mode: Mode, device: torch.device = CPU) -> None:
        self.task, self.device = task, device
        self.regions = split_regions(len(text), task.window)
        self.vocabulary = CountingVocabulary.build(text, task)
        self.layout = Layout(task, mode, self.vocabulary)
        self.longest_sequence, self.fixed_shapes = self.layout.longest_sequence, task.curriculum == 0
        ids = np.array(self.vocabulary.encode(text), dtype=np.int32)
        self.pool = choose_pool(ids[self.regions["train"]], task)
        # Held-out inputs are drawn on the CPU, so that they are the same on every machine.
        self.samplers = {
            name: WindowSampler(name, ids[region], self.pool, task, device if name == "train" else CPU)
            for name, region in self.regions.items()
        }
        if np.abs(self.samplers["train"].joint.sum(axis=1) * task.pool_size - 1).max() > 0.01:
            raise UserError(
                "Too few target sets reach some of the counts in this corpus for both to be sampled "
                "uniformly. Narrow the range of counts or use a longer corpus."
            )

    def batch(self, seed: int, step: int, size: int, progress: float = 1.0) -> Batch:
        generator = _generator(self.device, TRAINING, seed, step)
        counts = torch.randint(len(self.task.counts), (size,), generator=generator, device=self.device)
        _, inputs = self._draw("train", counts, generator)
        return self.layout.render(_shorten(inputs, self.task.window_at(progress), generator))

    def monitored(self) -> dict[str, Batch]:
        batches = {}
        for region in ("train", "validation"):
            device = self.samplers[region].text.device
            counts = torch.arange(len(self.task.counts), device=device).repeat(MONITORED_BLOCKS)
            _, inputs = self._draw(region, counts, _generator(device, MONITORING, self.task.seed))
            batches[region] = self.layout.render(inputs)
        return batches

    def fixtures(self) -> dict[str, Any]:
        return {"vocabulary": list(self.vocabulary.tokens), "target_sets": [self._text(each) for each in self.pool]}

    def record(self) -> dict[str, Any]:
        """`CountingTask` reads it back without the corpus."""
        rows, edge = self._held_out(), self.task.selection_blocks * len(self.task.counts)
        return self.fixtures() | {"selection": rows[:edge], "evaluation": rows[edge:]}

    def _held_out(self) -> list[dict[str, Any]]:
        """Blocks of one input for each count from the test region. No two share a source or an input."""
        generator = _generator(CPU, HELD_OUT, self.task.seed)
        counts = self.task.counts
        rows: list[dict[str, Any]] = []
        seen: set[tuple[str, int | str]] = set()
        for block in range(self.task.selection_blocks + self.task.evaluation_blocks):
            found: dict[int, dict[str, Any]] = {}
            for _ in range(200):
                draw, inputs = self._draw("test", torch.arange(len(counts)), generator)
                for index, count in enumerate(counts):
                    members = self._text(self.pool[draw.target_set[index]])
                    start = self.regions["test"].start + int(draw.start[index])
                    window = self._text(inputs.window[index])
                    if count not in found and seen.isdisjoint(keys := {(members, start), (members, window)}):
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
                    break
            else:
                raise UserError(
                    f"The corpus is too short: its test region has only {block} distinct inputs with a count "
                    f"of {min(set(counts) - set(found))}. Use a longer text, or lower task.evaluation_blocks."
                )
            rows += [found[count] for count in counts]
        return rows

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
            offsets = torch.arange(self.task.window, device=counts.device)
        return draw, Inputs(query, sampler.text[draw.start[:, None] + offsets].long(), gaps)

    def _text(self, ids: Tensor | np.ndarray) -> str:
        return "".join(self.vocabulary.spell(ids.tolist()))


def _shorten(inputs: Inputs, length: int, generator: torch.Generator) -> Inputs:
    """Drop background characters at random, which keeps the target sets and the counts as they are."""
    if length == inputs.window.shape[1]:
        return inputs
    priority = _random(generator, *inputs.window.shape) + inputs.hits()
    return replace(inputs, window=inputs.window.gather(1, priority.topk(length).indices.sort().values))


def _generator(device: torch.device, *key: int) -> torch.Generator:
    return torch.Generator(device).manual_seed(int(np.random.SeedSequence(key).generate_state(1, np.uint64)[0]))


def _random(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.rand(shape, generator=generator, device=generator.device)
