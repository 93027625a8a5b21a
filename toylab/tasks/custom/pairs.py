"""Clean and corrupted problems of a task of one's own, for patching and circuit discovery."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from random import Random
from typing import TYPE_CHECKING

from toylab.errors import UserError
from toylab.tasks.custom.problems import MARKED
from toylab.tasks.example import Example
from toylab.tasks.pairs import Contrast, Pair
from toylab.tasks.spans import Span
from toylab.tasks.task import Split

if TYPE_CHECKING:
    from toylab.tasks.custom.as_text import TextTask
    from toylab.tasks.custom.task import CustomExample, StoredCustomTask

MOST_OWN_SPANS = 3
CANDIDATES = 200
"""Among so many held-out problems, the most similar is a problem's partner."""


def custom_contrasts(task: "StoredCustomTask | TextTask", split: Split, count: int) -> list[Contrast]:
    """One contrast for the answer, and with a trace, one for the first step in which two problems differ."""
    examples = task.examples(split)
    # In a fixed random order, so that even a few pairs come from several blocks.
    in_turn = sorted(examples, key=lambda example: Random(example.labels["input"]).random())
    partners = list(islice(_partners(task, in_turn), 4 * count))
    named = dict.fromkeys(name for example in examples for name in example.spans)
    own = [name for name in named if name not in MARKED][:MOST_OWN_SPANS]
    targets = {Span.ANSWER: "the first token in which their answers differ"}
    if task.mode == "thinking":
        targets[Span.ITEM_CONTENT] = "the first token in which their traces differ"
    contrasts = []
    for span, predicted in targets.items():
        pairs = [pair for clean, corrupted in partners if (pair := _cut(clean, corrupted, span))][:count]
        wanted = (*own, Span.NEEDLE, Span.PASSAGE, Span.TRACE)
        spans = tuple(str(name) for name in wanted if any(pair.clean.spans.get(name) for pair in pairs))
        description = f"The corrupted input is another problem of the same length, and the model predicts {predicted}."
        contrasts.append(Contrast("answer" if span == Span.ANSWER else "step", description, spans, pairs))
    return contrasts


def _partners(
    task: "StoredCustomTask | TextTask", examples: Sequence["CustomExample"]
) -> Iterator[tuple[Example, Example]]:
    aligned: dict[tuple[int, ...], list[CustomExample]] = defaultdict(list)
    for example in examples:
        aligned[_shape(example)].append(example)
    for clean in examples:
        given = task.settings.corrupted(clean.problem, Random(f"{task.settings.seed} {clean.labels['input']}"))
        if given is not None:
            if len(given.prompt) != len(clean.problem.prompt):
                raise UserError(f"corrupted of {task.settings.name} changes a prompt's length. Keep it as long.")
            yield clean, task.example(given)
            continue
        others = (each for each in aligned[_shape(clean)] if each.problem.answer != clean.problem.answer)
        if candidates := list(islice(others, CANDIDATES)):
            yield clean, min(candidates, key=partial(_differences, clean))


def _shape(example: Example) -> tuple[int, ...]:
    return example.prompt_length, *example.ends(Span.ANSWER_QUERY)


def _differences(first: Example, second: Example) -> int:
    return sum(a != b for a, b in zip(first.tokens[: first.prompt_length], second.tokens, strict=False))


def _cut(clean: Example, corrupted: Example, span: str) -> Pair | None:
    """Both, up to the first token of the span in which they differ."""
    for position, other in zip(clean.positions(span), corrupted.positions(span), strict=False):
        if position != other:
            break
        if (right := clean.tokens[position]) != (wrong := corrupted.tokens[position]):
            return Pair(clean.through(position - 1), corrupted.through(position - 1), (right,), (wrong,))
    return None
