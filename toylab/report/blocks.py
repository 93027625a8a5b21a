"""What a report is made of. Every string is plain text, and the page shows it literally.

A block's `plain` form is all that its template needs, as JSON can hold it.
"""

import base64
import html
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.figure import Figure

from toylab.report.markup import render

# A softmax in half precision can exceed 1 by a rounding step.
_LARGEST_WEIGHT = 1.01
# The largest 16-bit code stands for NaN, and the one below it for a weight of 1.
_MISSING_CODE = 2**16 - 1
_SHORT_PROMPT = 400
Plain = dict[str, Any]


@dataclass(frozen=True)
class Note:
    """A paragraph. A warning stands out from the text around it."""

    text: str
    warning: bool = False

    def plain(self) -> Plain:
        return {"kind": "note", **vars(self)}


@dataclass(frozen=True)
class Chart:
    """A figure, shown in the page and saved as `figures/<name>.pdf`.

    `reading` is a sentence on how to read it, and `table` names the CSV beside the report that holds its
    numbers. The figure is saved uncropped at its own size, so give it a layout (`layout="constrained"`).
    """

    name: str
    title: str
    reading: str
    table: str
    figure: Figure

    def __post_init__(self) -> None:
        _check_file_name(self.name)
        _check_file_name(self.table)

    def plain(self) -> Plain:
        """It lacks the `image`, until the figure is drawn."""
        return {"kind": "chart", "name": self.name, "title": self.title, "reading": self.reading, "table": self.table}


@dataclass(frozen=True)
class Table:
    """Cells already formatted as strings. A missing cell reads "no data"; the index shows if it has a name.

    `file` names a CSV beside the report to link to. A folded table stays closed until the reader opens it.
    `remarks` has a text for each row, which is shown beneath it across the whole table.
    """

    title: str
    rows: pd.DataFrame
    file: str | None = None
    caption: str = ""
    folded: bool = False
    remarks: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.file is not None:
            _check_file_name(self.file)

    def plain(self) -> Plain:
        rows = self.rows.reset_index(allow_duplicates=True) if any(self.rows.index.names) else self.rows
        return {
            "kind": "table",
            "title": self.title,
            "header": [str(column) for column in rows.columns],
            "body": [[None if pd.isna(cell) else str(cell) for cell in row] for row in rows.itertuples(index=False)],
            "file": self.file,
            "caption": self.caption,
            "folded": bool(self.folded),
            "remarks": list(self.remarks),
        }


@dataclass(frozen=True)
class AttentionExample:
    """The attention that each head pays from a few tokens of one sequence.

    `queries` and `marked` are positions in `tokens`. The viewer outlines the marked tokens and adds up the
    weight on them. It opens on `first_query`, a position, or else on the last query. A weight that is NaN, as from
    a model that diverged, reads "no data".
    """

    label: str
    tokens: Sequence[str]
    queries: Sequence[int]
    weights: Float[np.ndarray, "query head token"]
    marked: Sequence[int]
    first_query: int | None = None

    def __post_init__(self) -> None:
        queries = len(self.queries)
        tokens = len(self.tokens)
        shape = self.weights.shape
        if queries == 0:
            raise ValueError(f"Example {self.label!r} needs at least one query.")
        if len(shape) != 3 or (shape[0], shape[2]) != (queries, tokens):
            raise ValueError(
                f"Example {self.label!r} needs weights of shape ({queries}, heads, {tokens}), not {shape}."
            )
        for position in (*self.queries, *self.marked):
            if not 0 <= position < tokens:
                raise ValueError(f"Example {self.label!r} has {tokens} tokens, so no position {position}.")
        if self.first_query is not None and self.first_query not in self.queries:
            raise ValueError(f"Example {self.label!r} has no query at position {self.first_query} to open on.")
        if np.any((self.weights < 0) | (self.weights > _LARGEST_WEIGHT)):
            raise ValueError(f"Example {self.label!r} has attention weights that are not between 0 and 1.")


