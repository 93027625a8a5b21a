"""The counting task as analysis sees it, rebuilt from what a run stores."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from toylab.errors import NotMeasurable
from toylab.tasks.counting.layout import Inputs, Layout
from toylab.tasks.counting.scoring import find_spans, score_output
from toylab.tasks.counting.settings import CountingSettings, Mode
from toylab.tasks.counting.vocabulary import END_THINK, EOS, SEP, Vocabulary
from toylab.tasks.example import Example
from toylab.tasks.task import Decoding, Score, Split

SPLITS: tuple[Split, ...] = ("selection", "evaluation")


class CountingTask:
    """A `HaystackTask`. Prompts end with the output's first token, which the paper supplies."""

    def __init__(self, record: Mapping[str, Any], task: CountingSettings, mode: Mode) -> None:
        self.vocabulary = Vocabulary(record["vocabulary"])
        self.layout = Layout(task, mode, self.vocabulary)
        self.decoding = Decoding(
            max_tokens=max(64, self.layout.longest_output + 32),
            stop=frozenset({EOS}),
            force=self._force_filler if mode == "thinking" and task.trace == "jittered" else None,
        )
        rows = [row for split in SPLITS for row in record[split]]
        self._gaps = [row["gaps"] for row in rows]
        queries, windows = (
            torch.tensor([self.vocabulary.encode(row[key]) for row in rows]) for key in ("query", "window")
        )
        sequences = self.layout.render(Inputs(queries, windows, torch.tensor(self._gaps))).tokens.tolist()
        examples = [
            self._example(tokens[: tokens.index(EOS) + 1], task.window, index, row["block"])
            for index, (tokens, row) in enumerate(zip(sequences, rows, strict=True))
        ]
        edge = len(record["selection"])
        self._examples = {"selection": examples[:edge], "evaluation": examples[edge:]}

    def examples(self, split: Split) -> Sequence[Example]:
        return self._examples[split]

    def with_output(self, example: Example, output: Sequence[int]) -> Example:
        tokens, start = example.tokens[: example.prompt_length] + tuple(output), example.prompt_length - 1
        in_prompt = {name: example.spans[name] for name in ("passage", "needle")}
        return replace(example, tokens=tokens, spans=in_prompt | find_spans(self.layout, tokens[start:], start))

    def score(self, example: Example, output: Sequence[int]) -> Score:
        needles = [example.tokens[position] for position in example.positions("needle")]
        return score_output(self.layout, needles, [example.tokens[example.prompt_length - 1], *output])

    def spell(self, tokens: Sequence[int]) -> list[str]:
        return self.vocabulary.spell(tokens)

    def is_content(self, token: int) -> bool:
        return token in self.vocabulary.characters

    def with_length(self, example: Example, length: int) -> Example:
        rng = np.random.default_rng([example.labels["input"], length])
        passage, background = (
            example.positions("passage"),
            _background(example, len(example.spans["passage"][0]) - length),
        )
        if length <= len(passage):
            dropped = set(rng.choice(background, len(passage) - length, replace=False))
            return self._with_passage(example, [position for position in passage if position not in dropped])
        positions = rng.choice(background, length)
        positions[np.sort(rng.choice(length, len(passage), replace=False))] = passage
        return self._with_passage(example, positions.tolist())

    def shifted(self, example: Example, by: int) -> Example:
        """Appendix G.3's alignment: drop the last background characters, or repeat the very last."""
        passage, background = example.positions("passage"), _background(example, -by)
        if by < 0:
            return self._with_passage(example, [position for position in passage if position not in background[by:]])
        return self._with_passage(example, sorted(passage + background[-1:] * by))

    def _with_passage(self, example: Example, positions: Sequence[int]) -> Example:
        (passage,) = example.spans["passage"]
        window = [example.tokens[position] for position in positions]
        tokens = [*example.tokens[: passage.start], *window, *example.tokens[passage.stop :]]
        return self._example(tokens, len(window), example.labels["input"], example.group)

    def _example(self, tokens: Sequence[int], window: int, index: int, block: int) -> Example:
        passage = range(self.layout.window_start, self.layout.window_start + window)
        targets = tokens[2 : passage.start - 1]
        needles = [range(position, position + 1) for position in passage if tokens[position] in targets]
        spans = {"passage": [passage], "needle": needles} | find_spans(
            self.layout, tokens[passage.stop :], passage.stop
        )
        return Example(tuple(tokens), passage.stop + 1, spans, {"count": len(needles), "input": index}, block)

    def _force_filler(self, example: Example, generated: Sequence[int]) -> int | None:
        """The jittered trace's harness: this input's gap after each item, then fillers up to `<Ans>`'s place."""
        output, filler = [*example.output, *generated], self.vocabulary.filler
        if END_THINK in output:
            tags = 4  # <Think> is part of the prompt, and <Ans>, the count and <EOS> are still to come.
            return filler if len(output) < self.layout.longest_output - tags else None
        items, gaps = output.count(SEP), self._gaps[example.labels["input"]]
        since_item = output[::-1].index(SEP) - 1 if items else len(output)
        return filler if items < len(gaps) and 0 <= since_item < gaps[items] else None


def _background(example: Example, to_drop: int) -> list[int]:
    background = example.outside("passage", "needle")
    if len(background) < max(to_drop, 1):
        raise NotMeasurable("The passage has too few characters beside its needles to change its length.")
    return background
