"""Write sections as one HTML page that needs neither a network nor any other file to display."""

import base64
import io
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import jinja2
import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from toylab.report.blocks import Attention, Chart, Section

# A cell that reads exactly like a key becomes a badge of that style.
_BADGES = {"holds": "holds", "does not hold": "fails", "undecided": "undecided", "confounded": "confounded"}

# The largest 16-bit code stands for NaN, and the one below it for a weight of 1.
_MISSING_CODE = 2**16 - 1


def write_report(folder: Path, title: str, sections: Sequence[Section]) -> Path:
    """Write `folder/report.html` and a PDF of each chart in `folder/figures`. Return the page's path."""
    charts = [block for section in sections for block in section.blocks if isinstance(block, Chart)]
    _check_distinct("section", (section.name for section in sections))
    _check_distinct("chart", (chart.name for chart in charts))

    images = {chart.name: _save(chart.figure, folder / "figures" / f"{chart.name}.pdf") for chart in charts}
    page = _templates().get_template("page.html").render(title=title, sections=sections, images=images)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "report.html"
    path.write_text(page, encoding="utf-8")
    return path


def _check_distinct(kind: str, names: Iterable[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"Each {kind} of a report needs a name of its own, but these repeat: {repeated}.")


def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("toylab.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(badges=_BADGES)
    templates.filters.update(kind=lambda block: type(block).__name__.lower(), cells=_cells, viewer_data=_viewer_data)
    return templates


def _save(figure: Figure, pdf: Path) -> str:
    """Save the figure as a PDF, and return it as the data URI of an SVG image."""
    pdf.parent.mkdir(parents=True, exist_ok=True)
    svg = io.BytesIO()
    layout = figure.get_layout_engine()
    with matplotlib.rc_context(
        {
            "pdf.fonttype": 42,  # TrueType: many publishers refuse the default, Type 3
            "svg.fonttype": "path",  # the reader may lack the font
            "svg.hashsalt": "toylab",  # with the dates left out, the same figure gives the same bytes
            "savefig.dpi": 200,  # for the parts that are bitmaps, such as heat maps
            # Cropping and automatic layout each cost one more drawing of the figure.
            "savefig.bbox": "standard",
            "figure.autolayout": False,
            "figure.constrained_layout.use": False,
        }
    ):
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
        figure.set_layout_engine(None)  # the SVG keeps the layout just computed for the PDF
        try:
            figure.savefig(svg, format="svg", metadata={"Date": None})
        finally:
            figure.set_layout_engine(layout)
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode("ascii")


def _cells(rows: pd.DataFrame) -> tuple[list[str], list[list[str | None]]]:
    """The header and the body of a table, with None for each missing cell."""
    if any(rows.index.names):
        rows = rows.reset_index(allow_duplicates=True)
    body = [[None if pd.isna(cell) else str(cell) for cell in row] for row in rows.itertuples(index=False)]
    return [str(column) for column in rows.columns], body


def _viewer_data(viewer: Attention) -> dict[str, object]:
    """What `attention.js` reads."""
    return {
        "missingCode": _MISSING_CODE,
        "examples": [
            {
                "tokens": list(example.tokens),
                "queries": [int(position) for position in example.queries],
                "marked": [int(position) for position in example.marked],
                "weights": _pack(example.weights),
            }
            for example in viewer.examples
        ],
    }


def _pack(weights: np.ndarray) -> str:
    """Weights as base64 of little-endian 16-bit codes, each within 0.00002 of the original.

    The codes are evenly spaced in the square root of the weight. Evenly spaced weights would round the many
    tiny ones of a long sequence to zero, and bias their sum.
    """
    codes = np.rint(np.sqrt(weights.astype(np.float64).clip(max=1)) * (_MISSING_CODE - 1))
    return base64.b64encode(np.nan_to_num(codes, nan=_MISSING_CODE).astype("<u2").tobytes()).decode("ascii")
