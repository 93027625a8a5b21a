"""One self-contained HTML page from whatever the studies hand it."""

from toylab.report.blocks import Attention, AttentionExample, Block, Chart, Note, Section, Table
from toylab.report.page import write_report

__all__ = ["Attention", "AttentionExample", "Block", "Chart", "Note", "Section", "Table", "write_report"]
