"""A task of one's own as analysis sees it, rebuilt from what a run stores."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from toylab.errors import NotMeasurable
from toylab.tasks.custom import CustomTask, Problem
from toylab.tasks.custom.data import TAGS, parts_of
from toylab.tasks.example import Example
from toylab.tasks.haystack import Budgets
from toylab.tasks.tagged import LETTERS, tagged_spans
from toylab.tasks.task import SPLITS, Decoding, Mode, Score, Split
from toylab.tasks.vocabulary import EOS, Vocabulary

BLOCK = 10


class StoredCustomTask:
    """A `HaystackTask` whose answer is a token, and not a count: its id is the label `solution`."""

    counts_needles, lists_every_needle = False, True

    def __init__(self, record: Mapping[str, Any], task: CustomTask, mode: Mode) -> None:
        self.vocabulary, self.mode = Vocabulary(record["vocabulary"]), mode
        self._problems = [Problem(**row) for split in SPLITS for row in record[split]]
        self.decoding = Decoding(2 * max(len(problem.trace) for problem in self._problems) + 16, frozenset({EOS}))
        self.budgets = Budgets(answer=1, next_item=1, continuation=self.decoding.max_tokens)
        examples, edge = list(map(self._example, range(len(self._problems)))), len(record["selection"])
        self._examples = {"selection": examples[:edge], "evaluation": examples[edge:]}

    def examples(self, split: Split) -> Sequence[Example]:
        return self._examples[split]

    def with_output(self, example: Example, output: Sequence[int]) -> Example:
        tokens, start = example.tokens[: example.prompt_length] + tuple(output), example.prompt_length - 1
        found = tagged_spans(self._letters(tokens[start:]), start, "s[^s]" if self.mode == "thinking" else None)
        return replace(example, tokens=tokens, spans={**example.spans, **found})

    def score(self, example: Example, output: Sequence[int]) -> Score:
        whole, problem = self.with_output(example, output), self._problems[example.labels["input"]]
        answer = next(iter(self.vocabulary.spell(whole.tokens[end] for end in whole.ends("answer"))), None)
        letters = self._letters(whole.tokens[example.prompt_length - 1 :])
        exact = self.names(whole, "item") == problem.trace if self.mode == "thinking" else None
        return Score(
            answer == problem.answer, answer, exact, {"malformed": not re.fullmatch(r"(\[(sn)*])?ane", letters)}
        )

    def spell(self, tokens: Sequence[int]) -> list[str]:
        return [f" {token}" for token in self.vocabulary.spell(tokens)]

    def names(self, example: Example, span: Literal["needle", "item"]) -> list[str]:
        """A needle is named by what the trace makes of it."""
        if span == "needle" and (trace := self._problems[example.labels["input"]].trace):
            return list(trace)
        return self.vocabulary.spell(example.tokens[end] for end in example.ends(span))

    def following_items(self, prefix: Example, generated: Sequence[int]) -> list[str]:
        whole = self.with_output(prefix, prefix.output + tuple(generated))
        names = zip(self.names(whole, "item"), whole.ends("item"), strict=True)
        return [name for name, end in names if end >= len(prefix.tokens) and name not in TAGS]

    def following_answer(self, prefix: Example, generated: Sequence[int]) -> int | None:
        return generated[0] if generated[0] >= len(TAGS) else None

    def answer_tokens(self, count: int) -> tuple[int, ...]:
        raise NotMeasurable("The task's answer is no count.")

    def shifted(self, example: Example, by: int) -> Example:
        raise NotMeasurable("The task's prompt cannot change its length.")

    def _letters(self, tokens: Sequence[int]) -> str:
        return "".join(LETTERS.get(t, "?") if t in TAGS else "n" for t in self.vocabulary.spell(tokens))

    def _example(self, index: int) -> Example:
        problem = self._problems[index]
        prompt, trace, answer = map(self.vocabulary.encode, parts_of(problem, self.mode))
        places = {**problem.spans, "needle": problem.needles, "item_source": problem.needles}
        spans = {name: [range(place + 1, place + 2) for place in each] for name, each in places.items()}
        spans["passage"] = [range(1, len(prompt) - 1)]
        labels = {"count": len(problem.needles), **problem.labels, "solution": answer[0], "input": index}
        return self.with_output(Example(tuple(prompt), len(prompt), spans, labels, index // BLOCK), trace + answer)
