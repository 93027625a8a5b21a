"""A figure whose panels share one legend, outside them all, and one colour scale for each quantity."""

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator

from toylab.report.palette import Look, current_palette

SMALL_TYPE = 8
LEGEND_ROW_INCHES = 0.19
LETTER_INCHES = 0.065
SAVING: Any = {
    "pdf.fonttype": 42,  # TrueType: many publishers refuse the default, Type 3
    "svg.fonttype": "path",  # the reader may lack the font
    "svg.hashsalt": "toylab",  # with the dates left out, the same figure gives the same bytes
    "savefig.dpi": 200,  # for the parts that are bitmaps, such as heat maps
    # Cropping and automatic layout each cost one more drawing of the figure.
    "savefig.bbox": "standard",
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
}


@dataclass
class Scale:
    """The colours of one quantity, in all the panels that show it."""

    label: str
    colour_map: str
    norm: Normalize
    panels: list[Axes] = field(default_factory=list)
    numbers: dict[Text, float] = field(default_factory=dict)
    """The values that are written on their cells."""
    has_bar: bool = False


class Panels(Figure):
    """A matplotlib figure. It shows itself in Jupyter, and `savefig` writes it in any format."""

    def __init__(self, width: float, height: float) -> None:
        super().__init__(figsize=(width, height), layout=_WithColourBars())
        self.scales: dict[object, Scale] = {}
        self._palette = current_palette()
        self._panels_height = height
        self._looks: dict[str, Look] = {}
        self._entries: dict[str, Artist] = {}

    def looks(self, names: Sequence[str], ordered: bool = False) -> list[Look]:
        """The look of each name: its own throughout the report, and unlike any other in this figure."""
        looks = self._palette.looks(names, self._looks, ordered)
        self._looks |= dict(zip(names, looks, strict=True))
        return looks

    def add_to_legend(self, entries: dict[str, Artist]) -> None:
        """The figure grows to make room, so the legend never covers data."""
        if entries.keys() <= self._entries.keys():
            return
        self._entries |= {name: artist for name, artist in entries.items() if name not in self._entries}
        widest = 0.55 + LETTER_INCHES * max(map(len, self._entries))
        columns = max(1, int(self.get_figwidth() / widest))
        self.legends.clear()
        self.legend(
            list(self._entries.values()),
            list(self._entries),
            loc="outside upper left",
            ncols=columns,
            fontsize=SMALL_TYPE,
            frameon=False,
            columnspacing=1.2,
        )
        self.set_figheight(self._panels_height + LEGEND_ROW_INCHES * math.ceil(len(self._entries) / columns))

    def add_colour_bars(self) -> None:
        for scale in self.scales.values():
            if not scale.has_bar:
                scale.has_bar = True
                rows = {round(axes.get_position().y0, 3) for axes in scale.panels}
                colours = ScalarMappable(scale.norm, scale.colour_map)
                bar = self.colorbar(colours, ax=scale.panels, aspect=18 * len(rows), pad=0.02, ticks=MaxNLocator(4))
                bar.set_label(scale.label, fontsize=SMALL_TYPE)
                bar.ax.tick_params(labelsize=SMALL_TYPE - 1)
                for text, value in scale.numbers.items():
                    red, green, blue, _ = colours.to_rgba(np.array([value]))[0]
                    text.set_color("white" if 0.3 * red + 0.6 * green + 0.1 * blue < 0.5 else "black")

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with matplotlib.rc_context({"pdf.fonttype": SAVING["pdf.fonttype"]}):
            super().savefig(*arguments, **options)

    def _repr_html_(self) -> str:
        return f'<img src="{svg_uri(self)}" alt="A figure" style="max-width: 100%">'


class _WithColourBars(ConstrainedLayoutEngine):
    """A colour bar needs all the panels of its scale, which are known only when the figure is laid out."""

    def execute(self, fig: Figure) -> Any:
        if isinstance(fig, Panels):
            fig.add_colour_bars()
        return super().execute(fig)


def svg_uri(figure: Figure) -> str:
    """The figure as the data URI of an SVG image."""
    svg = io.BytesIO()
    with matplotlib.rc_context(SAVING):
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode("ascii")
