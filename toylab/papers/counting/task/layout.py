"""Lays inputs out as token sequences, for training and for analysis alike.

prompt        <BOS> <CountChar> S c D <Sep> window
non-thinking  <Ans> <2> <EOS>
thinking      <Think> items </Think> <Ans> <2> <EOS>

paper         <Sep> c <Sep> S
numbered      <1> <Sep> c <2> <Sep> S
filler        <Sep> <Fill> <Sep> <Fill>
jittered      the paper's, with forced fillers before each <Sep>, before </Think>, and then before <Ans>
"""

from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from toylab.papers.counting.task.settings import CountingSettings
from toylab.papers.counting.task.vocabulary import ANS, COUNT_CHAR, END_THINK, SEP, THINK, CountingVocabulary
from toylab.tasks.batch import FIRST_COMPONENT, PROMPT, UNSUPERVISED, Batch
from toylab.tasks.task import Mode
from toylab.tasks.vocabulary import BOS, EOS, PAD

COMPONENTS = ("count", "marker", "structure")
COUNT, MARKER, STRUCTURE = range(FIRST_COMPONENT, FIRST_COMPONENT + len(COMPONENTS))
LONGEST_GAP = 3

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


@dataclass(frozen=True)
class Layout:
    task: CountingSettings
    mode: Mode
    vocabulary: CountingVocabulary

    @property
    def window_start(self) -> int:
        return self.task.set_size + 3

    @property
    def longest_output(self) -> int:
        """The output's length at the largest count; a jittered output always has this length."""
        if self.mode == "nonthinking":
            return 3
        item = 3 if self.task.trace == "numbered" else 2
        fillers = LONGEST_GAP * (self.task.max_count + 1) if self.task.trace == "jittered" else 0
        return item * self.task.max_count + fillers + 5

    @property
    def longest_sequence(self) -> int:
        return self.window_start + self.task.window + self.longest_output

    def render(self, inputs: Inputs) -> Batch:
        """Lay out every token that any row could have, then close each row up. No shape depends on the data."""
        count = inputs.hits().sum(dim=1, keepdim=True)
        always = partial(_slots, torch.ones_like(count, dtype=torch.bool))
        prompt = [always(tokens, PROMPT) for tokens in (BOS, COUNT_CHAR, inputs.query, SEP, inputs.window)]
        parts = [
            always(ANS, STRUCTURE),
            always(self.vocabulary.counts.start + count - 1, COUNT),
            always(EOS, STRUCTURE),
        ]
        if self.mode == "thinking":
            items = self._items(inputs, count)
            # As many fillers as a row left out, so that a jittered <Ans> stands at one position for every count.
            rest = _slots((items[0] == PAD) & (self.task.trace == "jittered"), self.vocabulary.filler, UNSUPERVISED)
            parts = [always(THINK, STRUCTURE), items, always(END_THINK, STRUCTURE), rest, *parts]
        output = torch.cat(parts, dim=2)
        order = (output[0] == PAD).argsort(dim=1, stable=True)[:, : self.longest_output]
        tokens, roles = torch.cat([*prompt, output.gather(2, order.expand(2, -1, -1))], dim=2)
        return Batch(tokens, roles, self.window_start + inputs.window.shape[1])

    def _items(self, inputs: Inputs, count: Int[Tensor, "batch 1"]) -> Slots:
        trace, filler = self.task.trace, self.vocabulary.filler
        index = torch.arange(self.task.max_count, device=count.device)
        listed = (index < count)[:, :, None]
        hits_first = (~inputs.hits()).argsort(dim=1, stable=True)
        needles = inputs.window.gather(1, hits_first[:, : len(index)])[:, :, None]
        item = [_slots(listed, SEP, STRUCTURE), _slots(listed, filler if trace == "filler" else needles, MARKER)]
        if trace == "numbered":
            item.insert(0, _slots(listed, self.vocabulary.counts.start + index[:, None], STRUCTURE))
        if trace != "jittered":
            return torch.cat(item, dim=3).flatten(2)
        gaps = torch.arange(LONGEST_GAP, device=count.device) < inputs.gaps[:, :, None]
        item.append(_slots(gaps[:, 1:] & listed, filler, UNSUPERVISED))
        return torch.cat([_slots(gaps[:, 0], filler, UNSUPERVISED), torch.cat(item, dim=3).flatten(2)], dim=2)


def _slots(present: Bool[Tensor, "batch *slot"], tokens: Tensor | int, role: int) -> Slots:
    filled = torch.where(present, tokens, PAD)
    return torch.stack([filled, torch.where(filled != PAD, role, UNSUPERVISED)])
