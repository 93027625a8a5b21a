"""The background text of a seed: a stretch of the user's files, or generated filler."""

import hashlib
import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from toylab.papers.counting.needles.documents import read_documents
from toylab.papers.counting.needles.settings import FIRST_SEED
from toylab.tasks import UserError

SENTENCE_END = re.compile(
    r"""[.!?\N{ARABIC QUESTION MARK}\N{DEVANAGARI DANDA}]["')\u201d\u2019\u00bb]?(?= )"""
    r"|[\u3002\uff01\uff1f]+[\u201d\u2019\u300d\u300f\uff09]?"  # Chinese and Japanese put no space after it.
)
LONGEST_SENTENCE = 400
"""In characters."""
_FILLER = (
    "At dawn|Later that week|After the rain|By late autumn|On quiet days|Now and then|Before the thaw|Each spring",
    "the baker|an old ferryman|our neighbour|the night porter|a young surveyor|the weaver|her cousin|the teacher",
    "mended|painted|carried home|looked for|talked about|put away|sketched|borrowed|forgot about|polished",
    "a wooden gate|the copper kettle|a torn sail|the garden bench|an empty crate|a long ladder|the blue lantern",
    "beside the mill|near the harbour|behind the school|under the eaves|along the canal|at the crossroads",
    "and said little|while the bread rose|as the wind turned|without any hurry|until the light went|for no reason",
)


class Haystack:
    """The files are shuffled once and joined in a ring, and each seed starts at its own place on that ring.

    `splits` are the seeds that select, and those that evaluate. If the ring is too short for each seed to have its
    own text, it is cut in two for the studies that compare the splits, so that those never share background.
    """

    def __init__(self, path: str | None, splits: tuple[range, range] = (range(0), range(0))) -> None:
        self._path, self._splits = path, splits
        self._documents = None if path is None else read_documents(Path(path).expanduser())
        texts = self._documents.texts if self._documents else []
        self._ring = "".join(f"{texts[index]} " for index in np.random.RandomState(2).permutation(len(texts)))
        own = self.own_characters([*splits[0], *splits[1]]) if all(splits) else {}
        self._least_own = min(own.values(), default=math.inf)

    def describe(self) -> str:
        """What was read, and what was left out."""
        if self._documents is None:
            return "generated filler"
        files = len(self._documents.texts)
        digest = hashlib.sha256(self._ring.encode()).hexdigest()[:8]
        read = f"{files:,} {'file' if files == 1 else 'files'}, {len(self._ring) - files:,} characters ({digest})"
        left_out = ", ".join(f"{kind} ({count:,})" for kind, count in sorted(self._documents.left_out.items()))
        return f"{read}; left out: {left_out}" if left_out else read

    def text(self, seed: int, characters: int, apart: bool = False) -> str:
        """The start of a seed's one long text, so that its lengths are nested. Shorter if the files run out.

        With `apart`, none of it is in the text of a seed of the other split.
        """
        if self._documents is None:
            return _filler(seed, characters)
        if not self.is_divided(characters, apart):
            return _around(self._ring, self._start(seed), characters)
        selection, evaluation = self._splits
        edge = self._edge(characters)
        ring, seeds = (self._ring[:edge], selection) if seed in selection else (self._ring[edge:], evaluation)
        start = _sentence_start(ring, len(ring) * seeds.index(seed) // len(seeds))
        return _around(ring, start, characters)

    def is_divided(self, characters: int, apart: bool) -> bool:
        """Whether texts of this length come from their split's part of the ring alone."""
        return apart and self._least_own < characters

    def own_characters(self, seeds: Sequence[int]) -> dict[int, int]:
        """How far each seed's text runs before it meets another's. Generated filler never does."""
        if self._documents is None:
            return {}
        ordered = sorted(seeds, key=self._start)
        starts = [self._start(seed) for seed in ordered]
        return dict(zip(ordered, np.diff([*starts, starts[0] + len(self._ring)]).tolist(), strict=True))

    def too_short(self, length: int, available: int, divided: bool = False) -> UserError:
        each = " for each of selection and evaluation, which may not share any" if divided else ""
        return UserError(
            f"The haystack {self._path} has about {available:,} tokens{each}, too few for a passage of {length:,}. "
            "Add text to it, or lower task.lengths."
        )

    def _start(self, seed: int) -> int:
        """Seeds start 0, 1/2, 1/4, 3/4, 1/8... of the way round: far apart, and unmoved if more are added."""
        bits = f"{abs(seed - FIRST_SEED):b}"
        return _sentence_start(self._ring, len(self._ring) * int(bits[::-1], 2) // 2 ** len(bits))

    def _edge(self, characters: int) -> int:
        """Where selection's part ends. The parts are as large as the splits, if that leaves each room for a text."""
        selection, evaluation = self._splits
        whole = len(self._ring)
        least = min(characters, whole // 2)
        proportional = whole * len(selection) // (len(selection) + len(evaluation))
        return _sentence_start(self._ring, min(max(proportional, least), whole - least))


def _sentence_start(ring: str, place: int) -> int:
    """Where the next sentence starts, or if none does soon, the next word."""
    for boundary in (SENTENCE_END, re.compile("(?= )")):
        if place and (found := boundary.search(ring, place, place + LONGEST_SENTENCE)):
            start = found.end() + 1 if ring.startswith(" ", found.end()) else found.end()
            return start % len(ring)
    return place


def _around(ring: str, start: int, characters: int) -> str:
    """So many characters from `start` on, going round at most once."""
    to_the_end = ring[start : start + characters]
    return (to_the_end + ring[: min(start, characters - len(to_the_end))]).rstrip()


def _filler(seed: int, characters: int) -> str:
    choices = [part.split("|") for part in _FILLER]
    draws = np.random.RandomState([seed, 2]).random_sample((characters // 50 + 1, len(choices)))
    sentences = [
        " ".join(phrases[int(draw * len(phrases))] for phrases, draw in zip(choices, row, strict=True)) + "."
        for row in draws
    ]
    return " ".join(sentences)[:characters]
