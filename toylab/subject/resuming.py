"""Runs only what follows an edit, for searches that try thousands of edits on the same inputs.

1. Each input is run once, whole. All its tokens' keys, values and recurrent states are kept, as far as there is room.
2. An edited pass starts at the edit's token, and in the edit's layer. What came before is looked up, and is a constant.
3. Edits of one site are rows of one pass. In attention they lie side by side, and share their input's keys and values.

Nothing is checked here: the caller has done so once.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby, pairwise
from typing import Any, Protocol

import torch
from einops import rearrange, repeat
from jaxtyping import Float, Int
from torch import Tensor

from toylab.budget import Budget
from toylab.model.attention_rule import AttentionRule, Heads
from toylab.model.hook import Hook
from toylab.model.recurrence import Recurrence, Stream
from toylab.subject.backend import Backend, cached_bytes
from toylab.subject.interventions import Read
from toylab.subject.mask import Mask, Slots
from toylab.subject.places import padded
from toylab.subject.plan import same_first_tokens
from toylab.subject.prefix import Finished
from toylab.subject.schedule import WORKINGS, tokens_at_once
from toylab.subject.sites import stream_after
from toylab.subject.stretch import pick
from toylab.tasks.example import Example

MOST_ROWS = 32
"""Of a clean pass. More would be padded more, and leave the processor's cache."""
LEAST_SHARED = 1 / 8
MOST_EDITS, MOST_TOKENS = 16, 64
"""Edits side by side attend over each other's masked slots, so only so many, with so many tokens, share a pass."""
ALL_STATES = "all_states"
"""A site of this module alone: the states of all recurrent layers, end to end. Its layer is the last of them."""

Key = tuple[str, int]
"""A site and a layer. `keys` and `values` are those that attention is given."""
Run = dict[Key, Float[Tensor, "token *activation"]]
Logits = Float[Tensor, "edit row token vocabulary"]


class Change(Protocol):
    """What is used of an `Edit`. `where` has equally many positions for each example."""

    @property
    def site(self) -> str: ...
    @property
    def layer(self) -> int: ...
    @property
    def where(self) -> Any: ...
    def apply(self, old: Tensor, example: Int[Tensor, " token"], slot: Int[Tensor, " token"]) -> Tensor: ...


