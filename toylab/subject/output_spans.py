"""Lets an edit name a span of the output, such as the trace, while that output is still being generated.

A task may recognise a span only by what follows it: the token before a number is the answer query. So the model
generates, the task finds the spans, and the model generates again with edits there, until the edited tokens are the
span's tokens. Each round settles the earliest token on which the two differ. Later ones are a guess for the next.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from toylab.subject.interventions import EVERYWHERE, Condition, Edit, Onward, Positions
from toylab.subject.places import no_such_span
from toylab.tasks.example import Example
from toylab.tasks.task import Task

Outputs = list[tuple[int, ...]]


class _Followed(NamedTuple):
    """A span that an edit names. Of the start of an `Onward`, only the first token matters."""

    name: str
    first_only: bool

    @property
    def alias(self) -> str:
        """The name under which the tokens to be edited are put among an example's spans."""
        return f"{self.name} ({'start' if self.first_only else 'all'})"


Mark = tuple[int, _Followed]


@dataclass
class _Marks:
    """The tokens of one example that are edited. Those up to `settled` are final."""

    example: Example
    followed: Collection[_Followed]
    settled: Mark | tuple[int] = (-1,)

    def __post_init__(self) -> None:
        self.marks = self._found(self.example)

    def marked(self) -> Example:
        spans = {
            span.alias: [range(position, position + 1) for position, of in sorted(self.marks) if of == span]
            for span in self.followed
        }
        return replace(self.example, spans={**self.example.spans, **spans})

    def revise(self, whole: Example) -> bool:
        """Follow the spans of the example with its output. Returns whether it must be generated again."""
        final = {mark for mark in self.marks if mark <= self.settled}
        started = {span for _, span in final if span.first_only}
        found = {mark for mark in self._found(whole) if mark > self.settled and mark[1] not in started}
        differences = (self.marks - final) ^ found
        if not differences:
            return False
        # An edit may destroy the very output by which its token was recognised. So a token that was found while
        # unedited stays in, and one that was only guessed is tried again without its edit.
        if (first := min(differences)) in found:
            self.settled = first
        self.marks = final | found
        return True

    def _found(self, whole: Example) -> set[Mark]:
        ran = max(len(self.example.tokens), len(whole.tokens) - 1)  # The last generated token is never an input.
        marks: set[Mark] = set()
        for span in self.followed:
            positions = sorted({*self.example.positions(span.name), *whole.positions(span.name)})
            marks |= {(position, span) for position in positions[: 1 if span.first_only else None] if position < ran}
        return marks


def generate_following_spans(
    generate: Callable[[Sequence[Example], Condition, Collection[str]], Outputs],
    task: Task,
    examples: Sequence[Example],
    edits: Condition,
) -> Outputs:
    """`generate` takes examples, edits, and the names of spans that may lie beyond the examples' own tokens."""
    followed: dict[str, _Followed] = {}

    def aliased(place: Positions, first_only: bool = False) -> Positions:
        if not isinstance(place, str) or place == EVERYWHERE:
            return place
        span = _Followed(str(place), first_only)
        followed[span.alias] = span
        return span.alias

    def moved(place: Positions | Onward) -> Positions | Onward:
        return replace(place, start=aliased(place.start, True)) if isinstance(place, Onward) else aliased(place)

    def redirected(edit: Edit) -> Edit:
        return replace(edit, where=moved(edit.where), keys=None if edit.keys is None else moved(edit.keys))

    edits = [redirected(edit) for edit in edits]
    if not followed:
        return generate(examples, edits, ())
    rows = [_Marks(example, followed.values()) for example in examples]
    while True:
        outputs = generate([row.marked() for row in rows], edits, followed)
        wholes = [task.with_output(e, e.output + output) for e, output in zip(examples, outputs, strict=True)]
        revised = [row.revise(whole) for row, whole in zip(rows, wholes, strict=True)]
        if not any(revised):
            break
    for span in followed.values():
        if not any(of == span for row in rows for _, of in row.marks):
            raise no_such_span(span.name, wholes, "That is with the model's outputs, whose last tokens are never run.")
    return outputs
