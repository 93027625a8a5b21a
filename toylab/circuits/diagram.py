"""Draws a circuit over the tokens of one example: spans from left to right, and layers from the bottom up."""

import textwrap
from collections.abc import Mapping
from itertools import groupby
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyBboxPatch, PathPatch, Polygon, Rectangle
from matplotlib.path import Path

from toylab.circuits.circuit import Circuit
from toylab.circuits.graph import EMBEDDING, HEAD, LOGITS
from toylab.circuits.layout import BOX_WIDTH, STRIP, Box, Layout, lay_out
from toylab.circuits.pairs import REST
from toylab.circuits.plots import visible
from toylab.errors import UserError
from toylab.report.charts import literal
from toylab.report.palette import GREY
from toylab.report.panels import SMALL_TYPE, Panels

INPUTS = {"q": ("query", "#e69f00"), "k": ("key", "#0072b2"), "v": ("value", "#cc79a7"), "": ("MLP or logits", GREY)}
PORTS = {"q": -0.27, "k": 0.0, "v": 0.27}
"""Where each input enters a head's box, in inches from the middle."""
TINTS = ("#fdf1d9", "#e3f1fa", "#e5f4eb", "#f8e9f1", "#edeaf7", "#f5f5da", "#fae8df", "#e0f3f3")
CORRUPTED = "#b2182b"
LETTER, ARROW, ROW_NAMES = 0.062, 0.065, 0.55
"""In inches: the width of a letter, the height of an arrow's tip, and the room left of the tokens."""
MOST_NODES, LEAST_EFFECT = 24, 0.03
OPENING = 6
"""So many of the first tokens are always shown, as they often pose the question."""
Point = tuple[float, float]
Cell = tuple[str, str, str]
"""A token's span, its clean text, and its corrupted text if that differs."""


def plot_circuit(circuit: Circuit, most_nodes: int = MOST_NODES, least_effect: float = LEAST_EFFECT) -> Figure:
    """The circuit as a diagram, over the tokens of a held-out pair. `savefig("circuit.pdf")` writes it for a paper.

    Args:
        circuit: From `find_circuit`.
        most_nodes: Only so many of the most important nodes are drawn. The title says if any are left out.
        least_effect: Weaker nodes and edges are left out, but for the strongest edge into and out of each node.

    Returns:
        A matplotlib figure. A node shows its role and the faithfulness lost without it. An edge's width is its real
        effect, and its colour the input that it enters. A dashed edge works against the answer.

    >>> import toylab
    >>> run = toylab.load_run("reference/counting/thinking")
    >>> pairs = run.task.contrasts("selection", 4)[0]
    >>> circuit = toylab.find_circuit(run.subject, *pairs.columns, spans=[], most_nodes=8, controls=0)
    >>> figure = toylab.plot_circuit(circuit)
    """
    if not isinstance(circuit, Circuit):
        raise UserError("This plot takes the circuit that find_circuit returns.")
    if not circuit:
        raise UserError(f"There is no circuit to draw. {circuit.reason}")
    tables = circuit.nodes, circuit.edges, circuit.example
    return draw(*tables, circuit.faithfulness, circuit.possible_nodes, most_nodes, least_effect)


