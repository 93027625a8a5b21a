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
SCORE_REACH = 96


@dataclass(frozen=True)
class Item:
    """One listed record, as runs of characters. `rank` is its written number, if it has one."""

    name: str
    whole: range
    mention: range
    rank: int | None = None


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
        for line, item in self._lines(text):
            if item and item.rank == 1:
                numbered.append([item])
            elif item and item.rank == len(numbered[-1]) + 1:
                numbered[-1].append(item)
            if not BULLET.match(line):
                bulleted.append([])
            elif item:
                bulleted[-1].append(item)
        return numbered, bulleted

    def _lines(self, text: str) -> Iterator[tuple[str, Item | None]]:
        for line in re.finditer(r"\S(?:[^\n]*\S)?", text):
            item = None
            if mention := self._mention.search(text, *line.span()):
                rank = NUMBERED.match(line[0])
                item = Item(self._name(mention), range(*line.span()), range(*mention.span()), rank and int(rank[1]))
            yield line[0], item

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
