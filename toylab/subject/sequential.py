"""Runs a model whose tokens also meet outside attention.

No mask can keep such a model's branches apart, so a row has one condition, and starts at its first token. If the
model carries its states through `hook.recur`, the next tokens go on from those. If not, all are run again.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

import torch
import torch.nn.functional as F
from jaxtyping import Int
from torch import Tensor

from toylab.model.recurrence import Recurrence, State, States, Stream
from toylab.subject.branches import Branches
from toylab.subject.mask import Slots
from toylab.subject.places import ABSENT
from toylab.subject.prefix import Prefix


def branches_of(prefix: Prefix, conditions: Sequence[int]) -> Branches:
    """The conditions after a prefix, run in the way that the model allows."""
    kinds = {"attention": Branches, "states": WithStates, "anywhere": RunWhole}
    return kinds[prefix.plan.backend.mixing](prefix, conditions)


class WithStates(Branches):
    """Keeps each row's state after its last token, beside the keys and values."""

    def __init__(self, prefix: Prefix, conditions: Sequence[int]) -> None:
        super().__init__(prefix, conditions)
        self._states: dict[int, State] = {}

    def recur(self, layer: int, recurrence: Recurrence, x: Stream) -> Stream:
        before = self._states.get(layer)
        states = self._edited_states(layer, recurrence, x, before)
        self.read("state", layer, states)

        lengths = self.stretch.lengths.to(x.device)
        last = states[torch.arange(len(x)), lengths - 1]
        self._states[layer] = last if before is None else last.where(lengths[:, None] > 0, before)
        return recurrence.outputs(x, states)

    def _edited_states(self, layer: int, recurrence: Recurrence, x: Stream, state: State | None) -> States:
        """The recurrence stops at each token whose state is edited, and goes on from the new one."""
        edits = [(edit, *self.stretch.locate(edit.where, 0)) for _, edit in self.edits.get(("state", layer), [])]
        stops = {0, x.shape[1], *(column + 1 for _, _, columns, _ in edits for column in columns.tolist())}
        parts = []
        for start, stop in pairwise(sorted(stops)):
            states = recurrence.states(x[:, start:stop], state)
            state = states[:, -1].clone()
            for edit, rows, columns, indices in edits:
                here = columns == stop - 1
                if here.any():
                    state[rows[here]] = edit.apply(state[rows[here]], self.examples[rows[here]], indices[here])
            parts += [states[:, :-1], state[:, None]]
        return torch.cat(parts, dim=1)

    @contextmanager
    def detour(self) -> Iterator[None]:
        before = dict(self._states)
        with super().detour():
            yield
        self._states = before

    def keep_rows(self, rows: Int[Tensor, " row"], least_slots: int = 0) -> None:
        super().keep_rows(rows, least_slots)
        self._states = {layer: state[rows] for layer, state in self._states.items()}

    def take(self, other: Branches, rows: Int[Tensor, " row"]) -> None:
        assert isinstance(other, WithStates)
        super().take(other, rows)
        for layer, state in other._states.items():
            self._states[layer][rows] = state


class RunWhole(WithStates):
    """Keeps nothing but each row's tokens."""

    def __init__(self, prefix: Prefix, conditions: Sequence[int]) -> None:
        super().__init__(prefix, conditions)
        self._caches = False
        self._piece = self.plan.tokens.shape[1]
        self._tokens = torch.zeros(len(self.examples), 0, dtype=torch.long)

    def _queue(self, tokens: Int[Tensor, "row 1 1+token"], lengths: Int[Tensor, " row"]) -> None:
        new = tokens[:, 0, 1:]
        positions = self._next[:, None] + torch.arange(new.shape[1])
        self._tokens = _widened(self._tokens, int(positions.max()) + 1).scatter(1, positions, new)
        # A row that has finished may have filled the context.
        lengths = (self._next + lengths).clamp(max=self.plan.backend.max_positions)
        whole = F.pad(self._tokens[:, : int(lengths.max())], (1, 0), value=ABSENT)

        self._next = torch.zeros_like(self._next)
        self._states = {}
        self.slots = Slots.of_prefixes(self._next, 0)
        super()._queue(whole[:, None], lengths)

    def keep_rows(self, rows: Int[Tensor, " row"], least_slots: int = 0) -> None:
        super().keep_rows(rows, least_slots)
        self._tokens = self._tokens[rows]

    def take(self, other: Branches, rows: Int[Tensor, " row"]) -> None:
        assert isinstance(other, RunWhole)
        super().take(other, rows)
        self._tokens = _widened(self._tokens, other._tokens.shape[1])
        self._tokens[rows] = _widened(other._tokens, self._tokens.shape[1])


def _widened(tokens: Int[Tensor, "row token"], width: int) -> Int[Tensor, "row wider"]:
    return F.pad(tokens, (0, max(0, width - tokens.shape[1])))