@dataclass(frozen=True, repr=False)
class Attention:
    """A viewer that shades an example's tokens by the weight that one head gives them from one query.

    It opens on the first example and on `first_head`, by default the first of `heads`. It shows itself in Jupyter.
    """

    title: str
    heads: Sequence[str]
    examples: Sequence[AttentionExample]
    first_head: str | None = None

    def __post_init__(self) -> None:
        if len(self.heads) == 0 or len(self.examples) == 0:
            raise ValueError(f"Viewer {self.title!r} needs at least one head and one example.")
        if self.first_head is not None and self.first_head not in self.heads:
            raise ValueError(f"Viewer {self.title!r} has no head {self.first_head!r} to open on.")
        for example in self.examples:
            if example.weights.shape[1] != len(self.heads):
                raise ValueError(
                    f"Viewer {self.title!r} names {len(self.heads)} heads, "
                    f"but example {example.label!r} has weights for {example.weights.shape[1]}."
                )

    def __repr__(self) -> str:
        return f"<{self.title}: {len(self.heads)} heads on {len(self.examples)} examples>"

    def save(self, path: str | Path) -> None:
        """Write the viewer as a page that needs no other file."""
        Path(path).expanduser().write_text(render("alone.html", block=self.plain()), encoding="utf-8")

    def _repr_html_(self) -> str:
        # A frame keeps the notebook's styles and the other viewers out. The page inside sets its height.
        page = html.escape(render("alone.html", block=self.plain()))
        return f'<iframe srcdoc="{page}" title="Attention" style="width: 100%; height: 24rem; border: 0"></iframe>'

    def plain(self) -> Plain:
        return {
            "kind": "attention",
            "title": self.title,
            "heads": list(self.heads),
            "first_head": self.first_head,
            "labels": [example.label for example in self.examples],
            "data": self.data(),
        }

    def data(self) -> dict[str, object]:
        """What `attention.js` reads."""
        examples = [
            {
                "tokens": list(example.tokens),
                "queries": [int(position) for position in example.queries],
                "firstQuery": int(example.queries[-1] if example.first_query is None else example.first_query),
                "marked": [int(position) for position in example.marked],
                "weights": _pack(example.weights),
            }
            for example in self.examples
        ]
        return {"missingCode": _MISSING_CODE, "examples": examples}


@dataclass(frozen=True)
class Transcript:
    """A prompt in pieces, each with whether it is marked; a right output; and the model's, if that is known."""

    title: str
    prompt: Sequence[tuple[str, bool]]
    gold: str
    output: str | None = None
    correct: bool = False

    def plain(self) -> Plain:
        return {"kind": "transcript", **vars(self), "prompt": list(self._shown_prompt())}

    def _shown_prompt(self) -> Iterator[tuple[str, bool]]:
        """A short prompt stays on one line, and a mark on white space can be seen."""
        is_short = sum(len(text) for text, _ in self.prompt) <= _SHORT_PROMPT
        for text, marked in self.prompt:
            if marked and not text.strip():
                text = text.replace(" ", "␣").replace("\n", "↵" if is_short else "↵\n")
            yield text.replace("\n", "↵") if is_short else text, marked


@dataclass(frozen=True)
class Findings:
    """Sentences, each with the name of the section that holds its evidence."""

    title: str
    sentences: Sequence[tuple[str, str]]
    caption: str = ""
    folded: bool = False

    def plain(self) -> Plain:
        return {"kind": "findings", **vars(self)}


@dataclass(frozen=True)
class Account:
    """A paragraph, and then what it leaves uncertain. A sentence comes with the section of its evidence, or with ""."""

    title: str
    sentences: Sequence[tuple[str, str]]
    doubts: Sequence[tuple[str, str]] = ()
    folded: bool = False

    def plain(self) -> Plain:
        return {"kind": "account", **vars(self)}


Block = Note | Chart | Table | Attention | Transcript | Findings | Account


@dataclass(frozen=True)
class Section:
    """An entry in the table of contents. `name` is its anchor: `report.html#<name>`."""

    name: str
    title: str
    blocks: Sequence[Block | Plain]
    """A plain one is already drawn."""


def _check_file_name(name: str) -> None:
    if not name or "/" in name or "\\" in name:
        raise ValueError(f"Expected the name of a file without a folder, not {name!r}.")


def _pack(weights: np.ndarray) -> str:
    """Weights as base64 of little-endian 16-bit codes, each within 0.00002 of the original.

    The codes are evenly spaced in the square root of the weight. Evenly spaced weights would round the many
    tiny ones of a long sequence to zero, and bias their sum.
    """
    codes = np.rint(np.sqrt(weights.astype(np.float64).clip(max=1)) * (_MISSING_CODE - 1))
    return base64.b64encode(np.nan_to_num(codes, nan=_MISSING_CODE).astype("<u2").tobytes()).decode("ascii")
