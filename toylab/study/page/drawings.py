"""Keeps the drawn parts of a report, so that drawing it again costs only the parts that have changed."""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import matplotlib

from toylab.files import write_atomically
from toylab.report import Block
from toylab.report.blocks import Plain
from toylab.report.page import current_style, draw_blocks, pdf_file
from toylab.report.palette import current_palette
from toylab.study.own_files import OwnFiles, read_record

FILE = ".toylab-drawings.json"


@dataclass
class _Part:
    key: str
    blocks: list[Any]
    palette: dict[str, Any]
    """The colours once the part was made, which the later ones follow."""


class Drawings:
    """`code` stands for all the code that draws. With None, nothing is kept."""

    def __init__(self, files: OwnFiles, code: str | None) -> None:
        self._files = files
        self._code = code
        self._stored = read_record(files.folder / FILE) if code else {}
        self._parts: dict[str, _Part] = {}

    def add(self, name: str, inputs: object, make: Callable[[], Iterable[Block]]) -> None:
        """Make a part, unless it is kept with the same `inputs`, which must stand for all that `make` reads."""
        palette = current_palette()
        style = [matplotlib.__version__, current_style(), palette.state()]
        key = hashlib.sha256(json.dumps([self._code, style, inputs], default=str).encode()).hexdigest()
        kept = self._stored.get(name, {})
        if kept.get("key") == key and all(self._files.checksum(pdf) == crc for pdf, crc in kept["pdfs"].items()):
            palette.restore(kept["palette"])
            blocks = kept["blocks"]
        else:
            blocks = list(make())
        self._parts[name] = _Part(key, blocks, palette.state())

    def drawn(self, workers: int) -> dict[str, list[Plain]]:
        """Every part, by name. This draws the new ones, and writes their PDFs."""
        plain, pdfs = draw_blocks([part.blocks for part in self._parts.values()], workers)
        self._files.write(pdfs)
        drawn = dict(zip(self._parts, plain, strict=True))
        if self._code:
            records = {name: self._record(part, drawn[name]) for name, part in self._parts.items()}
            write_atomically(self._files.folder / FILE, json.dumps(records, default=str))
        return drawn

    def _record(self, part: _Part, blocks: list[Plain]) -> dict[str, Any]:
        pdfs = [pdf_file(block["name"]) for block in blocks if block["kind"] == "chart"]
        checksums = {pdf: self._files.checksum(pdf) for pdf in pdfs}
        return {"key": part.key, "blocks": blocks, "palette": part.palette, "pdfs": checksums}