def draw(
    nodes: pd.DataFrame,
    edges: pd.DataFrame,
    example: pd.DataFrame,
    faithfulness: float,
    possible_nodes: int,
    most_nodes: int = MOST_NODES,
    least_effect: float = LEAST_EFFECT,
) -> Figure:
    """From a circuit's tables, in which nodes and edges come most important first."""
    kept = edges[edges["kept"].astype(bool)]
    shown = nodes[nodes["importance"] >= least_effect].head(most_nodes)
    drawn = _edges_to_draw(shown, kept, least_effect)
    title = f"Faithfulness {faithfulness:.2f} with {len(nodes)} of {possible_nodes} nodes and {len(kept)} edges"
    if len(shown) < len(nodes) or len(drawn) < len(kept):
        title += f". The strongest {len(shown)} nodes and {len(drawn)} edges are drawn"
    layout = lay_out(shown, drawn, example)

    figure = Panels(layout.width + 0.1, layout.height + 0.35)
    axes = figure.add_subplot(xlim=(0, layout.width), ylim=(0, layout.height))
    axes.set_axis_off()
    axes.set_title(title, fontsize=SMALL_TYPE, loc="left", y=1)
    tints = {
        span: "#f2f2f2" if span == REST else TINTS[index % len(TINTS)] for index, span in enumerate(layout.columns)
    }
    for span, (left, right) in layout.columns.items():
        axes.add_artist(Rectangle((left + 0.02, STRIP), right - left - 0.04, layout.height, fc=tints[span], lw=0))
        _text(axes, ((left + right) / 2, STRIP + 0.11), span.replace("_", " "), weight="bold")
    for edge in drawn[::-1].itertuples():
        _edge(axes, layout, layout.boxes[edge.sender], layout.boxes[edge.receiver], edge.input, edge.effect)
    _boxes(axes, layout, shown, example.iloc[-1])
    _tokens(axes, layout, example.iloc[:-1], tints)
    legend = {f"into {name}": Line2D([], [], color=colour, lw=2) for name, colour in INPUTS.values()}
    against = {"negative": Line2D([], [], color=GREY, ls="--")} if (drawn["effect"] < 0).any() else {}
    figure.legend(
        (legend | against).values(), legend | against, loc="outside lower center", ncols=5, fontsize=7, frameon=False
    )
    return figure


def _edges_to_draw(nodes: pd.DataFrame, edges: pd.DataFrame, least_effect: float) -> pd.DataFrame:
    """Between the nodes that are drawn: the strong edges, and the strongest into and out of each node."""
    named = {*nodes["node"], LOGITS}
    from_drawn = edges["sender"].isin(named) | edges["sender"].str.startswith(EMBEDDING)
    edges = edges[from_drawn & edges["receiver"].isin(named)].fillna({"effect": 0})
    strongest_out = ~edges["sender"].duplicated() & edges["sender"].isin(named)
    return edges[(edges["effect"].abs() >= least_effect) | strongest_out | ~edges["receiver"].duplicated()]


def _text(axes: Axes, at: Point, text: str, size: float = SMALL_TYPE - 1, **style: Any) -> None:
    axes.text(*at, literal(text), ha="center", va="center", fontsize=size, zorder=5, in_layout=False, **style)


def _boxes(axes: Axes, layout: Layout, nodes: pd.DataFrame, answers: pd.Series) -> None:
    def box(name: str, heading: str, detail: str = "", effect: float = 0, rounded: bool = False) -> None:
        x, (bottom, top) = layout.boxes[name].x, layout.rows[layout.boxes[name].row]
        shape = "round,pad=0,rounding_size=0.08" if rounded else "square,pad=0"
        style: Any = {"fc": "white", "ec": "#333333", "lw": 0.5 + min(abs(effect), 1), "zorder": 4, "in_layout": False}
        axes.add_artist(FancyBboxPatch((x - BOX_WIDTH / 2, bottom), BOX_WIDTH, top - bottom, shape, **style))
        _text(axes, (x, top - 0.115), heading, weight="bold")
        if detail:
            lines = textwrap.fill(detail, 19, max_lines=2, placeholder="…")
            _text(axes, (x, bottom + 0.125), lines, SMALL_TYPE - 2, linespacing=0.9)

    for node in nodes.itertuples():
        # The edge to the logits shows the rest of the role.
        role = node.role.partition(";")[0].replace("_", " ") if node.kind == HEAD and pd.notna(node.role) else ""
        heading = f"{node.node.partition('@')[0].replace('MLP', ' MLP')}  {node.effect:z.2f}"
        box(node.node, heading, role, node.effect, rounded=node.kind == HEAD)
    for name in layout.boxes:
        if name.startswith(EMBEDDING):
            box(name, EMBEDDING)
    box(LOGITS, LOGITS, f"{visible(answers['clean'])} over {visible(answers['corrupted'])}")


