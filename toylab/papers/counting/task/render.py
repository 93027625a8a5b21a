"""Lays a whole batch of inputs out, as `Layout.gold_output` does one."""

from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from toylab.papers.counting.task.layout import ANS, COUNT_CHAR, END_THINK, LONGEST_GAP, SEP, THINK, Layout
from toylab.tasks import BOS, EOS, FIRST_COMPONENT, PAD, PROMPT, UNSUPERVISED, Batch

COMPONENTS = ("count", "marker", "structure")
COUNT, MARKER, STRUCTURE = range(FIRST_COMPONENT, FIRST_COMPONENT + len(COMPONENTS))

Slots = Int[Tensor, "2 batch *slot"]
"""Places where a row may have a token: the tokens, stacked on their roles. A row without one there has `PAD`."""


@dataclass(frozen=True)
class Inputs:
    """`gaps` are the numbers of fillers before each item and after the last; only `jittered` uses them."""

    query: Int[Tensor, "batch member"]
    window: Int[Tensor, "batch character"]
    gaps: Int[Tensor, "batch gap"]

    def hits(self) -> Bool[Tensor, "batch character"]:
        return (self.window[:, :, None] == self.query[:, None, :]).any(dim=2)


def render(layout: Layout, inputs: Inputs) -> Batch:
    """Lay out every token that any row could have, then close each row up. No shape depends on the data."""
    count = inputs.hits().sum(dim=1, keepdim=True)
    always = partial(_slots, torch.ones_like(count, dtype=torch.bool))
    prompt = [always(tokens, PROMPT) for tokens in (BOS, COUNT_CHAR, inputs.query, SEP, inputs.window)]
    parts = [
        always(ANS, STRUCTURE),
        always(layout.vocabulary.counts.start + count - 1, COUNT),
        always(EOS, STRUCTURE),
    ]
    if layout.mode == "thinking":
        items = _items(layout, inputs, count)
        # As many fillers as a row left out, so that a jittered <Ans> stands at one position for every count.
        rest = _slots((items[0] == PAD) & (layout.task.trace == "jittered"), layout.vocabulary.filler, UNSUPERVISED)
        parts = [always(THINK, STRUCTURE), items, always(END_THINK, STRUCTURE), rest, *parts]
    output = torch.cat(parts, dim=2)
    order = (output[0] == PAD).argsort(dim=1, stable=True)[:, : layout.longest_output]
    tokens, roles = torch.cat([*prompt, output.gather(2, order.expand(2, -1, -1))], dim=2)
    return Batch(tokens, roles, layout.window_start + inputs.window.shape[1])


def _items(layout: Layout, inputs: Inputs, count: Int[Tensor, "batch 1"]) -> Slots:
    trace, filler = layout.task.trace, layout.vocabulary.filler
    index = torch.arange(layout.task.max_count)
    listed = (index < count)[:, :, None]
    hits_first = (~inputs.hits()).argsort(dim=1, stable=True)
    needles = inputs.window.gather(1, hits_first[:, : len(index)])[:, :, None]
    item = [_slots(listed, SEP, STRUCTURE), _slots(listed, filler if trace == "filler" else needles, MARKER)]
    if trace == "numbered":
        item.insert(0, _slots(listed, layout.vocabulary.counts.start + index[:, None], STRUCTURE))
    if trace != "jittered":
        return torch.cat(item, dim=3).flatten(2)
    gaps = torch.arange(LONGEST_GAP) < inputs.gaps[:, :, None]
    item.append(_slots(gaps[:, 1:] & listed, filler, UNSUPERVISED))
    return torch.cat([_slots(gaps[:, 0], filler, UNSUPERVISED), torch.cat(item, dim=3).flatten(2)], dim=2)


def _slots(present: Bool[Tensor, "batch *slot"], tokens: Tensor | int, role: int) -> Slots:
    filled = torch.where(present, tokens, PAD)
    return torch.stack([filled, torch.where(filled != PAD, role, UNSUPERVISED)])
