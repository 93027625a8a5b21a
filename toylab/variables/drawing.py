"""Draws the pairs on which a task's `Variable` is tested: those that tell it from its rivals.

A pair is kept only if what the variable predicts for the next step differs from what the base would write anyway, from
what the source writes next, and from what any other variable at the same span predicts.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from random import Random

from toylab.errors import NotMeasurable, UserError
from toylab.tasks import Example, Span, Task, Variable
from toylab.variables.alignment import Interchange

ATTEMPTS = 50
"""For each pair that is wanted."""


@dataclass(frozen=True)
class Moment:
    """One step of one input, with the variable's value there."""

    example: Example
    step: int
    value: Hashable
    places: dict[str, list[int]]

    @property
    def last_place(self) -> int:
        return max(max(positions) for positions in self.places.values())


@dataclass(frozen=True)
class Drawn(Interchange):
    """A pair that also knows both inputs' values, and the base's whole output with each."""

    base_value: Hashable
    source_value: Hashable
    unchanged: Example
    changed: Example


class Drawer:
    """Pairs of some inputs, the same on every call."""

    def __init__(self, task: Task, variable: Variable, examples: Sequence[Example]) -> None:
        self._task, self._variable = task, variable
        self._rivals = [
            each for each in task.causal_variables() if each.at == variable.at and each.name != variable.name
        ]
        self._moments = [moment for example in examples for moment in self._moments_of(example)]
        if not self._moments:
            raise NotMeasurable(f"No input has a value of it at a span '{variable.at}' that a prediction follows.")

    def differing(self, count: int) -> list[Drawn]:
        """Up to so many pairs in which the source has another value."""
        pairs = self._draw(count, lambda base: self._moments, self._telling_pair)
        if not pairs:
            raise NotMeasurable(
                "No pair tells it from its rivals, from a copy of the source, and from no change. More inputs may help."
            )
        return pairs

    def alike(self, count: int) -> list[Drawn]:
        """Up to so many pairs of different inputs with the same value. A swap of that alone changes nothing."""
        by_value = defaultdict(list)
        for moment in self._moments:
            by_value[moment.value].append(moment)
        return self._draw(count, lambda base: by_value[base.value], self._idle_pair)

    def _draw(
        self,
        count: int,
        sources_for: Callable[[Moment], Sequence[Moment]],
        paired: Callable[[Moment, Moment], Drawn | None],
    ) -> list[Drawn]:
        rng, tried = Random(0), set()
        pairs: list[Drawn] = []
        for _ in range(ATTEMPTS * count):
            base = rng.choice(self._moments)
            source = rng.choice(sources_for(base))
            if source.example is base.example or (id(base), id(source)) in tried:
                continue
            tried.add((id(base), id(source)))
            if pair := paired(base, source):
                pairs.append(pair)
            if len(pairs) == count:
                break
        return pairs

    def _moments_of(self, example: Example) -> list[Moment]:
        moments = []
        for step, end in enumerate(example.ends(self._variable.at)):
            places = {name: [end + offset] for name, offset in self._variable.places.items()}
            moment = Moment(example, step, self._variable.value(example, step), places)
            if not isinstance(moment.value, Hashable):
                raise UserError(f"The variable {self._variable.name} has the value {moment.value!r}. Give a tuple.")
            is_inside = end + min(self._variable.offsets) >= 0
            if moment.value is not None and is_inside and _next_step(example, moment.last_place):
                moments.append(moment)
        return moments

    def _telling_pair(self, base: Moment, source: Moment) -> Drawn | None:
        changed = None if source.value == base.value else self._changed(self._variable, base, source.value)
        pair = self._pair(base, source, changed) if changed else None
        if pair is None:
            return None
        others = [base.example]
        for rival in self._rivals:
            value = rival.value(source.example, source.step)
            if value is not None and (other := self._changed(rival, base, value)):
                others.append(other)
        return None if any(_goes_on_with(other, pair.base, pair.expected) for other in others) else pair

    def _idle_pair(self, base: Moment, source: Moment) -> Drawn | None:
        return self._pair(base, source, base.example)

    def _pair(self, base: Moment, source: Moment, changed: Example) -> Drawn | None:
        """None if the changed output has no next step, or if a copy of the source's would pass for it."""
        due = _next_step(changed, base.last_place)
        if not due:
            return None
        start = min(due.start, _first_difference(changed, base.example))
        expected = changed.tokens[start : due.stop]
        cut_source = source.example.through(_next_step(source.example, source.last_place).start - 1)
        if _goes_on_with(source.example, cut_source, expected) and not self._variable.is_output:
            return None
        return Drawn(
            base=base.example.through(start - 1),
            source=cut_source,
            expected=expected,
            in_base=base.places,
            in_source=source.places,
            block=base.example.group,
            base_value=base.value,
            source_value=source.value,
            unchanged=base.example,
            changed=changed,
        )

    def _changed(self, variable: Variable, base: Moment, value: Hashable) -> Example | None:
        """The base with the output that it would have, if the variable took this value."""
        output = variable.then(base.example, base.step, value)
        if output is None:
            return None
        changed = self._task.with_output(base.example, tuple(output))
        if variable is self._variable and _first_difference(changed, base.example) <= base.last_place:
            raise UserError(
                f"At step {base.step}, `then` of the variable {variable.name} changes tokens that are written by the "
                "time of the swap. Return the whole output, with only what follows changed."
            )
        return changed


def _next_step(example: Example, position: int) -> range:
    """What is left after a position of the first item or answer that is not finished by then. It may be nothing."""
    spans = [*example.spans.get(Span.ITEM_CONTENT, ()), *example.spans.get(Span.ANSWER, ())]
    unfinished = (range(max(span.start, position + 1), span.stop) for span in spans if span[-1] > position)
    return next(unfinished, range(0))


def _first_difference(one: Example, other: Example) -> int:
    differing = (at for at, (a, b) in enumerate(zip(one.tokens, other.tokens, strict=False)) if a != b)
    return next(differing, min(len(one.tokens), len(other.tokens)))


def _goes_on_with(whole: Example, start: Example, tokens: tuple[int, ...]) -> bool:
    return whole.tokens[len(start.tokens) :][: len(tokens)] == tokens