class CleanRuns:
    """The clean runs of any inputs, from which these sites can be read and edited. The model must not change."""

    def __init__(self, backend: Backend, budget: Budget, sites: Collection[Key]) -> None:
        self.backend, self.budget = backend, budget
        self._streams = {stream_after(_untouched_blocks(backend, *site)) for site in sites}
        self._sites = {*sites, *self._streams}
        self._state_sizes: dict[int, int] = {}
        self._kept: dict[Hashable, Run] = {}
        self._room = budget.for_caches(backend.device).numbers // 3  # A search may have two models.

    def read(self, examples: Sequence[Example], reads: Sequence[Read]) -> list[Float[Tensor, "example position *_"]]:
        """Each read has equally many positions for each example."""
        tables = [torch.tensor(read.where) for read in reads]
        order: list[int] = []
        parts: list[list[Tensor]] = [[] for _ in reads]
        for rows, run in self._each(examples):
            order += rows
            for part, read, table in zip(parts, reads, tables, strict=True):
                part.append(_activations(run, read.site, read.layer, table[rows]).float().cpu())
        return [torch.cat(part)[torch.tensor(order).argsort()] for part in parts]

    def resume(
        self, examples: Sequence[Example], following: Sequence[Sequence[int]], edits: Sequence[Change], rows: list[int]
    ) -> Iterator[tuple[list[int], list[int], Logits]]:
        """For each pass, its edits, its rows, and the logits after each example and after each token `following` it.

        Only the examples with the indices `rows` are run. Where one has fewer tokens, its last logits are repeated.
        """
        places = {id(edit.where): edit.where for edit in edits}.values()
        starts = {row: min(min(where[row]) for where in places) for row in rows}
        if self.backend.mixing == "anywhere" or (self.backend.mixing == "states" and 0 in starts.values()):
            starts = dict.fromkeys(rows, 0)
        tail = max(len(examples[row].tokens) + len(following[row]) - starts[row] for row in rows)
        at_once = max(1, min(MOST_EDITS, MOST_TOKENS // tail))
        logits = at_once * (1 + max(len(following[row]) for row in rows))

        for part in self.budget.chunks(len(rows), self._numbers(max(starts.values()), at_once * tail, logits)):
            own = rows[part]
            runs = {own[at]: run for indices, run in self._each([examples[row] for row in own]) for at in indices}
            tails = _Tails(self, own, [(examples[row], following[row], starts[row], runs[row]) for row in own])
            if any(following[row] for row in own):
                name = tuple((examples[row].tokens, *following[row], starts[row]) for row in own)
                tails.streams = self._kept.get(name) or self._keep(name, tails.run_clean(self._streams))
            for group in _groups(edits, at_once):
                yield group, own, tails.logits([edits[index] for index in group])

    def by_layer(self, all_states: Tensor) -> dict[int, Tensor]:
        """Activations of `ALL_STATES`, as each layer's own. Some input must have been run."""
        return dict(zip(self._state_sizes, all_states.split(list(self._state_sizes.values()), dim=-1), strict=True))

    def _numbers(self, past: int, tokens: int, logits: int) -> int:
        """About how many numbers a pass with gradients holds for one example."""
        backend = self.backend
        cached = cached_bytes(backend.keys) // 4
        workings = backend.layers * (WORKINGS * backend.width + 3 * backend.state_size)
        return 3 * past * cached + tokens * workings + 3 * logits * backend.vocabulary_size

    def _each(self, examples: Sequence[Example]) -> Iterator[tuple[list[int], Run]]:
        """Each run, with the indices of its examples. Those that were cut from one input share the whole one's."""
        indices = defaultdict(list)
        for index, example in enumerate(examples):
            indices[(example.tokens + example.cut_off)[: self.backend.max_positions]].append(index)
        new = sorted((tokens for tokens in indices if tokens not in self._kept), key=len, reverse=True)
        yield from [(own, self._kept[tokens]) for tokens, own in indices.items() if tokens in self._kept]
        while new:
            count = max(1, min(MOST_ROWS, tokens_at_once(self.backend, self.budget) // len(new[0])))
            batch, new = new[:count], new[count:]
            for tokens, run in zip(batch, self._run(batch), strict=True):
                yield indices[tokens], self._keep(tokens, run)

    def _keep(self, name: Hashable, run: Run) -> Run:
        if (size := sum(each.nbytes for each in run.values()) // 4) <= self._room:
            self._kept[name] = run
            self._room -= size
        return run

    @torch.no_grad()
    def _run(self, batch: Sequence[Sequence[int]]) -> list[Run]:
        """The first tokens that all have in common are run once, if they are enough to pay for a mask."""
        backend, tokens = self.backend, padded(batch, 0)
        length = tokens.shape[1]
        shared = min(int(same_first_tokens(tokens, tokens[0]).min()), min(map(len, batch)) - 1)
        if backend.mixing != "attention" or len(batch) == 1 or shared < LEAST_SHARED * length:
            shared = 0
        opening = self._run([batch[0][:shared]])[0] if shared else {}

        recorder = _Recorder(backend, self._sites, opening, Mask.of_sequence(length, shared))
        positions = torch.arange(shared, length, device=backend.device)[None]
        with suppress(Finished):
            backend.forward(tokens[:, shared:].to(backend.device), positions, recorder, self._sites)
        seen = recorder.seen.items()
        self._state_sizes = {layer: states.shape[2] for (site, layer), states in seen if site == "state"}
        return [{key: rows[row, : len(own)].clone() for key, rows in seen} for row, own in enumerate(batch)]


def _activations(run: Run, site: str, layer: int, positions: Tensor) -> Tensor:
    if site == ALL_STATES:
        return torch.cat([states[positions] for (name, _), states in run.items() if name == "state"], dim=-1)
    return run[site, layer][positions]


def _untouched_blocks(backend: Backend, site: str, layer: int) -> int:
    """How many first blocks need not be run again after an edit there."""
    if not backend.can_skip or site == ALL_STATES:
        return 0
    return layer if (site, layer) == stream_after(layer) else layer - 1


def _groups(edits: Sequence[Change], most: int) -> Iterator[list[int]]:
    """The indices of edits that follow each other, and are of the same site and place."""
    for _, same in groupby(range(len(edits)), lambda at: (edits[at].site, edits[at].layer, id(edits[at].where))):
        indices = list(same)
        yield from (indices[first : first + most] for first in range(0, len(indices), most))


class _Recorder(Hook):
    """Notes some sites of a clean pass, and all by which a token reaches later ones. It goes on from an `opening`."""

    def __init__(self, backend: Backend, sites: Collection[Key], opening: Run, mask: Mask) -> None:
        self._sites, self._opening, self._mask = sites, opening, mask
        only_keys_are_wanted = backend.mixing == "attention" and all(layer < backend.layers for _, layer in sites)
        self._stops_in = backend.layers if only_keys_are_wanted else None
        self.seen: dict[Key, Tensor] = {}

    def visit(self, site: str, layer: int, activation: Tensor) -> Tensor:
        if (site, layer) in self._sites:
            self._note((site, layer), activation)
        return activation

    def attend(self, layer: int, q: Heads, k: Heads, v: Heads, rule: AttentionRule) -> Heads:
        k, v = self._note(("keys", layer), k), self._note(("values", layer), v)
        if layer == self._stops_in:
            raise Finished
        return self._mask.attend(q, k, v, rule)

    def recur(self, layer: int, recurrence: Recurrence, x: Stream) -> Stream:
        return recurrence.outputs(x, self._note(("state", layer), recurrence.states(x, None)))

    def _note(self, key: Key, new: Tensor) -> Tensor:
        if self._opening:
            new = torch.cat([repeat(self._opening[key], "... -> row ...", row=len(new)), new], dim=1)
        self.seen[key] = new
        return new


class _Tails(Hook):
    """Some inputs, each from its own start on. A pass has all their rows for one edit, and then for the next."""

    def __init__(
        self, clean: CleanRuns, rows: list[int], inputs: Sequence[tuple[Example, Sequence[int], int, Run]]
    ) -> None:
        self._clean, self._backend, self._rows = clean, clean.backend, torch.tensor(rows)
        self._runs = [(run, start) for _, _, start, run in inputs]
        self._starts = torch.tensor([start for _, start in self._runs])
        self._has_past = bool(self._starts.any())
        self._tokens = padded([(*example.tokens[start:], *more) for example, more, start, _ in inputs], 0)
        self._positions = self._starts[:, None] + torch.arange(self._tokens.shape[1])

        last_own = torch.tensor([len(example.tokens) - 1 - start for example, _, start, _ in inputs])
        counts = torch.tensor([len(more) for _, more, _, _ in inputs])
        self._queries = last_own[:, None] + torch.arange(int(counts.max()) + 1).minimum(counts[:, None])
        """The columns whose logits are wanted."""
        self.streams: dict[Key, Tensor] = {}
        self._pasts: dict[Key, Tensor] = {}
        self._new_states: dict[int, Tensor] = {}
        self._masks: dict[int, Mask] = {}

    @torch.no_grad()
    def run_clean(self, streams: Collection[Key]) -> Run:
        """The streams of tokens that follow an input are not in its run. It comes before any edit."""
        self._pass([], 0, streams)
        return self.streams

    def logits(self, edits: Sequence[Change]) -> Logits:
        site, layer = edits[0].site, edits[0].layer
        self._columns = torch.tensor([edits[0].where[row] for row in self._rows.tolist()]) - self._starts[:, None]
        self._new_states = self._all_states_edited(edits) if site == ALL_STATES else {}
        states = self._pass(edits, _untouched_blocks(self._backend, site, layer), ())
        return self._backend.unembed(states).float().unflatten(0, (len(edits), -1))

    def _pass(self, edits: Sequence[Change], skip: int, noted: Collection[Key]) -> Stream:
        """The last states at the queries."""
        backend, copies = self._backend, max(1, len(edits))
        self._edits, self._copies, self._skip, self._noted = edits, copies, skip, noted
        self._edited = (edits[0].site, edits[0].layer) if edits else ("", 0)
        self._is_narrowed = False
        # Padding may run past the end of a table of positions.
        positions = self._positions.repeat(copies, 1) if self._has_past else self._positions[:1]
        positions = positions.clamp(max=backend.max_positions - 1).to(backend.device)
        sites = {self._edited, stream_after(0), stream_after(backend.layers), *noted}
        with suppress(Finished):
            backend.forward(self._tokens.repeat(copies, 1).to(backend.device), positions, self, sites, skip)
        return self._final if self._is_narrowed else pick(self._final, self._queries.repeat(copies, 1))

    def visit(self, site: str, layer: int, activation: Tensor) -> Tensor:
        if site == "embed" and self._skip:
            return self._stream(stream_after(self._skip)).repeat(self._copies, 1, 1)
        if (site, layer) in self._noted:
            self.streams[site, layer] = activation
        if (site, layer) == self._edited:
            row, slot = torch.ones_like(self._columns).nonzero(as_tuple=True)
            activation = self._with_edits(activation, layer, row, slot, self._columns[row, slot])
        if (site, layer) == stream_after(self._backend.layers):
            self._final = activation
            raise Finished
        return activation

    def wanted(self, layer: int, per_token: Tensor) -> Tensor:
        is_last = layer == self._backend.layers and layer > self._edited[1] and not self._noted
        if not (is_last and self._backend.can_skip and self._queries.shape[1] < self._tokens.shape[1]):
            return per_token
        self._is_narrowed, queries = True, self._queries.repeat(self._copies, 1)
        return pick(per_token.expand(len(queries), *per_token.shape[1:]), queries)

    def attend(self, layer: int, q: Heads, k: Heads, v: Heads, rule: AttentionRule) -> Heads:
        q, k, v = (rearrange(x, "(edit row) token h d -> row (edit token) h d", edit=self._copies) for x in (q, k, v))
        if self._has_past:
            k, v = self._after_past(("keys", layer), k), self._after_past(("values", layer), v)
        if self._is_narrowed:
            firsts = self._tokens.shape[1] * torch.arange(self._copies)
            queries = (firsts[:, None] + self._queries[:, None]).flatten(1)
            z = rule.attend(q, k, v, self._mask().view(queries, rule.window).to(q.device))
        else:
            z = self._mask().attend(q, k, v, rule)
        return rearrange(z, "row (edit token) h d -> (edit row) token h d", edit=self._copies)

    def recur(self, layer: int, recurrence: Recurrence, x: Stream) -> Stream:
        """The recurrence stops at each token whose state is edited, and goes on from the new one."""
        state = None
        if self._has_past:
            before = torch.stack([run["state", layer][start - 1] for run, start in self._runs])
            state = repeat(before, "row feature -> (edit row) feature", edit=self._copies)
        is_edited = self._edited == ("state", layer) or layer in self._new_states
        stops = [0, *(self._columns.unique() + 1).tolist()] if is_edited else [0]
        outputs = []
        for start, stop in pairwise(stops):
            row, slot = (self._columns == stop - 1).nonzero(as_tuple=True)
            states = recurrence.states(x[:, start:stop], state)
            states = self._with_edits(states, layer, row, slot, torch.full_like(row, stop - 1 - start))
            outputs.append(recurrence.outputs(x[:, start:stop], states))
            state = states[:, -1]
        if stops[-1] < x.shape[1]:
            outputs.append(recurrence(x[:, stops[-1] :], state))
        return torch.cat(outputs, dim=1)

    def _with_edits(self, activation: Tensor, layer: int, row: Tensor, slot: Tensor, column: Tensor) -> Tensor:
        rows = row + len(self._rows) * torch.arange(self._copies)[:, None]
        if layer in self._new_states:
            new = self._new_states[layer][:, row, slot]
        else:
            olds = zip(self._edits, activation[rows, column], strict=True)
            new = torch.stack([edit.apply(old, self._rows[row], slot) for edit, old in olds])
        return activation.index_put((rows.to(new.device), column.to(new.device)), new)

    def _all_states_edited(self, edits: Sequence[Change]) -> dict[int, Float[Tensor, "edit row slot feature"]]:
        """For each layer. An edit of all at once starts from their clean states, as it needs the later ones too."""
        runs = zip(self._runs, self._columns, strict=True)
        old = torch.cat([_activations(run, ALL_STATES, 0, start + columns) for (run, start), columns in runs])
        row, slot = torch.ones_like(self._columns).nonzero(as_tuple=True)
        new = torch.stack([edit.apply(old, self._rows[row], slot) for edit in edits]).unflatten(1, self._columns.shape)
        return self._clean.by_layer(new)

    def _stream(self, key: Key) -> Stream:
        if key not in self.streams:
            width = self._tokens.shape[1]
            self.streams[key] = _stacked([run[key][start : start + width] for run, start in self._runs], width)
        return self.streams[key]

    def _after_past(self, key: Key, new: Heads) -> Heads:
        if key not in self._pasts:
            self._pasts[key] = _stacked([run[key][:start] for run, start in self._runs], int(self._starts.max()))
        past = self._pasts[key]
        # Where k or v is named, heads that share their keys get copies of their own.
        copies = past.shape[2] // new.shape[2]
        return torch.cat([past[:, :, ::copies], new], dim=1)

    def _mask(self) -> Mask:
        if self._copies not in self._masks:
            positions = self._positions.repeat(1, self._copies)
            branches = torch.arange(self._copies).repeat_interleave(self._tokens.shape[1])
            slots = Slots.of_prefixes(self._starts, int(self._starts.max())).extended(positions, branches)
            self._masks[self._copies] = Mask(slots, positions, causal=self._copies == 1 and not self._has_past)
        return self._masks[self._copies]


def _stacked(rows: Sequence[Float[Tensor, "token *activation"]], length: int) -> Float[Tensor, "row token *activation"]:
    """Padded with zeros. It is one copy, and takes half as long as `pad_sequence`."""
    zeros = rows[0].new_zeros(length, *rows[0].shape[1:])
    return torch.cat([part for row in rows for part in (row, zeros[len(row) :])]).unflatten(0, (len(rows), length))
