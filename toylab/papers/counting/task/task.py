"""The counting task: how many characters of a window belong to a target set?"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

import numpy as np

from toylab.papers.counting.counts import PATHWAY, Budgets, HaystackTask
from toylab.papers.counting.task.layout import ANS, COUNT_CHAR, END_THINK, SEP, THINK, CountingVocabulary, Layout
from toylab.papers.counting.task.pairs import counting_contrasts
from toylab.papers.counting.task.scoring import find_spans, score_output
from toylab.papers.counting.task.settings import CountingSettings
from toylab.papers.counting.variables import count_variable
from toylab.tasks import (
    BOS,
    EOS,
    SPLITS,
    TYPED,
    Contrast,
    Decoding,
    Example,
    Mode,
    NotMeasurable,
    Record,
    Score,
    Span,
    Split,
    TrainingData,
    UserError,
    Variable,
    VocabularyTokenizer,
    background,
    presets_in,
)


class CountingTask(HaystackTask):
    """Prompts end with the output's first token, which the paper supplies."""

    name = "counting"
    about = (
        "The prompt names a few target characters and gives a passage. Each place where a target occurs is a needle, "
        "and the answer is the number of needles. Non-thinking answers at once. Thinking first lists the needles in "
        "order, in a trace."
    )
    Settings = CountingSettings
    usual = ("behavior", "heads", "geometry", "ablation", "sources", "discovery", "variables", "transplant", *PATHWAY)
    followed = ("behavior", "heads", "geometry")
    studies = "toylab.papers.counting.studies"
    trainable = True
    presets = presets_in(Path(__file__).parents[1] / "presets")
    default_preset = "fast"
    level_name = "window"
    resizable = True
    vocabulary: CountingVocabulary

    @classmethod
    def check_mode(cls, settings: CountingSettings, mode: str) -> None:
        if mode == "nonthinking" and settings.trace != "paper":
            raise UserError(f"task.trace={settings.trace} cannot apply without a trace. Use mode=thinking.")

    @classmethod
    def training_data(cls, settings: CountingSettings, mode: Mode, corpus: str = "") -> TrainingData:
        from toylab.papers.counting.task.data import CountingData  # It imports torch.

        return CountingData(corpus, settings, mode)

    @classmethod
    def needed_precision(cls, settings: CountingSettings, experiment: str) -> float | None:
        """Two accuracies with this precision give their difference one that is inside the claims' margin of 0.05."""
        has_papers_inputs = experiment == "paper" and settings.evaluation_blocks == CountingSettings().evaluation_blocks
        return 0.03 if has_papers_inputs else None

    @classmethod
    def changes_for_inputs(cls, settings: CountingSettings, inputs: int) -> dict[str, Any]:
        """Blocks are drawn one after the other, so the stored ones stay the first."""
        return {"evaluation_blocks": math.ceil(inputs / len(settings.drawn_counts))}

    @classmethod
    def test_data(
        cls, settings: CountingSettings, changes: Mapping[str, Any], mode: Mode, record: Record, corpus: str = ""
    ) -> TrainingData:
        """A test also keeps the run's target sets."""
        from toylab.papers.counting.task.data import CountingData

        return CountingData(corpus, cls.changed(settings, changes), mode, trained=record)

    @classmethod
    def from_record(cls, record: Record, settings: CountingSettings, mode: Mode) -> "CountingTask":
        return cls(record, settings, mode)

    def __init__(self, record: Mapping[str, Any], task: CountingSettings, mode: Mode) -> None:
        self.vocabulary = CountingVocabulary(record["vocabulary"])
        self.tokenizer = VocabularyTokenizer(self.vocabulary)
        self.layout = Layout(task, mode, self.vocabulary)
        self.decoding = Decoding(
            max_tokens=max(64, self.layout.longest_output + 32),
            stop=frozenset({EOS}),
            force=self._force_filler if mode == "thinking" and task.trace == "jittered" else None,
        )
        self.opening: int = THINK if mode == "thinking" else ANS
        self.budgets = Budgets(answer=1, next_item=1, continuation=self.decoding.max_tokens)
        rows = [row for split in SPLITS for row in record[split]]
        self._gaps = [row["gaps"] for row in rows]
        encode = self.vocabulary.encode
        examples = [
            self.solved(encode(row["query"]), encode(row["window"]), index, row["block"])
            for index, row in enumerate(rows)
        ]
        edge = len(record["selection"])
        self._examples = {"selection": examples[:edge], "evaluation": examples[edge:]}

    def examples(self, split: Split) -> Sequence[Example]:
        return self._examples[split]

    def with_output(self, example: Example, output: Sequence[int]) -> Example:
        tokens = example.tokens[: example.prompt_length] + tuple(output)
        opening = example.prompt_length - 1
        found = find_spans(self.layout, tokens[opening:], opening)
        return replace(example, tokens=tokens, spans={**example.spans, **found})

    def score(self, example: Example, output: Sequence[int]) -> Score:
        needles = [example.tokens[position] for position in example.positions(Span.NEEDLE)]
        return score_output(self.layout, needles, [example.tokens[example.prompt_length - 1], *output])

    def contrasts(self, split: Split, count: int) -> list[Contrast]:
        return counting_contrasts(self, split, count)

    def causal_variables(self) -> list[Variable]:
        return [*super().causal_variables(), count_variable(self)]

    def gaps(self, example: Example) -> list[int]:
        """The fillers before each item of a jittered trace, and after the last."""
        return self._gaps[example.labels.get("input", TYPED)]

    def solved(self, query: Sequence[int], window: Sequence[int], index: int, block: int) -> Example:
        """An input with its right output. `index` is its label `input`."""
        needles = [token for token in window if token in query]
        output = self.layout.gold_output(needles, self._gaps[index])
        return self._example([BOS, COUNT_CHAR, *query, SEP, *window, *output], len(window), index, block)

    def listing(self, example: Example, items: Sequence[int]) -> Example:
        """The example with a well-formed output that lists these characters, whatever its needles are."""
        return self.with_output(example, self.layout.gold_output(items, self.gaps(example))[1:])

    def recognise(self, tokens: Sequence[int]) -> Example | None:
        start, characters = self.layout.window_start, self.vocabulary.characters
        query = [token for token in tokens[2 : start - 1] if token in characters]
        window = list(takewhile(lambda token: token in characters, tokens[start:]))
        prompt = [BOS, COUNT_CHAR, *query, SEP, *window, self.opening]
        typed = list(tokens[: len(prompt)])
        if not window or typed not in (prompt, prompt[:-1]):
            return None
        count = sum(token in query for token in window)
        if 1 <= count <= self.layout.task.max_count:
            return self.solved(query, window, TYPED, 0)
        # The model has no token for the answer, so there is no right output.
        return replace(self._example(prompt, len(window), TYPED, 0), labels={"count": count})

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
        # An item is <Sep> and one character, so this is -1 while the character is still due.
        fillers_so_far = output[::-1].index(SEP) - 1 if items else len(output)
        return filler if items < len(gaps) and 0 <= fillers_so_far < gaps[items] else None


def _spare(example: Example, to_drop: int) -> list[int]:
    """The positions of the background, if there are enough of them."""
    if len(positions := background(example)) < max(to_drop, 1):
        raise NotMeasurable("The passage has too few characters beside its needles to change its length.")
    return positions
