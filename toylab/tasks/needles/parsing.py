"""Finds the answer and the items in free text, after Appendix E.1 of the counting paper."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from toylab.tasks.needles.records import Record

REASONING_MARKS = {"<think>": "</think>", "<|channel>": "<channel|>", "[THINK]": "[/THINK]"}
COUNT = r"[\s*]*(?P<answer>[0-9]{1,6})(?![0-9]|[.,][0-9])"
RECORD = r"[\s*]*(?P<answer>(?P<name>\w+)\s*\|\s*(?P<score>[0-9]{1,6}))(?![0-9])"
NUMBERED = re.compile(r"[\W_]*(?:record\W*)?([0-9]{1,3})[.):](?![0-9])", re.IGNORECASE)
BULLET = re.compile(r"[-*•]\s|FOUND:")
SCORE = re.compile(r"\b[0-9]{2,3}\b")
SCORE_REACH = 96
INLINE_RANK = re.compile(r"[,;] 2[.)] ")
STRANGER = re.compile(
    r"(?:[-*•]|FOUND:|[0-9]+[.)])\s+\**(?!(?:Total|Count|Score|Record|Note|Year)\b)"
    r"([A-Z][\w' ]{1,30}?)\**\s*[:-]\s*[0-9]{2,3}\b"
)
"""A list's line that gives a score to a name that no record could have."""
_INDEX_WORDS = "two|second three|third four|fourth five|fifth six|sixth seven|seventh eight|eighth nine|ninth ten|tenth"
INDEX_WORDS = dict(enumerate(_INDEX_WORDS.split(), start=2))


@dataclass(frozen=True)
class Item:
    """One listed record, as runs of characters. `rank` is its written number, if it has one."""

    name: str
    whole: range
    mention: range
    rank: int | None = None
    score: int | None = None

    def gives_away(self, index: int, text: str) -> bool:
        """Whether its line, as the `index`-th item's, holds a running index in figures or in words."""
        start, stop = text.rfind("\n", 0, self.whole.start) + 1, f"{text}\n".find("\n", self.whole.stop)
        cue = re.compile(rf"\b(?:{index}(?:st|nd|rd|th)?|{INDEX_WORDS.get(index, index)})\b", re.IGNORECASE)
        return self.rank is not None or bool(cue.search(text, start, stop))


def find_answer(text: str, prefix: str, pattern: str) -> re.Match[str] | None:
    """The last answer line of the final response. Reasoning that is never closed has none."""
    start = 0
    for opening, closing in REASONING_MARKS.items():
        if text.rfind(opening) > text.rfind(closing):
            return None
        start = max(start, text.rfind(closing))
    found = list(re.compile(rf"\b{prefix.rstrip(':')}[ *]*:{pattern}", re.IGNORECASE).finditer(text, start))
    return found[-1] if found else None


class ItemFinder:
    """Knows every name that a record could have, so that it also finds the invented ones."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = {name.casefold(): name for name in names}
        self._mention = re.compile(rf"\b(?:{'|'.join(names)})\b", re.IGNORECASE | re.ASCII)

    def mentions(self, text: str) -> list[str]:
        """The names in order, each once for a line."""
        lines = (self._mention.findall(line) for line in text.splitlines())
        return [name for line in lines for name in dict.fromkeys(self._names[word.casefold()] for word in line)]

    def items(self, text: str, records: Sequence[Record]) -> list[Item]:
        """The longest run numbered from 1; or a list that extends it or stands alone; or else each record's first
        mention with its score. Neither the true count nor the answer plays any part."""
        numbered, bulleted = (max(runs, key=len) for runs in self._runs(text))
        names = [[item.name for item in run[: len(numbered)]] for run in (numbered, bulleted)]
        if len(bulleted) > len(numbered) and names[0] == names[1]:
            return bulleted
        return numbered or self._first_mentions(text, {record.name: record.score for record in records})

    def _runs(self, text: str) -> tuple[list[list[Item]], list[list[Item]]]:
        numbered: list[list[Item]] = [[]]
        bulleted: list[list[Item]] = [[]]
        for line, indented, item in self._lines(text):
            if item and item.rank == 1:
                numbered.append([item])
            elif item and item.rank == len(numbered[-1]) + 1:
                numbered[-1].append(item)
            if BULLET.match(line):
                bulleted[-1] += [item] if item else []
            elif not indented:
                bulleted.append([])
        return numbered, bulleted

    def _lines(self, text: str) -> Iterator[tuple[str, bool, Item | None]]:
        """A whole list on one line is a summary, and no item."""
        for line in re.finditer(r"\S(?:[^\n]*\S)?", text):
            item, known = None, self._mention.search(text, *line.span())
            if (found := known or STRANGER.match(text, *line.span())) and not INLINE_RANK.search(line[0]):
                name, mention = (self._name(known), known.span()) if known else (found[1], found.span(1))
                rank, score = NUMBERED.match(line[0]), SCORE.search(text, mention[1], line.end())
                item = Item(name, range(*line.span()), range(*mention), rank and int(rank[1]), score and int(score[0]))
            yield line[0], text[line.start() - 1 : line.start()] in (" ", "\t"), item

    def _first_mentions(self, text: str, scores: Mapping[str, int]) -> list[Item]:
        found: dict[str, Item] = {}
        for mention in self._mention.finditer(text):
            if (name := self._name(mention)) in scores and name not in found:
                pattern = re.compile(rf"\b{scores[name]}\b")
                if score := pattern.search(text, mention.end(), mention.end() + SCORE_REACH):
                    found[name] = Item(name, range(mention.start(), score.end()), range(*mention.span()))
        return list(found.values())

    def _name(self, mention: re.Match[str]) -> str:
        return self._names[mention[0].casefold()]
