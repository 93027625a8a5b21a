"""What follows a query: how it is written, and how any output is read.

nonthinking   the pen.
thinking      the map, the map and the pen <Ans> the map and the pen.
in prose      the map; after "Put the pen into Box 1" it contains the map and the pen; so in the end it contains the ...

The trace gives the queried box as described, and again after each operation that names it. A pretrained model writes
it in prose, which has no full stop before the answer's.
"""

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from toylab.papers.boxes.task.reading import BOX, NAME, Told, plain_name
from toylab.papers.boxes.task.wording import listing
from toylab.papers.boxes.task.words import ANSWER_TAG
from toylab.papers.boxes.task.world import Contents
from toylab.tasks import Mode

_STEP, _CONCLUSION = "it contains", "so in the end it contains"
_END = re.compile(r"[.\n]|<EOS>|<\|\w+\|>|</s>|<eos>")
_NEXT_BOX = re.compile(rf"\bBox\b|\b(?i:{BOX})\s+(?:\d|[A-Z]\b)")
_ARTICLES = ("the", "a", "an", "one")
_FILLERS = r"nothing\s+(?:but|else|more)|at\s+all|any\s?more|only|just|both|now|still|also|(?:while|whereas|but)\s*$"
_PART = re.compile(
    rf"\b(?:{_FILLERS})(?![\w-])"
    r"|(?P<empty>\b(?:nothing|(?:(?:it\s+)?is\s+)?empty|no\s+(?:objects?|items?))\b)"
    r"|(?P<joint>,|\band\b)"
    rf"|(?P<word>{NAME.pattern}|[^\W_]+|\?)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Statement:
    """What some text says that a box holds."""

    objects: frozenset[str] | None = None
    """None unless the text is a list of objects, or says that there are none."""
    nouns: frozenset[str] = frozenset()
    """The known objects that it names, in whatever sentence."""
    characters: range | None = None
    """From the first of those, or the word for none, to the last."""
    due: int | None = None
    """Where its first object is due, which can be known before it is written."""


@dataclass(frozen=True)
class Reply:
    trace: list[Statement]
    answer: Statement


def trace_text(history: Sequence[Contents], mode: Mode) -> str:
    return f" {', '.join(map(listing, history))} {ANSWER_TAG}" if mode == "thinking" else ""


def prose_trace(told: Told) -> str:
    """Each step quotes its operation in the story's own words."""
    story = told.story
    quotes = [
        " ".join(told.context[where.start : where.stop].rstrip(".,;").split())
        for phrase, where in zip(story.phrases, told.phrases, strict=True)
        if phrase.kind != "description" and story.query in phrase.boxes
    ]
    first, *later = map(listing, story.history())
    steps = [f'after "{quote}" {_STEP} {held}' for quote, held in zip(quotes, later, strict=True)]
    return f" {'; '.join([first, *steps, _CONCLUSION])}"


def answer_text(contents: Contents) -> str:
    return f" {listing(contents)}."


def read_reply(text: str, nouns: Container[str], mode: Mode, prose: bool = False) -> Reply:
    """An output runs to a full stop or a new line. In `prose`, objects have articles."""

    def statement(start: int, stop: int) -> Statement:
        found = _statement(text, start, stop, nouns)
        if not prose:
            return replace(found, due=start)
        if found.characters:
            return replace(found, due=found.characters.start)
        return replace(found, due=stop if text[start:stop].strip() == "the" else None)

    end = _until(_END, text, 0, len(text))
    if mode == "nonthinking":
        return Reply([], statement(0, end))
    closing, separator = (f"; {_CONCLUSION}", ";") if prose else (ANSWER_TAG, ",")
    steps, closed, _ = text[:end].partition(closing)
    trace, start = [], 0
    for step in steps.split(separator):
        lead, verb, _ = step.rpartition(_STEP)
        trace.append(statement(start + len(lead + verb), start + len(step)))
        start += len(step + separator)
    return Reply(trace, statement(len(steps + closing), end) if closed else Statement())


def _until(pattern: re.Pattern[str], text: str, start: int, stop: int) -> int:
    return match.start() if (match := pattern.search(text, start, stop)) else stop


def _statement(text: str, start: int, stop: int, nouns: Container[str]) -> Statement:
    """It ends where another box is named."""
    parts = [part for part in _PART.finditer(text, start, _until(_NEXT_BOX, text, start, stop)) if part.lastgroup]
    words = [plain_name(part[0]) for part in parts]
    letters = "".join(_letter(part, word, nouns) for part, word in zip(parts, words, strict=True))
    telling = [part for part, letter in zip(parts, letters, strict=True) if letter in "n0"]
    if not telling:
        return Statement()

    def among(kinds: str) -> frozenset[str]:
        return frozenset(word for word, letter in zip(words, letters, strict=True) if letter in kinds)

    # An unknown word is an invented object if it is a whole item of the list, and otherwise makes it a sentence.
    is_list = re.fullmatch(r"(?:t?n|tx(?=,|$)|,)+|t?0,*", letters)
    return Statement(among("nx") if is_list else None, among("n"), range(telling[0].start(), telling[-1].end()))


def _letter(part: re.Match[str], word: str, nouns: Container[str]) -> str:
    """n is a known object, t an article, x any other word, 0 a word for none, and a comma joins items."""
    if part.lastgroup == "word":
        if word in nouns:
            return "n"
        return "t" if word in _ARTICLES else "x"
    return "0" if part.lastgroup == "empty" else ","
