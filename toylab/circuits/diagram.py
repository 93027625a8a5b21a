"""Draws a circuit over the tokens of one example: spans from left to right, and layers from the bottom up."""

import re
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby, pairwise

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch, PathPatch, Rectangle
from matplotlib.path import Path

from toylab.circuits.circuit import Circuit
from toylab.circuits.graph import EMBEDDING, HEAD, LOGITS
from toylab.circuits.pairs import LAST, REST
from toylab.circuits.plots import visible
from toylab.errors import UserError
from toylab.report.charts import literal
from toylab.report.palette import GREY
from toylab.report.panels import SMALL_TYPE, Panels

INPUTS = {"q": ("query", "#e69f00"), "k": ("key", "#0072b2"), "v": ("value", "#cc79a7"), "": ("MLP or logits", GREY)}
PORTS = {"q": -0.25, "k": 0.0, "v": 0.25}
"""Where each input enters a head's box, as a share of its width from the middle."""
TINTS = ("#fdebc8", "#d9ecf8", "#dcf1e5", "#f6e1ec", "#e8e4f4", "#f3f3cf", "#f7dfd3", "#d8f0f0")
# In inches, which are the units of the axes.
BOX_WIDTH, BOX_HEIGHT, CELL, ROW, STRIP, LETTER = 1.06, 0.42, 1.18, 0.74, 0.95, 0.062
MOST_EDGES = 60
Point = tuple[float, float]


def plot_circuit(circuit: Circuit, most_nodes: int = 24) -> Figure:
    """The circuit as a diagram, over the tokens of a held-out pair. `savefig("circuit.pdf")` writes it for a paper.

    Args:
        circuit: From `find_circuit`.
        most_nodes: Only so many of the most important nodes are drawn. The title says if any are left out.

    Returns:
        A matplotlib figure. A node shows its role and the faithfulness lost without it. An edge's width is its real
        effect, and its colour the input that it enters. A dashed edge works against the answer.

    >>> import toylab
    >>> run = toylab.load_run("reference/counting/thinking")
    >>> pairs = run.task.contrasts("selection", 6)[-1]
    >>> figure = toylab.plot_circuit(toylab.find_circuit(run.subject, *pairs.columns, spans=pairs.spans, controls=0))
    """
    if not circuit:
        raise UserError(f"There is no circuit to draw. {circuit.reason}")
    title = f"Faithfulness {circuit.faithfulness:.2f} with {len(circuit.nodes)} of {circuit.possible_nodes} nodes"
    return draw(circuit.nodes, circuit.edges, circuit.example, title, most_nodes)


def draw(nodes: pd.DataFrame, edges: pd.DataFrame, example: pd.DataFrame, title: str, most_nodes: int = 24) -> Figure:
    """From a circuit's tables, in which nodes and edges come most important first."""
    shown, kept = nodes.head(most_nodes), edges[edges["kept"].astype(bool)]
    named = {*shown["node"], LOGITS}
    drawn = kept[kept["receiver"].isin(named) & (kept["sender"].isin(named) | kept["sender"].str.match(EMBEDDING))]
    drawn = drawn.head(MOST_EDGES)
    if len(shown) < len(nodes) or len(drawn) < len(kept):
        title += f". Drawn: {len(shown)} of {len(nodes)} nodes, {len(drawn)} of {len(kept)} edges"
    embeddings = [name for name in drawn["sender"].unique() if name.startswith(EMBEDDING)]
    layout = _Layout.of(shown, embeddings, example)

    figure = Panels(layout.width + 0.1, layout.height + 0.45)
    axes = figure.add_subplot(xlim=(0, layout.width), ylim=(0, layout.height))
    axes.set_axis_off()
    axes.set_title(literal(textwrap.fill(title, int(layout.width / 0.075))), fontsize=SMALL_TYPE + 1, loc="left", y=1)
    for span, (left, right) in layout.columns.items():
        axes.add_patch(
            Rectangle((left + 0.02, STRIP), right - left - 0.04, layout.height, color=layout.tints[span], lw=0)
        )
        _text(axes, ((left + right) / 2, STRIP + 0.1), span.replace("_", " "), weight="bold")
    for edge in drawn[::-1].itertuples():
        _edge(axes, layout.centres[edge.sender], layout.centres[edge.receiver], edge.input, edge.effect)
    for node in shown.itertuples():
        role = re.sub("; (promotes|suppresses) the answer", "", node.role) if isinstance(node.role, str) else ""
        heading = f"{node.node.partition('@')[0].replace('MLP', ' MLP')}  {node.effect:z.2f}"
        _box(axes, layout.centres[node.node], heading, role, rounded=node.kind == HEAD)
    for name in embeddings:
        _box(axes, layout.centres[name], EMBEDDING, "", rounded=False)
    answers = example.iloc[-1]
    _box(
        axes, layout.centres[LOGITS], LOGITS, f"{visible(answers['clean'])} over {visible(answers['corrupted'])}", False
    )
    _tokens(axes, example.iloc[:-1], layout)
    legend = {name: Line2D([], [], color=colour, lw=2) for name, colour in INPUTS.values()}
    against = {"against the answer": Line2D([], [], color=GREY, ls="--")} if (drawn["effect"] < 0).any() else {}
    figure.add_to_legend({**legend, **against})
    return figure


