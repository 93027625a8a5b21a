"""Write sections as one HTML page that needs neither a network nor any other file to display."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from toylab.report.blocks import Chart, Section
from toylab.report.markup import render
from toylab.report.panels import SAVING, svg_uri


def write_report(folder: Path, title: str, sections: Sequence[Section]) -> Path:
    """Write `folder/report.html` and a PDF of each chart in `folder/figures`. Return the page's path."""
    charts = [block for section in sections for block in section.blocks if isinstance(block, Chart)]
    _check_distinct("section", (section.name for section in sections))
    _check_distinct("chart", (chart.name for chart in charts))

    images = {chart.name: _save(chart.figure, folder / "figures" / f"{chart.name}.pdf") for chart in charts}
    page = render("page.html", title=title, sections=sections, images=images)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "report.html"
    path.write_text(page, encoding="utf-8")
    return path


def _check_distinct(kind: str, names: Iterable[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"Each {kind} of a report needs a name of its own, but these repeat: {repeated}.")


def _save(figure: Figure, pdf: Path) -> str:
    """Save the figure as a PDF, and return it as the data URI of an SVG image."""
    pdf.parent.mkdir(parents=True, exist_ok=True)
    layout = figure.get_layout_engine()
    with matplotlib.rc_context(SAVING):
        # Laid out once, here. Left to `savefig`, each format would cost a layout and one more drawing.
        if layout:
            layout.execute(figure)
        figure.set_layout_engine(None)
        try:
            figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
            return svg_uri(figure)
        finally:
            figure.set_layout_engine(layout)
