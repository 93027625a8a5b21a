"""Aligned pairs of needles inputs. They are changed token by token, so that nothing else moves."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from random import Random
from typing import TYPE_CHECKING

from toylab.papers.counting.needles.records import NAMES
from toylab.tasks import Contrast, Example, Pair, Span, background, continuation

if TYPE_CHECKING:
    from toylab.papers.counting.needles.task import NeedlesTask

CHANGED = "changed_needle"
CONTEXT = 4
"""How many tokens before a span are enough to tokenise it as it was."""


def needles_contrasts(task: "NeedlesTask", examples: Sequence[Example], count: int) -> list[Contrast]:
    def contrast(name: str, description: str, pair: Callable[["NeedlesTask", Example], Pair | None]) -> Contrast:
        shuffled = Random(0).sample(list(examples), len(examples))
        pairs = filter(None, (pair(task, example) for example in shuffled))
        spans = [CHANGED, Span.NEEDLE, Span.PASSAGE]
        if task.mode != "nonthinking":
            spans.append(Span.ITEM)
        return Contrast(name, description, tuple(map(str, spans)), list(islice(pairs, count)))

    if task.mode != "nonthinking":
        return [contrast("next_item", "A record gets another name, and its item in the trace is predicted.", _item)]
    if task.settings.question == "kth":
        return [contrast("answer", "The record asked for gets another name, and the answer is predicted.", _kth)]
    return [contrast("answer", "The last record becomes background text, and the count is predicted.", _one_fewer)]


def _one_fewer(task: "NeedlesTask", example: Example) -> Pair | None:
    question = task.question_of(example)
    last = max(index for index, record in enumerate(question.records) if record.domain == question.domain)
    needle = example.spans[Span.NEEDLE][last]
    ordinary = [example.tokens[position] for position in background(example)[: len(needle)]]
    if len(ordinary) < len(needle):
        return None
    answers = task.answer_tokens(question.answer), task.answer_tokens(question.answer - 1)
    return _pair(example.prompt(), needle, ordinary, *answers)


def _kth(task: "NeedlesTask", example: Example) -> Pair | None:
    return _renamed(task, example, example.labels["count"] - 1, example.spans[Span.ANSWER][0])


def _item(task: "NeedlesTask", example: Example) -> Pair | None:
    index = Random(example.labels["input"]).randrange(len(example.spans[Span.ITEM]))
    return _renamed(task, example, index, example.spans[Span.ITEM_CONTENT][index])


def _renamed(task: "NeedlesTask", example: Example, index: int, mention: range) -> Pair | None:
    """The `index`-th record under a name of as many tokens. The output names that record at `mention`."""
    records, needle = task.question_of(example).records, example.spans[Span.NEEDLE][index]
    old = records[index]

    def with_name(span: range, name: str) -> tuple[int, ...]:
        pieces = task.spell(example.tokens[span.start - CONTEXT : span.stop])
        return continuation(
            task.tokenizer, "".join(pieces[:CONTEXT]), "".join(pieces[CONTEXT:]).replace(old.name, name)
        )

    if any(with_name(span, old.name) != example.tokens[span.start : span.stop] for span in (needle, mention)):
        return None
    unused = [name for name in NAMES[old.domain] if name not in {record.name for record in records}]
    for name in Random(example.labels["input"]).sample(unused, len(unused)):
        if len(changed := with_name(needle, name)) == len(needle):
            due = with_name(mention, old.name), with_name(mention, name)
            return _pair(example.through(mention.start - 1), needle, changed, *due)
    return None


def _pair(prefix: Example, needle: range, changed: Sequence[int], right: Sequence[int], wrong: Sequence[int]) -> Pair:
    """Both inputs go on as far as the two continuations agree, as those for 10 and 11 may."""
    agreed = next(index for index, (a, b) in enumerate(zip(right, wrong, strict=False)) if a != b)
    tokens = (*prefix.tokens, *right[:agreed])
    clean = replace(prefix, tokens=tokens, spans={**prefix.spans, CHANGED: [needle]})
    corrupted = replace(clean, tokens=(*tokens[: needle.start], *changed, *tokens[needle.stop :]))
    return Pair(clean, corrupted, (right[agreed],), (wrong[agreed],))
