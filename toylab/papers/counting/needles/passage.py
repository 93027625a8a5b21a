"""Builds a passage of an exact number of tokens, records included."""

import re
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from toylab.papers.counting.needles.haystack import LONGEST_SENTENCE, SENTENCE_END, Haystack
from toylab.papers.counting.needles.records import Record
from toylab.tasks import Encoded, UserError

LABELS = {"usual": ("\n[Note]\n", "\n[End of note]\n"), "explicit": ("\n", "\n")}
"""What stands before and after a slot, in each `task.wording`."""
BARE = (" ", "")
EDGE = 0.05
"""No record starts in this share of the passage at either end."""
CHARACTERS_PER_TOKEN = 8
"""More than any tokenizer needs for prose."""
SPARE_CHARACTERS = 400
SPARE_TOKENS = 100
LONGEST_WORD = 40
KEPT_SOURCES = 64
CHECKED_TOKENS = 300_000
"""The checks before a job stop at about this many tokens of passages, so that it starts within seconds."""
ENDINGS = ("", ".", ". .", ". . .")
"""Of no tokens to three. They make up a length that falls inside a character of several tokens."""


@dataclass(frozen=True)
class Passage:
    """`needles` and `labels` are runs of characters."""

    text: str
    needles: list[range]
    labels: list[range]


@dataclass(frozen=True)
class PassageBuilder:
    """`encode` is the reference tokenizer, under which lengths are exact."""

    haystack: Haystack
    encode: Callable[[str], Encoded]
    labels: tuple[str, str] = LABELS["usual"]

    def build(self, seed: int, length: int, slots: Sequence[Record], active: int, labelled: bool) -> Passage:
        """Only the first `active` slots hold their record. The others hold ordinary text of as many tokens, so
        that neither the labels nor the slots' places say anything of the count."""
        before, after = self.labels if labelled else BARE
        characters = CHARACTERS_PER_TOKEN * length + SPARE_CHARACTERS
        source, stops = self._source(seed, characters, labelled)  # Only studies with splits have labels.
        framed = "".join(f"{before}{record}{after}" for record in slots)
        room = length - len(self.encode(framed).tokens)
        if room > len(stops):
            raise self.haystack.too_short(length, len(stops), self.haystack.is_divided(characters, labelled))
        places = _places(source[: stops[room - 1]] if room > 0 else "", framed, len(slots), seed)
        if places is None:
            raise UserError(
                f"A passage of {length} tokens is too short for {len(slots)} records, which take {length - room}. "
                "Raise task.lengths, or lower task.counts."
            )

        text, needles, labels, used = "", [], [], 0
        for index, (place, record) in enumerate(zip(places, slots, strict=True)):
            content = str(record) if index < active else self._ordinary(source, record, [seed, 4, index])
            text += source[used:place]
            used = place
            start = len(text) + len(before)
            stop = start + len(content)
            if index < active:
                needles.append(range(start, stop))
            if labelled:
                labels += [range(len(text), start), range(stop, stop + len(after))]
            text += before + content + after
        enough = stops[min(len(stops), length + SPARE_TOKENS) - 1]
        return Passage(self._cut(text + source[used:enough], length, len(text)), needles, labels)

    @cached_property
    def _source(self) -> Callable[[int, int, bool], tuple[str, Sequence[int]]]:
        """`Haystack.text`, with the end of each of its tokens. A seed's passages of all counts share it."""

        @lru_cache(KEPT_SOURCES)
        def source(seed: int, characters: int, apart: bool) -> tuple[str, Sequence[int]]:
            text = self.haystack.text(seed, characters, apart)
            return text, array("i", self.encode(text).stops)

        return source

    def sharing(self, seeds: range, length: int) -> str | None:
        """A warning, if the haystack is too short to give each seed its own passage."""
        own = self.haystack.own_characters(seeds)
        tightest = sorted(own, key=own.__getitem__)[: max(1, CHECKED_TOKENS // length)]
        stretches = (self.haystack.text(seed, min(own[seed], CHARACTERS_PER_TOKEN * length)) for seed in tightest)
        tokens = [len(self.encode(stretch).tokens) for stretch in stretches]
        if len(own) < 2 or min(tokens) >= length:
            return None
        return (
            f"The haystack is too short for {len(seeds)} different passages of {length:,} tokens: a seed may have as "
            f"few as {min(tokens):,} to itself. Seeds share background, though never between selection and "
            "evaluation. Add text to it, or lower task.seeds or task.lengths."
        )

    def _ordinary(self, source: str, record: Record, seed: Sequence[int]) -> str:
        """A stretch of the background with as many tokens as the record."""
        place = np.random.RandomState(seed).randint(max(1, len(source) - SPARE_CHARACTERS))
        start = max(place, source.find(" ", place, place + LONGEST_WORD) + 1)
        return self._cut(source[start : start + SPARE_CHARACTERS], len(self.encode(str(record)).tokens), keep=1)

    def _cut(self, text: str, length: int, keep: int) -> str:
        """A cut word may be tokenised anew, so each cut is counted again."""
        stops = self.encode(text).stops
        if len(stops) < length:
            raise self.haystack.too_short(length, len(stops))
        for shift in sorted(range(-20, 20), key=abs):
            for ending in ENDINGS:
                cut = text[: max(keep, stops[length - 1] + shift)] + ending
                if len(self.encode(cut).tokens) == length:
                    return cut
        raise UserError(f"No cut of the haystack has exactly {length} tokens. Choose a slightly longer passage.")


def _places(background: str, records: str, number: int, seed: int) -> list[int] | None:
    """Where the records start, well inside the passage: after sentences, or else after words or any character."""
    total = len(background) + len(records)
    lowest = EDGE * total
    highest = min((1 - EDGE) * total - len(records) * (number - 1) / number, (1 - EDGE) * len(background))
    widest_gap = max(LONGEST_SENTENCE, (highest - lowest) / 4)  # With wider gaps the records would bunch.
    for boundary in (SENTENCE_END, r"\S(?= )", r"\S"):
        places = [end for found in re.finditer(boundary, background) if lowest <= (end := found.end()) <= highest]
        if places and np.diff([lowest, *places, highest]).max() <= widest_gap:
            return sorted(np.random.RandomState([seed, 3]).choice(places, number, replace=len(places) < number))
    return None
