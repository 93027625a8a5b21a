"""A task of one's own as analysis sees it, rebuilt from what a run stores."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from typing import Any

from toylab.tasks.custom import CustomTask, Problem
from toylab.tasks.custom.data import TAGS, parts_of
from toylab.tasks.custom.pairs import custom_contrasts
from toylab.tasks.custom.problems import Problems
from toylab.tasks.example import AnyExample, Example
from toylab.tasks.pairs import Contrast
from toylab.tasks.spans import Span
from toylab.tasks.tagged import LETTERS, tagged_spans
from toylab.tasks.task import SPLITS, TYPED, Decoding, Mode, Score, Split
from toylab.tasks.vocabulary import BOS, EOS, Vocabulary, VocabularyTokenizer

BLOCK = 10
SPARE_TOKENS = 14
"""An output may be so much longer than the longest gold one before it is cut off."""


@dataclass(frozen=True)
class CustomExample(Example):
    problem: Problem = field(kw_only=True)


class StoredCustomTask:
    """Beside a problem's own labels, its examples have `count`, of the needles, and `solution`: the id of the
    answer's first token."""

    def __init__(self, record: Mapping[str, Any], task: CustomTask, mode: Mode) -> None:
        self.settings, self.mode, self.vocabulary = task, mode, Vocabulary(record["vocabulary"])
        self.opening: int | None = self.vocabulary.ids["<Think>" if mode == "thinking" else "<Ans>"]
        self._tokenizer = VocabularyTokenizer(self.vocabulary)
        problems = [Problem(**row) for split in SPLITS for row in record[split]]
        # Where every gold answer or step is a single token, whatever follows that token is no part of it.
        self._answer = "n" if all(isinstance(problem.answer, str) for problem in problems) else "n+"
        self._content = "n" if all(isinstance(step, str) for p in problems for step in p.trace) else "n+"
        examples, edge = list(map(self._example, problems, range(len(problems)))), len(record["selection"])
        self._examples = {"selection": examples[:edge], "evaluation": examples[edge:]}
        self.decoding = Decoding(max(len(example.output) for example in examples) + SPARE_TOKENS, frozenset({EOS}))

    def examples(self, split: Split) -> Sequence[CustomExample]:
        return self._examples[split]

    def example(self, problem: Problem) -> CustomExample:
        """Any problem of the task as an example, with its gold output."""
        return replace(self._example(self._problems.checked(problem), TYPED), group=0)

    def with_output(self, example: AnyExample, output: Sequence[int]) -> AnyExample:
        tokens, start = example.tokens[: example.prompt_length] + tuple(output), example.prompt_length - 1
        item = f"s(?:{self._content}|[^s])" if self.mode == "thinking" else None
        found = tagged_spans(self._letters(tokens[start:]), start, item, self._answer)
        return replace(example, tokens=tokens, spans={**example.spans, **found})

    def score(self, example: Example, output: Sequence[int]) -> Score:
        assert isinstance(example, CustomExample)
        whole = self.with_output(example, output)
        answer = next(iter(self._words(whole, Span.ANSWER)), [])
        correct = bool(answer) and bool(self.settings.judge(example.problem, answer))
        exact = self._words(whole, Span.ITEM_CONTENT) == example.problem.steps if self.mode == "thinking" else None
        letters = self._letters(whole.tokens[example.prompt_length - 1 :])
        malformed = not re.fullmatch(rf"(\[(s{self._content})*])?a{self._answer}e", letters)
        return Score(correct, " ".join(answer) or None, exact, {"malformed": malformed})

    def spell(self, tokens: Sequence[int]) -> list[str]:
        return self._tokenizer.pieces(tokens)

    def contrasts(self, split: Split, count: int) -> Sequence[Contrast]:
        return custom_contrasts(self, split, count)

    def posed(self, tokens: Sequence[int], text: str) -> Example | None:
        """The answer is known only if the prompt is one of the held-out problems."""
        prompt = (BOS, *takewhile(lambda token: token >= len(TAGS), tokens[1:]))
        if tokens[0] != BOS or list(tokens[len(prompt) :][:1]) not in ([], [self.opening]):
            return None
        for example in (example for split in SPLITS for example in self._examples[split]):
            if example.tokens[: example.prompt_length - 1] == prompt:
                return example
        assert self.opening is not None
        spans: dict[str, list[range]] = {Span.PASSAGE: [range(1, len(prompt))]}
        return self.with_output(Example((*prompt, self.opening), len(prompt) + 1, spans, {}, 0), ())

    @cached_property
    def _problems(self) -> Problems:
        return Problems(self.settings)

    def _words(self, example: Example, name: str) -> list[list[str]]:
        return [self.vocabulary.spell(example.tokens[span.start : span.stop]) for span in example.spans[name]]

    def _letters(self, tokens: Sequence[int]) -> str:
        return "".join(LETTERS.get(t, "?") if t in TAGS else "n" for t in self.vocabulary.spell(tokens))

    def _example(self, problem: Problem, index: int) -> CustomExample:
        prompt, trace, answer = map(self.vocabulary.encode, parts_of(problem, self.mode))
        places = {**problem.spans, Span.NEEDLE: problem.needles, Span.ITEM_SOURCE: problem.needles}
        spans = {name: [range(place + 1, place + 2) for place in each] for name, each in places.items()}
        spans[Span.PASSAGE] = [range(1, len(prompt) - 1)]
        labels = {"count": len(problem.needles), **problem.labels, "solution": answer[0], "input": index}
        example = CustomExample(
            tuple(prompt), len(prompt), spans, labels, index // BLOCK, problem=problem, spell=self._tokenizer.pieces
        )
        return self.with_output(example, trace + answer)
