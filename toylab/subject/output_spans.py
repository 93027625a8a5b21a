"""Lets an edit name a span of the output, such as the trace, while that output is still being generated.

A task may recognise a span only by what follows it: the token before a number is the answer query. So:

1. The model writes, with only the prompt's tokens edited. Conditions that edit none of those share one output.
2. The task finds the spans in that output, and their tokens are marked to be edited.
3. The model writes again from the first token whose mark has changed, since nothing before it can differ.

Steps 2 and 3 repeat until the edited tokens are the spans' tokens. Each round settles the earliest token on which the
two differ. Later ones are a guess for the next round.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple

from toylab.subject.generation import Output
from toylab.subject.interventions import EVERYWHERE, Condition, Edit, Onward, Positions
from toylab.subject.places import no_such_span
from toylab.tasks.example import Example
from toylab.tasks.task import Task

Write = Callable[
    [Sequence[Example], Sequence[Condition], Collection[str], Mapping[int, Output]], Mapping[tuple[int, int], Output]
]
"""Takes examples, conditions, the names of spans that may lie beyond the examples' own tokens, and the first tokens of
each output that is wanted, by example. Gives the outputs by condition and example."""


class _Followed(NamedTuple):
    """A span that a condition names. Of the start of an `Onward`, only the first token matters."""

    name: str
    first_only: bool
    condition: int

    @property
    def alias(self) -> str:
        """The name under which the tokens to be edited are put among an example's spans."""
        return f"{self.name} ({'start' if self.first_only else 'all'}, in condition {self.condition + 1})"


Mark = tuple[int, _Followed]


@dataclass
class _Draft:
    """One example's output under one condition, and the tokens that are edited. Those up to `settled` are final."""

    example: Example
    followed: Collection[_Followed]
    output: Output = ()
    """Until the draft is `final`, only the first tokens, which no further round will change."""
    final: bool = False
    settled: Mark | tuple[int] = (-1,)

    def __post_init__(self) -> None:
        self.marks = self._found(self.example)
        self.whole = self.example

    def spans(self) -> dict[str, list[range]]:
        return {
            span.alias: [range(position, position + 1) for position, of in sorted(self.marks) if of == span]
            for span in self.followed
        }

    def revise(self, output: Output, task: Task) -> None:
        """Take a new output, and follow the spans in it."""
        self.output, self.final = output, True
        if not self.followed:
            return
        self.whole = task.with_output(self.example, self.example.output + output)
        kept = {mark for mark in self.marks if mark <= self.settled}
        started = {span for _, span in kept if span.first_only}
        found = {mark for mark in self._found(self.whole) if mark > self.settled and mark[1] not in started}
        differences = (self.marks - kept) ^ found
        if not differences:
            return
        # An edit may destroy the very output by which its token was recognised. So a token that was found while
        # unedited stays in, and one that was only guessed is tried again without its edit.
        first = min(differences)
        if first in found:
            self.settled = first
        self.marks = kept | found
        unchanged = first[0] + 1 - len(self.example.tokens)
        self.output, self.final = output[:-1][: max(0, unchanged)], False

    def _found(self, whole: Example) -> set[Mark]:
        ran = max(len(self.example.tokens), len(whole.tokens) - 1)  # The last generated token is never an input.
        marks: set[Mark] = set()
        for span in self.followed:
            positions = sorted({*self.example.positions(span.name), *whole.positions(span.name)})
            marks |= {(position, span) for position in positions[: 1 if span.first_only else None] if position < ran}
        return marks


class SpanFollower:
    """`conditions` are those given, with each span's name replaced by that of its marks, which `marked` supplies."""

    def __init__(self, task: Task, examples: Sequence[Example], conditions: Sequence[Condition]) -> None:
        self._task, self._examples = task, examples
        self._followed: list[dict[str, _Followed]] = [{} for _ in conditions]
        self.conditions = [[self._aliased(edit, index) for edit in edits] for index, edits in enumerate(conditions)]
        self.awaited = {alias for followed in self._followed for alias in followed}
        self._drafts = [[_Draft(example, followed.values()) for example in examples] for followed in self._followed]

    def marked(self) -> list[Example]:
        return [
            replace(example, spans={**example.spans, **{k: v for draft in drafts for k, v in draft.spans().items()}})
            for example, drafts in zip(self._examples, zip(*self._drafts, strict=True), strict=True)
        ]

    def generate(self, write: Write) -> list[list[Output]]:
        """The outputs, as `[condition][example]`."""
        while due := [index for index, drafts in enumerate(self._drafts) if not all(d.final for d in drafts)]:
            self._round(write, due)
        for followed, drafts in zip(self._followed, self._drafts, strict=True):
            marked = {span for draft in drafts for _, span in draft.marks}
            for span in followed.values():
                if span not in marked:
                    remark = "That is with the model's outputs, whose last tokens are never run."
                    raise no_such_span(span.name, [draft.whole for draft in drafts], remark)
        return [[draft.output for draft in drafts] for drafts in self._drafts]

    def _round(self, write: Write, due: list[int]) -> None:
        editing = [condition for condition in due if self._edits_something(condition)]
        conditions = [self.conditions[condition] for condition in editing]
        if len(editing) < len(due):
            conditions.append([])
        known: dict[int, Output] = {}
        for example in range(len(self._examples)):
            drafts = [self._drafts[condition][example] for condition in due]
            if beginnings := [draft.output for draft in drafts if not draft.final]:
                known[example] = _common_start(beginnings)

        outputs = write(self.marked(), conditions, self.awaited, known)
        for condition in due:
            index = editing.index(condition) if condition in editing else len(editing)
            for example, draft in enumerate(self._drafts[condition]):
                if not draft.final:
                    draft.revise(outputs[index, example], self._task)

    def _edits_something(self, condition: int) -> bool:
        places = (
            edit.where.start if isinstance(edit.where, Onward) else edit.where for edit in self.conditions[condition]
        )
        has_marks = any(draft.marks for draft in self._drafts[condition])
        return has_marks or not all(isinstance(place, str) and place in self.awaited for place in places)

    def _aliased(self, edit: Edit, condition: int) -> Edit:
        def alias_of(place: Positions, first_only: bool = False) -> Positions:
            if not isinstance(place, str) or place == EVERYWHERE:
                return place
            span = _Followed(str(place), first_only, condition)
            self._followed[condition][span.alias] = span
            return span.alias

        def moved(place: Positions | Onward) -> Positions | Onward:
            return replace(place, start=alias_of(place.start, True)) if isinstance(place, Onward) else alias_of(place)

        return edit.changed(where=moved(edit.where), keys=None if edit.keys is None else moved(edit.keys))


def _common_start(outputs: Sequence[Output]) -> Output:
    agreed = takewhile(lambda tokens: len(set(tokens)) == 1, zip(*outputs, strict=False))
    return tuple(tokens[0] for tokens in agreed)
