"""Where a diagram's parts go, in inches: a column for each span, and a row for each layer's heads and for its MLP.

An output that skips rows rises in a lane beside its column's boxes, as it does in the residual stream. So lines cross
columns only between rows, and none passes behind a box.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, count, pairwise
from typing import NamedTuple

import pandas as pd

from toylab.circuits.graph import EMBEDDING, HEAD, LOGITS
from toylab.circuits.pairs import LAST

BOX_WIDTH, HEAD_HEIGHT, MLP_HEIGHT = 0.94, 0.4, 0.22
CELL, LANE, MARGIN, GAP = 1.0, 0.075, 0.07, 0.34
"""The width given to a box and to a lane, the least margin of a column, and the height between two rows."""
STRIP, SPAN_NAMES = 0.8, 0.26
"""The heights of the tokens, and of the spans' names above them."""
LEAST_WIDTH = 6.5


@dataclass(frozen=True)
class Box:
    """`x` is its middle. `lane` is where its output rises, if that skips any row."""

    x: float
    row: int
    lane: float | None


@dataclass(frozen=True)
class Layout:
    """`columns` have a left and a right edge, and `rows` a bottom and a top."""

    boxes: Mapping[str, Box]
    columns: Mapping[str, tuple[float, float]]
    rows: list[tuple[float, float]]

    @property
    def width(self) -> float:
        return self.columns[LAST][1]

    @property
    def height(self) -> float:
        return self.rows[-1][1] + MARGIN


class _Part(NamedTuple):
    """Something that gets a box. Those of one `level`, which is a layer and a kind, share a row."""

    name: str
    span: str
    level: tuple[int, str]


def lay_out(nodes: pd.DataFrame, edges: pd.DataFrame, example: pd.DataFrame) -> Layout:
    """From the rows of a circuit's tables that are to be drawn."""
    parts = _parts(nodes, edges)
    levels = sorted({part.level for part in parts})
    row_of = {part.name: levels.index(part.level) for part in parts}
    middles = example.groupby("span")["position"].mean()
    spans = sorted({part.span for part in parts}, key=lambda span: (span == LAST, middles.get(span, 0), span))

    # Each column is as wide as its fullest row and its lanes, and all share what is left of the least width.
    cells: dict[str, dict[int, list[str]]] = {span: {} for span in spans}
    for name, span, _ in parts:
        cells[span].setdefault(row_of[name], []).append(name)
    reach = edges["receiver"].map(row_of).groupby(edges["sender"]).max().to_dict()
    lanes = {span: _lanes(cells[span], reach) for span in spans}
    box_room = {span: CELL * max(map(len, cells[span].values())) for span in spans}
    lane_room = {span: LANE * len(set(lanes[span].values())) for span in spans}
    spare = max(2 * MARGIN, (LEAST_WIDTH - sum(box_room.values()) - sum(lane_room.values())) / len(spans))
    borders = accumulate((box_room[span] + lane_room[span] + spare for span in spans), initial=0.0)
    columns = dict(zip(spans, pairwise(borders), strict=True))

    boxes = {}
    for span, (left, _) in columns.items():
        gutter = left + spare / 2 + box_room[span]
        for row, names in cells[span].items():
            for index, name in enumerate(names):
                x = gutter - box_room[span] / 2 + CELL * (index - (len(names) - 1) / 2)
                lane = gutter + LANE * (lanes[span][name] + 0.5) if name in lanes[span] else None
                boxes[name] = Box(x, row, lane)
    heights = [HEAD_HEIGHT if kind in (HEAD, LOGITS) else MLP_HEIGHT for _, kind in levels]
    bottoms = accumulate((height + GAP for height in heights), initial=STRIP + SPAN_NAMES)
    return Layout(boxes, columns, [(bottom, bottom + height) for bottom, height in zip(bottoms, heights, strict=False)])


def _parts(nodes: pd.DataFrame, edges: pd.DataFrame) -> list[_Part]:
    """The embeddings that send anything, the nodes, and the logits."""
    embeddings = [name for name in edges["sender"].unique() if name.startswith(EMBEDDING)]
    return [
        *(_Part(name, name.partition("@")[2], (0, EMBEDDING)) for name in embeddings),
        *(_Part(node.node, node.span, (node.layer, node.kind)) for node in nodes.sort_values("head").itertuples()),
        _Part(LOGITS, LAST, (1 + max(nodes["layer"], default=0), LOGITS)),
    ]


def _lanes(rows: Mapping[int, list[str]], reach: Mapping[str, int]) -> dict[str, int]:
    """Numbers the lanes of one column. The shortest lie innermost, and those that do not overlap share a number.

    `reach` has the highest row that each sender's output goes to.
    """
    passed = {
        name: set(range(row + 1, reach[name] + 1))
        for row, names in rows.items()
        for name in names
        if reach.get(name, 0) > row + 1
    }
    lanes: dict[str, int] = {}
    for name in sorted(passed, key=lambda name: len(passed[name])):
        taken = {lane for other, lane in lanes.items() if passed[other] & passed[name]}
        lanes[name] = next(lane for lane in count() if lane not in taken)
    return lanes
