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

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from toylab.tasks.batch import FIRST_COMPONENT, PROMPT, UNSUPERVISED, Batch
from toylab.tasks.counting.settings import CountingSettings, Mode
from toylab.tasks.counting.vocabulary import ANS, BOS, COUNT_CHAR, END_THINK, EOS, PAD, SEP, THINK, Vocabulary

COMPONENTS = ("count", "marker", "structure")
COUNT, MARKER, STRUCTURE = range(FIRST_COMPONENT, FIRST_COMPONENT + len(COMPONENTS))
LONGEST_GAP = 3


@dataclass(frozen=True)
class Inputs:
    """`gaps` are the numbers of fillers before each item and after the last; only `jittered` uses them."""

    query: Int[Tensor, "batch member"]
    window: Int[Tensor, "batch character"]
    gaps: Int[Tensor, "batch gap"]

    def hits(self) -> Bool[Tensor, "batch character"]:
        return (self.window[:, :, None] == self.query[:, None, :]).any(dim=2)


@dataclass(frozen=True)
class _Columns:
    """Tokens that a row may have, the role of each, and which of them it has."""

    tokens: Tensor
    roles: Tensor
    present: Tensor


@dataclass(frozen=True)
class Layout:
    task: CountingSettings
    mode: Mode
    vocabulary: Vocabulary

    @property
    def window_start(self) -> int:
        return self.task.set_size + 3

    @property
    def item_length(self) -> int:
        return 3 if self.task.trace == "numbered" else 2

    @property
    def longest_output(self) -> int:
        """The output's length at the largest count; a jittered output always has this length."""
        if self.mode == "nonthinking":
            return 3
        fillers = LONGEST_GAP * (self.task.max_count + 1) if self.task.trace == "jittered" else 0
        return self.item_length * self.task.max_count + fillers + 5

    @property
    def longest_sequence(self) -> int:
        return self.window_start + self.task.window + self.longest_output

    def render(self, inputs: Inputs) -> Batch:
        """Lay out every token that any row could have, then close each row up. No shape depends on the data."""
        rows = len(inputs.window)
        hits = inputs.hits()
        count = hits.sum(dim=1, keepdim=True)

        def columns(tokens: Tensor | int, role: int, present: Tensor | None = None) -> _Columns:
            present = torch.ones_like(count, dtype=torch.bool) if present is None else present
            tokens, present = torch.broadcast_tensors(tokens + torch.zeros_like(present, dtype=torch.long), present)
            return _Columns(tokens, torch.full_like(tokens, role), present)

        prompt = [columns(tokens, PROMPT) for tokens in (BOS, COUNT_CHAR, inputs.query, SEP, inputs.window)]
        answer = [columns(ANS, STRUCTURE), columns(self.vocabulary.counts.start + count - 1, COUNT)]
        trace = []
        if self.mode == "thinking":
            index = torch.arange(self.task.max_count, device=hits.device)
            listed = (index < count)[:, :, None]
            needles = inputs.window.gather(1, (~hits).argsort(dim=1, stable=True)[:, : len(index)])[:, :, None]
            filler, jittered = self.vocabulary.filler, self.task.trace == "jittered"
            item = [
                columns(SEP, STRUCTURE, listed),
                columns(filler if self.task.trace == "filler" else needles, MARKER, listed),
            ]
            before, after = [], []
            if self.task.trace == "numbered":
                item.insert(0, columns(self.vocabulary.counts.start + index[:, None], STRUCTURE, listed))
            if jittered:
                gap = torch.arange(LONGEST_GAP, device=hits.device) < inputs.gaps[:, :, None]
                before.append(columns(filler, UNSUPERVISED, gap[:, 0]))
                item.append(columns(filler, UNSUPERVISED, gap[:, 1:] & listed))
            items = _join(item)
            items = _Columns(*(part.reshape(rows, -1) for part in (items.tokens, items.roles, items.present)))
            if jittered:
                # As many fillers as the row left out, so that <Ans> stands at one position for every count.
                after.append(columns(filler, UNSUPERVISED, ~_join([*before, items]).present))
            trace = [columns(THINK, STRUCTURE), *before, items, columns(END_THINK, STRUCTURE), *after]

        head, output = _join(prompt), _join([*trace, *answer, columns(EOS, STRUCTURE)])
        order = (~output.present).argsort(dim=1, stable=True)[:, : self.longest_output]
        tokens = output.tokens.where(output.present, PAD).gather(1, order)
        roles = output.roles.where(output.present, UNSUPERVISED).gather(1, order)
        return Batch(torch.cat([head.tokens, tokens], 1), torch.cat([head.roles, roles], 1), head.tokens.shape[1])


def _join(parts: list[_Columns]) -> _Columns:
    return _Columns(
        torch.cat([part.tokens for part in parts], dim=-1),
        torch.cat([part.roles for part in parts], dim=-1),
        torch.cat([part.present for part in parts], dim=-1),
    )
