"""One input with its right output, kept beside the tables so that the report can show what the task is."""

from itertools import combinations, groupby, pairwise
from statistics import median_high

from toylab.study.study import Context
from toylab.study.tables import Row
from toylab.tasks.example import Example
from toylab.tasks.spans import Span
from toylab.tasks.task import Task

NAME = "worked-example"
FILE = "worked_example.jsonl"
LONGEST_STRETCH = 600
"""In characters. A longer stretch of a prompt without a needle is shown by its two ends."""


def worked_example(context: Context, generate: bool) -> Row:
    """Of the inputs with the median number of needles, the first whose needles vary most. Its outcome plays no part."""
    task = context.task
    examples = next(task.cells())
    median = median_high(len(_needles(example)) for example in examples)
    example = min((example for example in examples if len(_needles(example)) == median), key=_sameness)
    row = {"labels": dict(example.labels), "prompt": _stretches(task, example), "gold": task.text(example.output)}
    if not generate:
        return row
    (output,) = context.generator.generate([example.prompt()], task.decoding)
    return row | {"output": task.text(output), "correct": bool(task.score(example, output).correct)}


def _needles(example: Example) -> list[tuple[int, ...]]:
    return [tuple(example.tokens[span.start : span.stop]) for span in example.spans.get(Span.NEEDLE, ())]


def _sameness(example: Example) -> tuple[int, int]:
    """How many pairs of needles are alike, and then how many of those are neighbours."""
    needles = _needles(example)
    return sum(a == b for a, b in combinations(needles, 2)), sum(a == b for a, b in pairwise(needles))


def _stretches(task: Task, example: Example) -> list[tuple[str, bool]]:
    """The prompt's text in pieces, each with whether it is a needle."""
    pieces = [task.separator + piece for piece in task.spell(example.tokens[: example.prompt_length])]
    needles = set(example.positions(Span.NEEDLE))
    kept = LONGEST_STRETCH // 3
    stretches = []
    for is_needle, positions in groupby(range(len(pieces)), lambda position: position in needles):
        text = "".join(pieces[position] for position in positions)
        if len(text) > LONGEST_STRETCH:
            text = f"{text[:kept]} […] {text[-kept:]}"
        stretches.append((text, is_needle))
    return stretches
