"""The counting task as analysis sees it, rebuilt from what a run stores."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, Literal

import numpy as np
import torch

from toylab.errors import NotMeasurable
from toylab.papers.counting.task.layout import Inputs, Layout
from toylab.papers.counting.task.pairs import counting_contrasts
from toylab.papers.counting.task.scoring import find_spans, score_output
from toylab.papers.counting.task.settings import CountingSettings
from toylab.papers.counting.task.vocabulary import ANS, COUNT_CHAR, END_THINK, SEP, THINK, CountingVocabulary
from toylab.tasks.example import Example
from toylab.tasks.haystack import Budgets, background
from toylab.tasks.pairs import Contrast
from toylab.tasks.spans import Span
from toylab.tasks.task import SPLITS, TYPED, Decoding, Mode, Score, Split
from toylab.tasks.vocabulary import BOS, EOS


class CountingTask:
    """A `HaystackTask` and a `ResizableTask`. Prompts end with the output's first token, which the paper supplies."""

    counts_needles = lists_every_needle = True

    def __init__(self, record: Mapping[str, Any], task: CountingSettings, mode: Mode) -> None:
        self.vocabulary = CountingVocabulary(record["vocabulary"])
        self.layout = Layout(task, mode, self.vocabulary)
        self.decoding = Decoding(
            max_tokens=max(64, self.layout.longest_output + 32),
            stop=frozenset({EOS}),
            force=self._force_filler if mode == "thinking" and task.trace == "jittered" else None,
        )
        self.opening: int | None = THINK if mode == "thinking" else ANS
        self.budgets = Budgets(answer=1, next_item=1, continuation=self.decoding.max_tokens)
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
        return replace(
            example, tokens=tokens, spans={**example.spans, **find_spans(self.layout, tokens[start:], start)}
        )

    def score(self, example: Example, output: Sequence[int]) -> Score:
        needles = [example.tokens[position] for position in example.positions(Span.NEEDLE)]
        return score_output(self.layout, needles, [example.tokens[example.prompt_length - 1], *output])

    def spell(self, tokens: Sequence[int]) -> list[str]:
        return self.vocabulary.spell(tokens)

    def contrasts(self, split: Split, count: int) -> list[Contrast]:
        return counting_contrasts(self, split, count)

    def gaps(self, example: Example) -> list[int]:
        """The fillers before each item of a jittered trace, and after the last."""
        return self._gaps[example.labels.get("input", TYPED)]

    def posed(self, tokens: Sequence[int], text: str) -> Example | None:
        start, is_character = self.layout.window_start, self.vocabulary.characters.__contains__
        query, window = list(tokens[2 : start - 1]), list(takewhile(is_character, tokens[start:]))
        in_form = list(tokens[:start]) == [BOS, COUNT_CHAR, *filter(is_character, query), SEP]
        if not in_form or not window or list(tokens[start + len(window) :][:1]) not in ([], [self.opening]):
            return None
        count = sum(token in query for token in window)
        if not 1 <= count <= self.layout.task.max_count:  # The layout has no room for the right output.
            prompt = [*tokens[: start + len(window)], THINK if self.layout.mode == "thinking" else ANS]
            return replace(self._example(prompt, len(window), TYPED, 0), labels={"count": count})
        padded = window + [BOS] * (self.layout.task.max_count - len(window))  # Rendering needs room for every item.
        inputs = Inputs(torch.tensor([query]), torch.tensor([padded]), torch.tensor([self._gaps[TYPED]]))
        output = self.layout.render(inputs).tokens[0, start + len(padded) :].tolist()
        return self._example([*tokens[: start + len(window)], *output[: output.index(EOS) + 1]], len(window), TYPED, 0)

    def names(self, example: Example, span: Literal["needle", "item"]) -> list[str]:
        return self.spell([example.tokens[end] for end in example.ends(span)])

    def following_items(self, prefix: Example, generated: Sequence[int]) -> list[str]:
        """Up to the first item that is no character."""
        whole = self.with_output(prefix, prefix.output + tuple(generated))
        contents = [whole.tokens[end] for end in whole.ends(Span.ITEM) if end >= len(prefix.tokens)]
        return self.spell(list(takewhile(self.vocabulary.characters.__contains__, contents)))

    def following_answer(self, prefix: Example, generated: Sequence[int]) -> int | None:
        counts = self.vocabulary.counts
        return counts.index(generated[0]) + 1 if generated[0] in counts else None

    def answer_tokens(self, count: int) -> tuple[int, ...]:
        return (self.vocabulary.counts[count - 1],)

    def with_length(self, example: Example, length: int) -> Example:
        rng = np.random.default_rng([example.labels["input"], length])
        passage = example.positions(Span.PASSAGE)
        spare = _spare(example, len(passage) - length)
        if length <= len(passage):
            dropped = set(rng.choice(spare, len(passage) - length, replace=False))
            return self._with_passage(example, [position for position in passage if position not in dropped])
        positions = rng.choice(spare, length)
        positions[np.sort(rng.choice(length, len(passage), replace=False))] = passage
        return self._with_passage(example, positions.tolist())

    def shifted(self, example: Example, by: int) -> Example:
        """Appendix G.3's alignment: drop the last background characters, or repeat the very last."""
        passage, spare = example.positions(Span.PASSAGE), _spare(example, -by)
        if by < 0:
            return self._with_passage(example, [position for position in passage if position not in spare[by:]])
        return self._with_passage(example, sorted(passage + spare[-1:] * by))

    def _with_passage(self, example: Example, positions: Sequence[int]) -> Example:
        (passage,) = example.spans[Span.PASSAGE]
        window = [example.tokens[position] for position in positions]
        tokens = [*example.tokens[: passage.start], *window, *example.tokens[passage.stop :]]
        return self._example(tokens, len(window), example.labels["input"], example.group)

    def _example(self, tokens: Sequence[int], window: int, index: int, block: int) -> Example:
        passage = range(self.layout.window_start, self.layout.window_start + window)
        targets = tokens[2 : passage.start - 1]
        needles = [range(position, position + 1) for position in passage if tokens[position] in targets]
        # A character may be several needles, so the k-th item's source is taken to be the k-th needle.
        spans: dict[str, list[range]] = {Span.PASSAGE: [passage], Span.NEEDLE: needles, Span.ITEM_SOURCE: needles}
        spans |= find_spans(self.layout, tokens[passage.stop :], passage.stop)
        labels = {"count": len(needles), "input": index}
        return Example(tuple(tokens), passage.stop + 1, spans, labels, block, spell=self.vocabulary.spell)

    def _force_filler(self, example: Example, generated: Sequence[int]) -> int | None:
        """The jittered trace's harness: this input's gap after each item, then fillers up to `<Ans>`'s place."""
        output, filler = [*example.output, *generated], self.vocabulary.filler
        if END_THINK in output:
            tags = 4  # <Think> is part of the prompt, and <Ans>, the count and <EOS> are still to come.
            return filler if len(output) < self.layout.longest_output - tags else None
        items, gaps = output.count(SEP), self.gaps(example)
        since_item = output[::-1].index(SEP) - 1 if items else len(output)
        return filler if items < len(gaps) and 0 <= since_item < gaps[items] else None


def _spare(example: Example, to_drop: int) -> list[int]:
    if len(positions := background(example)) < max(to_drop, 1):
        raise NotMeasurable("The passage has too few characters beside its needles to change its length.")
    return positions