@dataclass(frozen=True)
class _Layout:
    centres: Mapping[str, Point]
    columns: Mapping[str, tuple[float, float]]
    tints: Mapping[str, str]
    width: float
    height: float

    @classmethod
    def of(cls, nodes: pd.DataFrame, embeddings: list[str], example: pd.DataFrame) -> "_Layout":
        cells: dict[tuple[str, tuple[float, str]], list[str]] = {(LAST, (float("inf"), LOGITS)): [LOGITS]}
        for name in embeddings:
            cells[name.partition("@")[2], (0, EMBEDDING)] = [name]
        for node in nodes.sort_values("head").itertuples():
            cells.setdefault((node.span, (node.layer, node.kind)), []).append(node.node)
        middles = example.groupby("span")["position"].mean()
        spans = sorted({span for span, _ in cells}, key=lambda span: (span == LAST, middles.get(span, 0), span))
        levels = sorted({level for _, level in cells})
        # Half a cell more than the boxes need leaves room for the edges that pass them.
        widths = [max(len(names) for (its, _), names in cells.items() if its == span) * CELL + 0.4 for span in spans]
        stretch = max(1, 6.5 / sum(widths))
        edges = [stretch * sum(widths[:index]) for index in range(len(spans) + 1)]
        columns = dict(zip(spans, pairwise(edges), strict=True))
        centres = {
            name: (
                sum(columns[span]) / 2 + CELL * (index - (len(names) - 1) / 2),
                STRIP + 0.45 + ROW * levels.index(level),
            )
            for (span, level), names in cells.items()
            for index, name in enumerate(names)
        }
        tints = {span: "#f0f0f0" if span == REST else TINTS[index % len(TINTS)] for index, span in enumerate(spans)}
        return cls(centres, columns, tints, edges[-1], STRIP + 0.75 + ROW * (len(levels) - 1))


def _text(axes: Axes, at: Point, text: str, size: float = SMALL_TYPE - 1, **style: object) -> None:
    axes.text(*at, literal(text), ha="center", va="center", fontsize=size, zorder=4, in_layout=False, **style)  # type: ignore[arg-type]


def _box(axes: Axes, centre: Point, heading: str, detail: str, rounded: bool) -> None:
    (x, y), height = centre, BOX_HEIGHT if detail else BOX_HEIGHT * 0.6
    shape = "round,pad=0,rounding_size=0.08" if rounded else "square,pad=0"
    corner = (x - BOX_WIDTH / 2, y - height / 2)
    axes.add_patch(FancyBboxPatch(corner, BOX_WIDTH, height, shape, fc="white", ec="#333333", lw=0.7, zorder=3))
    _text(axes, (x, y + 0.12 * bool(detail)), heading, weight="bold")
    lines = textwrap.fill(detail.replace("_", " "), 22, max_lines=2, placeholder="…")
    _text(axes, (x, y - 0.075), lines, SMALL_TYPE - 2, linespacing=0.95)


