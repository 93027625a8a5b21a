"""One self-contained HTML page from whatever the studies hand it."""

from toylab.report.blocks import (
    Account,
    Attention,
    AttentionExample,
    Block,
    Chart,
    Findings,
    Note,
    Section,
    Table,
    Transcript,
)
from toylab.report.page import write_report

__all__ = [
    "Account",
    "Attention",
    "AttentionExample",
    "Block",
    "Chart",
    "Findings",
    "Note",
    "Section",
    "Table",
    "Transcript",
    "write_report",
]
