"""Finds the answer and the items in free text, after Appendix E.1 of the counting paper.

1. The answer is the last line such as `Total: 4` after any reasoning.
2. The text before it is cut into parts: the lines of lists, and the sentences of prose.
3. A part that names a record is an item, with its score and its running index if those are written.
4. A model may list the records several times. One episode or list is taken for its trace: see `ItemFinder.items`.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, zip_longest

from toylab.papers.counting.needles.lines import (
    BARE_LABEL,
    BULLET,
    CARDINALS,
    NUMBER,
    ORDINAL,
    ORDINALS,
    TALLY,
    Line,
    lines_of,
    rank_of,
)
from toylab.papers.counting.needles.records import Record
from toylab.tasks import REASONING_STYLES

_MARKUP = r"""(?:[\s*_`$"'(\[{}<~]|\\[a-z]+|\\\W)*"""
"""Markdown and LaTeX, which may stand around an answer."""
_NO_LIST = r"(?![^\w\n]*\n\s*[0-9]+[.)] +\S)"
_OPERATOR = r" *[-+*/x\N{MULTIPLICATION SIGN}\N{MINUS SIGN}] *"
_SUM = rf"(?:[0-9]+(?:{_OPERATOR}[0-9]+)+ *= *)?"
_UNFINISHED = rf"[0-9]|[.,][0-9]|{_OPERATOR}[0-9]| (?:or|to) [0-9]"
COUNT = rf"{_NO_LIST}{_MARKUP}{_SUM}{_MARKUP}(?P<answer>[0-9]{{1,6}})(?!{_UNFINISHED})"
RECORD = rf"{_MARKUP}(?P<answer>(?P<name>[^\W_]+){_MARKUP}>?\s*\|{_MARKUP}(?P<score>[0-9]{{1,6}}))(?![0-9])"
MARK = re.compile("|".join(re.escape(mark) for style in REASONING_STYLES for mark in (style.opening, style.closing)))
SCORE = re.compile(r"\b[0-9]{2,3}\b")
SCORE_REACH = 96
LOWEST_SCORE = 50
INLINE_LIST = re.compile(r"[,;] 2[.)] ")
SENTENCE_GAP = re.compile(r"""(?:(?<=[.!?;])|(?<=[.!?]["')\]])|(?<=[0-9]\))(?= +[A-Z])) +(?=[^\s(\[])""")
NAME_AND_SCORE = re.compile(r"[*\w]+\s*[:|,-]\s*[0-9]{2,3}\W*")
STRANGER = re.compile(
    r"(?:[-*•]|FOUND:|[0-9]+[.)])\s+\**(?!(?:Total|Count|Counter|Tally|Running|Score|Record|Note|Year)\b)"
    r"([A-Z][\w' ]{1,30}?)\**\s*[:-]\s*[0-9]{2,3}\b"
)
"""A list's line that gives a score to a name that no record could have."""


@dataclass(frozen=True)
class Item:
    """One listed record, as runs of characters. `rank` is its running index, if one is written."""

    name: str
    whole: range
    mention: range
    rank: int | None = None
    score: int | None = None
    in_words: bool = False
    """Whether the rank is written as a word."""

    def gives_away(self, index: int, text: str) -> bool:
        """Whether its line, as the `index`-th item's, holds a running index in figures or in words."""
        start = text.rfind("\n", 0, self.whole.start) + 1
        stop = f"{text}\n".find("\n", self.whole.stop)
        words = [CARDINALS[index - 1], ORDINALS[index - 1]] if 1 < index <= len(CARDINALS) else []
        cue = re.compile(rf"\b(?:{'|'.join([f'{index}(?:st|nd|rd|th)?', *words])})\b", re.IGNORECASE)
        return self.rank is not None or bool(cue.search(text, start, stop))


def find_answer(text: str, prefix: str, pattern: str) -> re.Match[str] | None:
    """The last answer line of the final response. Reasoning that is never closed has none."""
    start = 0
    for style in REASONING_STYLES:
        if style.is_open(text):
            return None
        start = max(start, text.rfind(style.closing))
    label = rf"(?<![^\W_]){prefix.rstrip(':')}[ *_}}]*[:\N{{FULLWIDTH COLON}}]"
    found = list(re.compile(label + pattern, re.IGNORECASE).finditer(text, start))
    return found[-1] if found else None


class ItemFinder:
    """Knows every name that a record could have, so that it also finds the invented ones."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = {name.casefold(): name for name in names}
        self._mention = re.compile(rf"(?<![a-z0-9])(?:{'|'.join(names)})(?![a-z0-9])", re.IGNORECASE | re.ASCII)

    def mentions(self, text: str) -> list[str]:
        """The names in order, each once for a line."""
        return [name for line in text.splitlines() for name in self._distinct(line)]

    def items(self, text: str, records: Sequence[Record]) -> list[Item]:
        """The longest episode numbered from 1; or a list that adds a record to it, or stands alone; or else each
        record's first mention with its score. Neither the true count nor the answer plays any part."""
        scores = {record.name: record.score for record in records}
        text = MARK.sub(lambda mark: f"\n{'.' * (len(mark[0]) - 2)}\n", text)  # As a line of prose, just as long.
        lines = list(self._items_by_line(text, scores))
        episode = max(_episodes([item for _, items in lines for item in items]), key=len)
        longer = [found for found in _lists(lines) if _adds_to(episode, found)]
        # "First, ... Then, ..." numbers nothing: prose often gives up its ordinals.
        if not longer and all(item.in_words for item in episode):
            longer = [found for found in [self._first_mentions(text, scores)] if _adds_to(episode, found)]
        return max(longer, key=len, default=episode)

    def _items_by_line(self, text: str, scores: Mapping[str, int]) -> Iterator[tuple[Line, list[Item]]]:
        """Lines that only give details of the record above them are part of its item, and are not yielded."""
        lines, done = lines_of(text), 0
        tallies = {line.characters.start for line in lines if TALLY.fullmatch(line.text.strip("*-.() "))}
        for line, following in zip_longest(lines, lines[1:]):
            if line.characters.start < done:
                continue
            if self._is_one_record(line):
                done = line.under[-1].characters.stop
            elif following and following.characters.start in tallies and len(tallies) > 1:  # One alone is a total.
                done = following.characters.stop
            else:
                done = line.characters.stop
            parts = self._parts(text, line, done)
            yield line, [item for part in parts if (item := self._item(text, part, scores))]

    def _is_one_record(self, line: Line) -> bool:
        """Whether a line and those under it speak of one record. A heading above a list of one does not."""
        names = self._distinct(" ".join(each.text for each in (line, *line.under)))
        opens = self._mention.search(line.text) or BARE_LABEL.fullmatch(line.text)
        return bool(line.under and opens and len(names) == 1)

    def _parts(self, text: str, line: Line, stop: int) -> list[range]:
        """A list's line is one part. Prose has one for each sentence with a name, up to the next such sentence."""
        start = line.characters.start
        if INLINE_LIST.search(line.text):  # A whole list on one line is a summary.
            return []
        marker = NUMBER.match(line.text) or BULLET.match(line.text)
        if marker and len(self._distinct(line.text)) < 2:
            return [range(start, stop)]
        gaps = SENTENCE_GAP.finditer(text, start + (marker.end() + 1 if marker else 0), line.characters.stop)
        edges = [start, *(gap.end() for gap in gaps), stop]
        named = [first for first, last in pairwise(edges) if self._mention.search(text, first, last)]
        return [range(first, last) for first, last in pairwise([*named, stop])]

    def _item(self, text: str, part: range, scores: Mapping[str, int]) -> Item | None:
        if known := self._mention.search(text, part.start, part.stop):
            name, mention = self._name(known), range(*known.span())
        elif stranger := STRANGER.match(text, part.start, part.stop):
            name, mention = stranger[1], range(*stranger.span(1))
        else:
            return None
        index = NUMBER.match(text, part.start, mention.start)
        # A number in brackets may be the score, and one after several names is their total.
        tallies = [found for found in TALLY.finditer(text, part.start, part.stop) if rank_of(found) < LOWEST_SCORE]
        if not index and tallies and len(self._distinct(text[part.start : part.stop])) < 2:
            index = tallies[0]
        # An ordinal comes last, as it may number the passage's sentences.
        index = index or ORDINAL.match(text, part.start, mention.start)
        rank = rank_of(index) if index else None
        numbers = [found for found in SCORE.finditer(text, mention.stop, part.stop) if int(found[0]) != rank]
        score = min(numbers, key=lambda found: int(found[0]) != scores.get(name), default=None)
        if BULLET.match(text, part.start) or NUMBER.match(text, part.start, mention.start):
            stop = part.start + len(text[part.start : part.stop].rstrip())
        else:  # Prose may run on about other things.
            stop = max([mention.stop, *(found.end() for found in (index, score) if found)])
        in_words = bool(index and index[index.lastindex or 0].isalpha())
        return Item(name, range(part.start, stop), mention, rank, int(score[0]) if score else None, in_words)

    def _first_mentions(self, text: str, scores: Mapping[str, int]) -> list[Item]:
        found: dict[str, Item] = {}
        for mention in self._mention.finditer(text):
            if (name := self._name(mention)) in scores and name not in found:
                pattern = re.compile(rf"\b{scores[name]}\b")
                if score := pattern.search(text, mention.end(), mention.end() + SCORE_REACH):
                    found[name] = Item(name, range(mention.start(), score.end()), range(*mention.span()))
        return list(found.values())

    def _distinct(self, text: str) -> list[str]:
        return list(dict.fromkeys(map(self._name, self._mention.finditer(text))))

    def _name(self, mention: re.Match[str]) -> str:
        return self._names[mention[0].casefold()]


def _lists(lines: Sequence[tuple[Line, list[Item]]]) -> list[list[Item]]:
    """Runs of lines with one kind of marker. After prose or a heading, only a new record goes on with the run."""
    runs: list[list[Item]] = []
    last_marker, interrupted = None, False
    for line, items in lines:
        marker = _marker(line)
        if not (marker and items):
            interrupted |= bool(line.under) or not (line.indent or marker == "bullet")
            continue
        listed = [item.name for item in runs[-1]] if runs else []
        if interrupted:
            goes_on = items[0].name not in listed and items[0].score is not None
        else:
            goes_on = not (line.after_blank and len(listed) > 1 and items[0].name == listed[0])
        if marker == last_marker and goes_on:
            runs[-1] += items
        else:
            runs.append(list(items))
        last_marker, interrupted = marker, False
    # Numbers that start above 1 are those of the steps of a plan.
    return [run for run in runs if run[0].rank in (None, 1)]


def _marker(line: Line) -> str | None:
    if BULLET.match(line.text):
        return "bullet"
    if NUMBER.match(line.text):
        return "number"
    return "none" if NAME_AND_SCORE.fullmatch(line.text) else None


def _episodes(items: Sequence[Item]) -> list[list[Item]]:
    """Items ranked 1, 2, 3... A record that is given again at its rank is one item; at the next rank, it is two."""
    episodes: list[list[Item]] = [[]]
    for item in items:
        episode = episodes[-1]
        if episode and (item.name, item.rank) == (episode[-1].name, episode[-1].rank):
            episode[-1] = replace(episode[-1], score=episode[-1].score or item.score)
        elif item.rank == 1:
            episodes.append([item])
        elif item.rank == len(episode) + 1:
            episode.append(item)
    return episodes


def _adds_to(episode: Sequence[Item], found: Sequence[Item]) -> bool:
    """Whether a list begins with the whole episode, and goes on to a new record."""
    had, has = [item.name for item in episode], [item.name for item in found]
    return has[: len(had)] == had and bool(set(has) - set(had))
