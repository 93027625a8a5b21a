"""One colour for one thing: a name keeps its look in every figure of a report."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import to_hex

GREY = "#777777"
# The modes keep the paper's colours, and nothing else gets them. Their variants get shades of the same hue.
MODES = {"thinking": ("#d55e00", "Oranges"), "nonthinking": ("#009e73", "Greens"), "bullet": ("#6a51a3", "Purples")}
MODE_NAMES = {"thinking": "Thinking", "nonthinking": "Non-thinking", "bullet": "With a list"}
# From Okabe and Ito's palette and from Paul Tol's, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#cc79a7", "#56b4e9", "#882255", "#999933", "#332288", "#8c510a", "#e69f00")
DASHES = ("-", "--", "-.", ":")
MARKERS = ("o", "s", "^", "D")
HATCHES = ("", "////", "....", "xxxx")


@dataclass(frozen=True)
class Look:
    """`pattern` picks the dash, marker and hatch, which part two things of one colour."""

    colour: str
    pattern: int = 0

    @property
    def dash(self) -> str:
        return DASHES[self.pattern % len(DASHES)]

    @property
    def marker(self) -> str:
        return MARKERS[self.pattern % len(MARKERS)]

    @property
    def hatch(self) -> str:
        return HATCHES[self.pattern % len(HATCHES)]


BASELINES = {
    "clean": Look(GREY, 1),
    "self": Look(GREY, 1),
    "chance": Look(GREY, 3),
    "one needle only": Look(GREY, 1),
    "majority": Look(GREY, 1),
    "shuffled": Look(GREY, 3),
    "untrained": Look(GREY, 2),
    "position only": Look("#000000", 1),
    "bag of tokens": Look("#000000", 1),
}
# What is put to the test, and what it is held against, look the same from one report to the next.
TESTED = ("selected", "blocked", "transplant", "probe", "train", "needles", "count", "state")
ROLES = {name: Look(COLOURS[0]) for name in TESTED} | {"validation": Look(COLOURS[1])}
ROLES |= {name: Look(COLOURS[4]) for name in ("control", "orthogonal", "ordinary text")}


class Palette:
    """Gives a name its look when it is first drawn, and remembers it."""

    def __init__(self, modes: Mapping[str, str] | None = None) -> None:
        """`modes` gives the mode of each group of runs."""
        self._looks = BASELINES | ROLES | {mode: Look(colour) for mode, (colour, _) in MODES.items()}
        for mode, (colour, shades) in MODES.items():
            groups = [group for group, its_mode in (modes or {}).items() if its_mode == mode]
            if len(groups) == 1:
                self._looks[groups[0]] = Look(colour)
                continue
            for index, (group, shade) in enumerate(zip(groups, _shades(shades, 0.45, 1, len(groups)), strict=True)):
                self._looks[group] = Look(shade, index)

    def looks(self, names: Sequence[str], beside: Mapping[str, Look], ordered: bool = False) -> list[Look]:
        """Looks for names that join those `beside` them in a figure. `ordered` names run from dark to light."""
        if ordered:
            for name, shade in zip(names, _shades("viridis", 0, 0.85, len(names)), strict=True):
                self._looks.setdefault(name, Look(shade))
        for name in names:
            if name not in self._looks:
                of_its_mode = self._looks.get(name.partition(", ")[0]) if name.startswith(tuple(MODES)) else None
                self._looks[name] = of_its_mode or Look(self._rarest_colour([*beside, *names]))
        shown = dict(beside)
        for name in names:
            if name not in shown:
                shown[name] = _unlike(self._looks[name], list(shown.values()))
        return [shown[name] for name in names]

    def state(self) -> dict[str, tuple[str, int]]:
        """Each name's look so far, as JSON can hold it."""
        return {name: (look.colour, look.pattern) for name, look in self._looks.items()}

    def restore(self, state: Mapping[str, Sequence[Any]]) -> None:
        self._looks = {name: Look(colour, pattern) for name, (colour, pattern) in state.items()}

    def _rarest_colour(self, neighbours: Sequence[str]) -> str:
        near = Counter(self._looks[name].colour for name in set(neighbours) if name in self._looks)
        anywhere = Counter(look.colour for look in self._looks.values())
        return min(COLOURS, key=lambda colour: (near[colour], anywhere[colour]))


_SHARED: ContextVar[Palette | None] = ContextVar("palette", default=None)


@contextmanager
def shared_palette(modes: Mapping[str, str]) -> Iterator[None]:
    """All figures made inside share one palette. `modes` gives the mode of each group of runs."""
    token = _SHARED.set(Palette(modes))
    try:
        yield
    finally:
        _SHARED.reset(token)


def current_palette() -> Palette:
    return _SHARED.get() or Palette()


def _shades(colour_map: str, first: float, last: float, count: int) -> list[str]:
    return [to_hex(colour) for colour in matplotlib.colormaps[colour_map](np.linspace(first, last, count))]


def _unlike(look: Look, taken: Sequence[Look]) -> Look:
    while look in taken:
        look = Look(look.colour, look.pattern + 1)
    return look
