"""What follows a query: how it is written, and how any output is read.

nonthinking  the cup and the pen.
thinking     the map, the map and the pen, the pen <Ans> the pen.

The trace gives the queried box as described, and again after each operation that names it.
"""

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass

from toylab.tasks.boxes.wording import listing
from toylab.tasks.boxes.words import ANSWER_TAG
from toylab.tasks.boxes.world import Contents
from toylab.tasks.task import Mode

_END = re.compile(r"[.\n]|\bBox\b|<EOS>|<\|\w+\|>|</s>|<eos>")
_EMPTY = ("nothing", "empty")


@dataclass(frozen=True)
class Statement:
    """The known objects that some text names, and where it begins to. Both are None if it says nothing of the box."""

    objects: frozenset[str] | None = None
    start: int | None = None


@dataclass(frozen=True)
class Reply:
    trace: list[Statement]
    answer: Statement


def trace_text(history: Sequence[Contents], mode: Mode) -> str:
    return f" {', '.join(map(listing, history))} {ANSWER_TAG}" if mode == "thinking" else ""


def answer_text(contents: Contents) -> str:
    return f" {listing(contents)}."


def read_reply(text: str, nouns: Container[str], mode: Mode) -> Reply:
    """An answer runs to a full stop, a new line or the word Box. One that names no object must say so."""
    end = match.start() if (match := _END.search(text)) else len(text)

    def statement(start: int, stop: int) -> Statement:
        words = [(word[0].lower(), word.start()) for word in re.compile(r"[\w-]+").finditer(text, start, stop)]
        telling = [(word, at) for word, at in words if word in nouns or word in _EMPTY]
        return Statement(frozenset(w for w, _ in telling if w in nouns), telling[0][1]) if telling else Statement()

    if mode == "nonthinking":
        return Reply([], statement(0, end))
    tag = text.find(ANSWER_TAG, 0, end)
    steps = re.compile("[^,]+").finditer(text, 0, tag if tag >= 0 else end)
    return Reply([statement(*step.span()) for step in steps], statement(tag, end) if tag >= 0 else Statement())
