"""The templates, which escape all text."""

from functools import cache

import jinja2
import pandas as pd

# A cell that reads exactly like a key becomes a badge of that style.
BADGES = {
    "holds": "holds",
    "does not hold": "fails",
    "undecided": "undecided",
    "confounded": "confounded",
    "not measured": "unmeasured",
}


def render(template: str, **values: object) -> str:
    return _templates().get_template(template).render(values)


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("toylab.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(badges=BADGES)
    templates.filters.update(kind=lambda block: type(block).__name__.lower(), cells=_cells)
    return templates


def _cells(rows: pd.DataFrame) -> tuple[list[str], list[list[str | None]]]:
    """The header and the body of a table, with None for each missing cell."""
    if any(rows.index.names):
        rows = rows.reset_index(allow_duplicates=True)
    body = [[None if pd.isna(cell) else str(cell) for cell in row] for row in rows.itertuples(index=False)]
    return [str(column) for column in rows.columns], body