def _edge(axes: Axes, layout: Layout, sender: Box, receiver: Box, name: str, effect: float) -> None:
    """An arrow into the receiver's input `name`. Past any rows between the two, it rises in the sender's lane."""
    width, colour = 0.5 + 3 * min(abs(effect), 1) ** 0.75, INPUTS.get(name, INPUTS[""])[1]
    start = sender.x, layout.rows[sender.row][1]
    if receiver.row > sender.row + 1:
        assert sender.lane is not None
        joins, leaves = (sender.lane, layout.rows[sender.row + 1][0]), (sender.lane, layout.rows[receiver.row - 1][1])
        _curve(axes, [start, joins, leaves], ec=GREY, lw=width, zorder=2)
        start = leaves
    x, y = receiver.x + PORTS.get(name, 0), layout.rows[receiver.row][0]
    _curve(axes, [start, (x, y - ARROW)], ec=colour, lw=width, ls="--" if effect < 0 else "-", zorder=3)
    half = 0.02 + 0.008 * width
    tip = [(x - half, y - ARROW), (x + half, y - ARROW), (x, y)]
    axes.add_artist(Polygon(tip, fc=colour, lw=0, zorder=3, in_layout=False))


def _curve(axes: Axes, points: list[Point], **style: Any) -> None:
    """A line that passes each point going straight up."""
    vertices = points[:1]
    for x, y in points[1:]:
        (left, bottom) = vertices[-1]
        vertices += [(left, bottom + 0.7 * (y - bottom)), (x, y - 0.7 * (y - bottom)), (x, y)]
    codes = [Path.MOVETO] + [Path.CURVE4] * (len(vertices) - 1)
    axes.add_artist(PathPatch(Path(vertices, codes), fc="none", in_layout=False, **style))


def _tokens(axes: Axes, layout: Layout, tokens: pd.DataFrame, tints: Mapping[str, str]) -> None:
    """The clean tokens, and under them the corrupted ones that differ. Long plain stretches are cut short."""
    room = layout.width - ROW_NAMES
    cells = _shortened(tokens.assign(span=tokens["span"].where(tokens["span"].isin(tints), "")), 1.2 * room / LETTER)
    widths = [max(len(clean), len(corrupted)) + 0.8 for _, clean, corrupted in cells]
    unit, left = room / sum(widths), ROW_NAMES
    size = (SMALL_TYPE - 1) * min(1, unit / LETTER)
    _text(axes, (ROW_NAMES / 2, 0.32), "clean", SMALL_TYPE - 2, color=GREY)
    _text(axes, (ROW_NAMES / 2, 0.11), "corrupted", SMALL_TYPE - 2, color=CORRUPTED)
    for (span, clean, corrupted), width in zip(cells, widths, strict=True):
        middle = left + unit * width / 2
        _text(axes, (middle, 0.32), clean, size, family="monospace")
        if corrupted:
            _text(axes, (middle, 0.11), corrupted, size, family="monospace", color=CORRUPTED)
        if span in tints:
            axes.add_artist(Rectangle((left, 0.22), unit * width, 0.2, fc=tints[span], ec="white", in_layout=False))
        if span in tints and span != REST:
            _curve(axes, [(middle, 0.42), (sum(layout.columns[span]) / 2, STRIP)], ec=GREY, lw=0.4)
        left += unit * width


def _shortened(tokens: pd.DataFrame, letters: float) -> list[Cell]:
    """The tokens' cells, with as much of each run of one span as fits."""
    every = [
        (row.span, visible(row.clean), visible(row.corrupted) if row.corrupted != row.clean else "")
        for row in tokens.itertuples()
    ]
    runs = [list(run) for _, run in groupby(every[OPENING:], key=lambda cell: (cell[0], bool(cell[2])))]
    for most in (len(every), 24, 16, 12, 8, 6, 4, 2, 1):
        cells = every[:OPENING] + [cell for run in runs for cell in _ends_of(run, most)]
        if sum(max(len(clean), len(corrupted)) + 0.8 for _, clean, corrupted in cells) <= letters:
            break
    return cells


def _ends_of(run: list[Cell], most: int) -> list[Cell]:
    """Up to half of `most` cells from each end of a run, with an ellipsis for those between."""
    if len(run) <= most + 1:
        return run
    span, _, corrupted = run[0]
    ellipsis = (span, "…", "…" if corrupted else "")
    half = most // 2
    return [*run[:half], ellipsis, *run[len(run) - half :]]
