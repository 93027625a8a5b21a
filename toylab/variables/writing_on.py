"""Lets the model write on after one swap, to tell a state that is carried from one that is worked out anew.

A swap that changes the next step also changes the text, which the model may simply read back. So the control is to
force that step with no swap.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pandas as pd

from toylab.study import Measure, Quantity, Row, Rule, estimates, intervals
from toylab.study.claims import Verdict
from toylab.subject import Condition, Subject
from toylab.subject.resuming import CleanRuns
from toylab.tasks import Example, Span, Task
from toylab.variables.alignment import WORKS, Sample, Subspace
from toylab.variables.drawing import Drawn
from toylab.variables.evidence import judged

SHARES = {
    "next_step": "share of freely written next steps that follow the swap",
    "goes_on": "share of those after which the second step follows it too",
    "goes_back": "share of those after which the second step is as it would have been without the swap",
    "text_alone": "share of second steps that follow it if the first is forced, with no swap",
    "to_the_end": "share of those after which the rest of the trace and the answer follow it",
    "answer_follows": "share of those after which the answer follows it, where that would be another",
}
MEASURES = Measure.each(["variable"], **SHARES, beyond_text="second steps that follow the swap, less with text alone")
SPARE_TOKENS = 16

Steps = list[object]
"""What each item says from some item on, and then the answer."""


def rules(variable: str) -> tuple[Rule, Rule, Rule]:
    """That the swap lasts; that the state and not the text carries it; and that it is undone after one step."""

    def rule(text: str, measure: str, above: float) -> Rule:
        return Rule(text, Quantity(f"variables/{measure}", variable=variable), above=above)

    return (
        rule("The second step follows the swap", "goes_on", WORKS),
        rule("It does so more often than after the same text with no swap", "beyond_text", 0.1),
        rule("The second step goes back to the input's own value", "goes_back", WORKS),
    )


def fate(found: pd.DataFrame) -> str:
    """What becomes of a swapped value, in words, from one variable's estimates."""
    lasts, in_state, undone = (judged(rule, found) for rule in rules(""))
    if lasts == Verdict.HOLDS:
        return "carried in the state" if in_state == Verdict.HOLDS else "carried on, as it is by the text alone"
    if undone == Verdict.HOLDS:
        return "worked out anew at the next step"
    if lasts == undone == Verdict.FAILS:
        return "neither carried nor restored"
    return Verdict.NOT_MEASURED.value if lasts == Verdict.NOT_MEASURED else Verdict.UNDECIDED.value


def write_on(subject: Subject, task: Task, runs: CleanRuns, subspace: Subspace, pairs: Sequence[Drawn]) -> pd.DataFrame:
    """A row for each pair that has a step after the next, with `SHARES`. One is NaN where the pair cannot tell."""
    pairs = [pair for pair in pairs if len(_steps(task, pair, pair.changed)) > 1]
    if not pairs:
        return pd.DataFrame()
    left = max(len(whole.tokens) - len(pair.base.tokens) for pair in pairs for whole in (pair.changed, pair.unchanged))
    decoding = replace(task.decoding, max_tokens=min(task.decoding.max_tokens, left + SPARE_TOKENS))

    def written(starts: Sequence[Example], edits: Condition) -> list[Example]:
        outputs = subject.generate(starts, decoding, edits)
        return [task.with_output(start, start.output + own) for start, own in zip(starts, outputs, strict=True)]

    swap = Sample.read(runs, pairs, [subspace.spot]).as_condition(subspace)
    swapped = written([pair.base for pair in pairs], swap)
    forced = written([pair.changed.through(len(pair.base.tokens) + len(pair.expected) - 1) for pair in pairs], [])
    rows = []
    for pair, with_swap, with_text in zip(pairs, swapped, forced, strict=True):
        steps = [_steps(task, pair, whole) for whole in (pair.changed, pair.unchanged, with_swap, with_text)]
        rows.append({"block": pair.block, **_judged(*steps)})
    return pd.DataFrame(rows).reindex(columns=["block", *SHARES]).astype(dict.fromkeys(SHARES, float))


def estimates_of(rows: pd.DataFrame) -> Iterator[Row]:
    """`MEASURES`, from the rows of `write_on` with a column `variable`."""
    yield from estimates(rows, {name: name for name in SHARES}, intervals.proportion, by="variable")
    gain = {"beyond_text": lambda own: own["goes_on"] - own["text_alone"]}
    yield from estimates(rows, gain, intervals.paired_change, by="variable")


def _steps(task: Task, pair: Drawn, whole: Example) -> Steps:
    finished = len(pair.base.spans.get(Span.ITEM_CONTENT, ()))
    items = [task.item(whole, index) for index in range(finished, len(whole.spans.get(Span.ITEM_CONTENT, ())))]
    return [*items, ("answer", task.score(whole, whole.output).answer)]


def _judged(expected: Steps, own: Steps, swapped: Steps, forced: Steps) -> dict[str, float]:
    if swapped[0] != expected[0]:
        return {"next_step": False}
    row: dict[str, float] = {"next_step": True}
    if expected[1:2] != own[1:2]:
        row["goes_on"] = swapped[1:2] == expected[1:2]
        row["goes_back"] = swapped[1:2] == own[1:2]
        row["text_alone"] = forced[1:2] == expected[1:2]
    row["to_the_end"] = swapped == expected if expected[1:] != own[1:] else math.nan
    row["answer_follows"] = swapped[-1] == expected[-1] if expected[-1] != own[-1] else math.nan
    return row