def _edge(axes: Axes, sender: Point, receiver: Point, name: str, effect: float) -> None:
    port = PORTS.get(name, 0) * BOX_WIDTH
    start = (sender[0] + port / 3, sender[1] + BOX_HEIGHT * 0.3)
    end = (receiver[0] + port, receiver[1] - BOX_HEIGHT * (0.5 if name in (*PORTS, LOGITS) else 0.3))
    rise = end[1] - start[1]
    # An edge that skips rows of its own column swings out, or it would seem to end at the boxes between.
    swing = 0.0
    if rise > ROW and abs(receiver[0] - sender[0]) < BOX_WIDTH:
        swing = min(0.8 + 0.07 * rise / ROW, 1.1) * (-1 if name in ("q", "k") else 1)
    controls = [
        (start[0] + swing, start[1] + rise * (0.15 if swing else 0.5)),
        (end[0] + swing, end[1] - rise * (0.15 if swing else 0.5)),
    ]
    path = Path([start, *controls, end], [Path.MOVETO, *[Path.CURVE4] * 3])
    arrow = FancyArrowPatch(
        path=path,
        arrowstyle="-|>",
        mutation_scale=6,
        color=INPUTS.get(name, INPUTS[""])[1],
        lw=0.4 + 3 * min(abs(effect), 1) ** 0.75,
        ls="--" if effect < 0 else "-",
        alpha=0.8,
        zorder=2,
    )
    axes.add_artist(arrow).set_in_layout(False)


def _tokens(axes: Axes, tokens: pd.DataFrame, layout: _Layout) -> None:
    """The clean tokens, and under them the corrupted ones that differ. Long plain stretches are cut short."""
    cells = _shortened(tokens, layout.width / LETTER)
    widths = [max(len(clean), len(corrupted)) + 0.8 for _, clean, corrupted in cells]
    unit, left = layout.width / sum(widths), 0.0
    size = min(SMALL_TYPE - 1, (SMALL_TYPE - 1) * unit / LETTER)
    for (span, clean, corrupted), width in zip(cells, widths, strict=True):
        middle = left + unit * width / 2
        axes.add_patch(Rectangle((left, 0.27), unit * width, 0.22, fc=layout.tints.get(span, "white"), ec="white"))
        _text(axes, (middle, 0.38), clean, size, family="monospace")
        _text(axes, (middle, 0.13), corrupted, size, family="monospace", color="#b2182b")
        if span in layout.columns and span != REST:
            top = sum(layout.columns[span]) / 2
            path = Path([(middle, 0.49), (middle, 0.72), (top, 0.72), (top, STRIP)], [Path.MOVETO, *[Path.CURVE4] * 3])
            axes.add_artist(PathPatch(path, fc="none", ec=GREY, lw=0.4, in_layout=False))
        left += unit * width


def _shortened(tokens: pd.DataFrame, letters: float) -> list[tuple[str, str, str]]:
    """Each token's span and its clean and corrupted text, with as much of each run of one span as fits."""
    every = [
        (row.span, visible(row.clean), visible(row.corrupted) if row.corrupted != row.clean else "")
        for row in tokens.itertuples()
    ]
    runs = [list(run) for _, run in groupby(every, key=lambda cell: (cell[0], bool(cell[2])))]
    for most in (len(every), 12, 6, 3, 1):
        cells = [cell for run in runs for cell in _ends_of(run, most)]
        if sum(max(len(clean), len(corrupted)) + 0.8 for _, clean, corrupted in cells) <= letters:
            break
    return cells


def _ends_of(run: list[tuple[str, str, str]], most: int) -> list[tuple[str, str, str]]:
    if len(run) <= most + 1:
        return run
    return [
        *run[: most // 2 + most % 2 * (most > 1)],
        (run[0][0], "…", "…" * bool(run[0][2])),
        *run[len(run) - most // 2 :],
    ]
