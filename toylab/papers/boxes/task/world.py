"""The simulator: what a story's phrases do to the boxes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

Contents = tuple[str, ...]
"""In the order of arrival."""
State = Mapping[int, Contents]
ABSENT, EXISTS, REMOVED = range(3)
"""The tags of a box and an object."""


class IllegalPhrase(ValueError):
    pass


class Phrase(NamedTuple):
    """Objects leave the box `source` and enter the box `target`. With `unnamed`, the text says "the contents"."""

    kind: Literal["description", "put", "remove", "move"]
    objects: Contents
    source: int | None = None
    target: int | None = None
    unnamed: bool = False

    @property
    def boxes(self) -> tuple[int, ...]:
        return tuple(box for box in (self.source, self.target) if box is not None)

    def tags(self) -> dict[tuple[int, str], int]:
        return {(box, name): EXISTS if box == self.target else REMOVED for box in self.boxes for name in self.objects}


def after(state: State, phrase: Phrase, lenient: bool = False) -> State:
    """With `lenient`, a name may be in several boxes, and taking what is not there does nothing."""
    new, moving = dict(state), phrase.objects
    if phrase.source is not None:
        held = state.get(phrase.source, ())
        moving = tuple(name for name in moving if name in held)
        new[phrase.source] = tuple(name for name in held if name not in moving)
    if not lenient:
        twice = phrase.source is None and any(name in held for held in state.values() for name in moving)
        if twice or moving != phrase.objects or phrase.source == phrase.target:
            raise IllegalPhrase(phrase)
    if phrase.target is not None:
        new[phrase.target] = tuple(dict.fromkeys(new.get(phrase.target, ()) + moving))
    return new


@dataclass(frozen=True)
class Story:
    """Descriptions, then operations, and the box that is asked about."""

    phrases: tuple[Phrase, ...]
    query: int

    @cached_property
    def states(self) -> list[State]:
        """The boxes after each phrase."""
        states: list[State] = [{}]
        for phrase in self.phrases:
            states.append(after(states[-1], phrase, lenient=True))
        return states[1:]

    @property
    def operations(self) -> list[Phrase]:
        return [phrase for phrase in self.phrases if phrase.kind != "description"]

    @property
    def local_operations(self) -> list[Phrase]:
        """Those that name the queried box."""
        return [phrase for phrase in self.operations if self.query in phrase.boxes]

    @property
    def mentioned(self) -> Contents:
        return tuple(dict.fromkeys(name for phrase in self.phrases for name in phrase.objects))

    @property
    def answer(self) -> Contents:
        return self.states[-1].get(self.query, ())

    def history(self, box: int | None = None) -> list[Contents]:
        """A box, by default the queried one, as described and after each operation that names it."""
        box = self.query if box is None else box
        history: list[Contents] = [()]
        for phrase, state in zip(self.phrases, self.states, strict=True):
            if box in phrase.boxes and phrase.kind == "description":
                history = [state[box]]
            elif box in phrase.boxes:
                history.append(state[box])
        return history

    def object_mentions(self) -> Iterator[tuple[int, str]]:
        """Each phrase's index with each object that it names, in the order of the span `object`."""
        for index, phrase in enumerate(self.phrases):
            if not phrase.unnamed:
                yield from ((index, name) for name in phrase.objects)

    def box_mentions(self) -> Iterator[tuple[int, int]]:
        """Each phrase's index with each of its boxes, in the order of the span `box_id`."""
        return ((index, box) for index, phrase in enumerate(self.phrases) for box in phrase.boxes)
