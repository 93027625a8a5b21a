"""Write sections as one HTML page that needs neither a network nor any other file to display."""

import gc
import io
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from toylab.files import write_atomically
from toylab.report.blocks import Block, Chart, Plain, Section
from toylab.report.fonts import small_fonts
from toylab.report.markup import render
from toylab.report.panels import SAVING, svg_uri
from toylab.workers import run_all

FIGURES_OF_A_WORKER = 8
"""Fewer are drawn before a worker has started."""


def write_report(
    folder: Path,
    title: str,
    sections: Sequence[Section],
    write: Callable[[dict[str, bytes]], None] | None = None,
    workers: int = 1,
) -> Path:
    """Write `folder/report.html` and a PDF of each chart in `folder/figures`. Return the page's path.

    If `write` is given, it is the one to put the files there: it gets their contents by name. Up to
    `workers` processes share the drawing.
    """
    _check_distinct("section", (section.name for section in sections))
    drawn, files = draw_blocks([section.blocks for section in sections], workers)
    sections = [replace(section, blocks=blocks) for section, blocks in zip(sections, drawn, strict=True)]
    files["report.html"] = render("page.html", title=title, sections=sections).encode()
    if write:
        write(files)
    else:
        for name, contents in files.items():
            write_atomically(folder / name, contents)
    return folder / "report.html"


def draw_blocks(
    parts: Sequence[Sequence[Block | Plain]], workers: int = 1
) -> tuple[list[list[Plain]], dict[str, bytes]]:
    """Each part's blocks in their plain form, and by file name the PDF of each chart that had still to be drawn."""
    plain = [[block if isinstance(block, dict) else block.plain() for block in part] for part in parts]
    plain_charts = [block for part in plain for block in part if block["kind"] == "chart"]
    _check_distinct("chart", (chart["name"] for chart in plain_charts))

    by_name = {chart["name"]: chart for chart in plain_charts}
    charts = [block for part in parts for block in part if isinstance(block, Chart)]
    files = {}
    for chart, (pdf, image) in zip(charts, _draw_all([chart.figure for chart in charts], workers), strict=True):
        files[pdf_file(chart.name)] = pdf
        by_name[chart.name]["image"] = image
    return plain, files


@contextmanager
def seldom_collecting() -> Iterator[None]:
    """Figures are so many small objects that Python's search for garbage among them would take a tenth of the time."""
    before = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*before)


def current_style() -> dict[str, Any]:
    """Matplotlib's settings. To ask for the back end would import pyplot."""
    return {key: matplotlib.rcParams[key] for key in matplotlib.rcParams if key != "backend"}


def _use_style(style: Any) -> None:
    matplotlib.rcParams.update(style)


def pdf_file(chart: str) -> str:
    return f"figures/{chart}.pdf"


def _check_distinct(kind: str, names: Iterable[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"Each {kind} of a report needs a name of its own, but these repeat: {repeated}.")


def _draw_all(figures: Sequence[Figure], workers: int) -> list[tuple[bytes, str]]:
    drawn: dict[int, tuple[bytes, str]] = {}
    jobs = [partial(_drawn, figure) for figure in figures]
    workers = min(workers, len(jobs) // FIGURES_OF_A_WORKER)
    run_all(jobs, workers, drawn.__setitem__, setup=[partial(_use_style, current_style())])
    return [drawn[index] for index in range(len(figures))]


@seldom_collecting()
def _drawn(figure: Figure) -> tuple[bytes, str]:
    """The figure as a PDF, and as the data URI of an SVG image."""
    pdf = io.BytesIO()
    layout = figure.get_layout_engine()
    with matplotlib.rc_context(SAVING):
        # Laid out once, here. Left to `savefig`, each format would cost a layout and one more drawing.
        if layout:
            layout.execute(figure)
        figure.set_layout_engine(None)
        try:
            image = svg_uri(figure)  # First, since ticks get their text only when they are drawn.
            with small_fonts(figure):
                figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
            return pdf.getvalue(), image
        finally:
            figure.set_layout_engine(layout)
