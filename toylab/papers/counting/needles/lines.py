"""The layout of a model's text: its lines, which of them form lists, and the running indices that they give."""

import re
from dataclasses import dataclass, field

CARDINALS = "one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth".split()  # noqa: SIM905
_WORDS = {word: rank for words in (CARDINALS, ORDINALS) for rank, word in enumerate(words, start=1)}
_FIGURE = r"[0-9]{1,3}(?![0-9]|[.,][0-9])"
_NOUN = r"(?:record|item|entry|match|occurrence|instance|needle)"

BULLET = re.compile(r"[-*+\N{BULLET}\N{EN DASH}]\s|FOUND:|\|")
NUMBER = re.compile(
    rf"[\W_]*(?:{_NOUN}\W*({_FIGURE})|({_FIGURE})(?:st|nd|rd|th|[*_]*(?:[.):\]]|\s\|)))|\W*#({_FIGURE})", re.IGNORECASE
)
"""An index in figures, before what it numbers."""
ORDINAL = re.compile(rf"[\W_]*(?:(?:and|then|the)\W+)*({'|'.join(ORDINALS)})\b", re.IGNORECASE)
TALLY = re.compile(
    r"\b(?:count(?:er)?|tally|running total|total so far|so far|that(?:['\u2019]s| is| makes)(?: number| the)?)\b"
    rf"(?: is| now| becomes|[ *:=>\N{{RIGHTWARDS ARROW}}#-])*({_FIGURE}|(?:{'|'.join(_WORDS)})\b)"
    rf"|\b{_NOUN} #?({_FIGURE})|[(\[]#?({_FIGURE})[)\]]",
    re.IGNORECASE,
)
"""An index after what it numbers."""
BARE_LABEL = re.compile(rf"(?:[\W\d_]|{_NOUN}|found|{'|'.join(ORDINALS)})*", re.IGNORECASE)
"""A line that only opens a record, and leaves the rest to the lines under it."""


@dataclass
class Line:
    """`characters` leave out the indentation. `under` are the more deeply indented lines that follow it."""

    text: str
    characters: range
    indent: int
    after_blank: bool
    under: list["Line"] = field(default_factory=list)


def lines_of(text: str) -> list[Line]:
    """The lines that are not blank, in order."""
    lines: list[Line] = []
    above: list[Line] = []
    for found in re.finditer(r"(\s*)(\S(?:[^\n]*\S)?)", text):
        indent = len(found[1].rpartition("\n")[2].expandtabs(4))
        line = Line(found[2], range(*found.span(2)), indent if lines else 0, found[1].count("\n") > 1)
        above = [parent for parent in above if parent.indent < line.indent]
        for parent in above:
            parent.under.append(line)
        above.append(line)
        lines.append(line)
    return lines


def rank_of(index: re.Match[str]) -> int:
    """The value of a `NUMBER`, an `ORDINAL` or a `TALLY`."""
    written = index[index.lastindex or 0].lower()
    return _WORDS.get(written) or int(written)
