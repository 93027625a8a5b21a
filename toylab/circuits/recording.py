"""Both runs of some pairs, kept for the tokens at which they can differ: those from the first changed one on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor

from toylab.budget import free_bytes
from toylab.circuits.graph import Graph
from toylab.circuits.pairs import LAST, Metric, Pairs, SpanPositions, Unpatchable
from toylab.circuits.rebuilding import with_real_readout
from toylab.errors import NoRoom
from toylab.subject import EVERYWHERE, Read, Subject
from toylab.subject.parts import AttentionRule, Parts, Queries
from toylab.tasks.example import Example

Activations = Mapping[tuple[str, int], Float[Tensor, "token *activation"]]
"""By site and layer. `resid_post` of layer 0 is the embedding."""
PerPosition = Float[Tensor, "pair position head dim"]


class TooManyPairs(Unpatchable, NoRoom):
    """They would not fit in the memory that is free now."""


class SpanTokens:
    """The tokens of one span, as a run of a recording's tokens. Each has its pair and its position."""

    def __init__(self, run: slice, pairs: Int[Tensor, " token"], positions: Int[Tensor, " token"], count: int) -> None:
        self.run, self.pairs, self.positions = run, pairs, positions
        self._slots = torch.arange(len(pairs), device=pairs.device) - torch.searchsorted(pairs, pairs)
        self._shape = (count, int(self._slots.max()) + 1)
        self.reach = int(positions.max()) + 1
        """How many positions they attend over."""
        self._queries = Queries(self.by_pair(positions), self.reach)

    def by_pair(self, values: Tensor) -> Tensor:
        """From `[token, ...]` to `[pair, slot, ...]`, padded with zeros."""
        return values.new_zeros(*self._shape, *values.shape[1:]).index_put((self.pairs, self._slots), values)

    def position_lists(self) -> list[list[int]]:
        """For each pair, the positions of its tokens."""
        counts = self.pairs.bincount(minlength=self._shape[0]).tolist()
        return [own.tolist() for own in self.positions.cpu().split(counts)]

    def attend(
        self, rule: AttentionRule, q: Float[Tensor, "token head dim"], k: PerPosition, v: PerPosition, head: int = 0
    ) -> Float[Tensor, "token head dim"]:
        """These tokens' `z`, for one head, counting from 1, or by default for every head."""
        return self._queries.attend(rule, self.by_pair(q), k, v, head)[self.pairs, self._slots]


@dataclass(frozen=True)
class Recording:
    """The activations of the clean and the corrupted run, as one row for each token that can differ.

    Tokens are in the order of their spans, and within a span of their pairs. `keys` and `values` are the corrupted
    run's, at every position.
    """

    subject: Subject
    parts: Parts
    metric: Metric
    span_names: Sequence[str]
    table: Int[Tensor, "token 4"]
    """Each token's span, pair and position, and whether it differs."""
    clean: Activations
    corrupted: Activations
    keys: Mapping[int, PerPosition]
    values: Mapping[int, PerPosition]

    @classmethod
    def of(cls, subject: Subject, parts: Parts, pairs: Pairs, places: SpanPositions) -> "Recording":
        changed = pairs.changed()
        lengths = [len(example.tokens) for example in pairs.clean]
        live = [range(positions[0], length) for positions, length in zip(changed, lengths, strict=True)]
        table = torch.tensor(
            [
                (span, pair, position, position in changed[pair])
                for span, rows in enumerate(places.values())
                for pair, positions in enumerate(rows)
                for position in positions
                if position in live[pair]
            ]
        )
        _, pair_of, position_of, _ = table.unbind(dim=1)
        slot_of = position_of - torch.tensor([run.start for run in live])[pair_of]
        device = subject.device

        def read(examples: Sequence[Example], sites: Sequence[str]) -> dict[tuple[str, int], Tensor]:
            reads = {"resid_post 0": Read("embed", live, 0)}
            for layer, block in parts.blocks.items():
                for site in sites:
                    if site != "mlp_out" or block.mlp:
                        reads[f"{site} {layer}"] = Read(site, EVERYWHERE if site in ("k", "v") else live, layer)
            readings = subject.without_journal().run(examples, reads)
            found = {}
            for name in reads:
                site, number = name.split()
                values = readings.pop(name)
                values = values.nan_to_num_() if site in ("k", "v") else values[pair_of, slot_of]
                found[site, int(number)] = values.to(device)
            return found

        clean = read(pairs.clean, ["z", "mlp_out", "resid_post"])
        corrupted = read(pairs.corrupted, ["q", "k", "v", "z", "attn_out", "mlp_out", "resid_post"])
        keys, values = ({layer: corrupted.pop((site, layer)) for layer in parts.blocks} for site in ("k", "v"))
        metric = Metric(pairs.metric.tokens.to(device), pairs.metric.weights.to(device))
        recording = cls(subject, parts, metric, list(places), table.to(device), clean, corrupted, keys, values)
        finals = torch.cat([recording.final(clean), recording.final(corrupted)])
        return replace(recording, parts=with_real_readout(parts, subject, finals, metric.tokens.repeat(2, 1)))

    def __len__(self) -> int:
        return len(self.metric.tokens)

    def only(self, pairs: slice) -> "Recording":
        """The recording of a run of its pairs."""
        first, stop, _ = pairs.indices(len(self))
        kept = (self.table[:, 1] >= first) & (self.table[:, 1] < stop)
        table = self.table[kept] - self.table.new_tensor([0, first, 0, 0])
        clean, corrupted = ({key: each[kept] for key, each in run.items()} for run in (self.clean, self.corrupted))
        keys, values = ({layer: each[pairs] for layer, each in run.items()} for run in (self.keys, self.values))
        metric = self.metric[pairs]
        return Recording(self.subject, self.parts, metric, self.span_names, table, clean, corrupted, keys, values)

    @property
    def pairs(self) -> Int[Tensor, " token"]:
        return self.table[:, 1]

    @property
    def positions(self) -> Int[Tensor, " token"]:
        return self.table[:, 2]

    @cached_property
    def spans(self) -> dict[str, SpanTokens]:
        """Those that have any tokens here."""
        counts = torch.bincount(self.table[:, 0], minlength=len(self.span_names)).tolist()
        spans, start = {}, 0
        for name, count in zip(self.span_names, counts, strict=True):
            run, start = slice(start, start + count), start + count
            if count:
                spans[name] = SpanTokens(run, self.pairs[run].contiguous(), self.positions[run].contiguous(), len(self))
        return spans

    @cached_property
    def graph(self) -> Graph:
        """All the nodes and edges that these pairs could use."""

        def ends(tokens: SpanTokens, which: str, absent: int) -> Tensor:
            """Each pair's first or last position in a span."""
            none = tokens.positions.new_full((len(self),), absent)
            return none.scatter_reduce(0, tokens.pairs, tokens.positions, which)

        firsts = {name: ends(tokens, "amin", int(self.positions.max()) + 1) for name, tokens in self.spans.items()}
        lasts = {name: ends(tokens, "amax", -1) for name, tokens in self.spans.items()}
        blocks = self.parts.blocks
        return Graph(
            heads=blocks[1].heads,
            has_mlp={layer: block.mlp is not None for layer, block in blocks.items()},
            parallel={layer for layer, block in blocks.items() if block.parallel},
            sees={span: [other for other in firsts if (firsts[other] <= lasts[span]).any()] for span in lasts},
            changed=[name for name, tokens in self.spans.items() if self.table[tokens.run, 3].any()],
        )

    def score(self, final: Float[Tensor, "pair width"]) -> Float[Tensor, " pair"]:
        """The metric of the last token's states after the last layer."""
        return (self.parts.logits(final, self.metric.tokens) * self.metric.weights).sum(dim=1)

    def final(self, run: Activations) -> Float[Tensor, "pair width"]:
        """The last token's state after the last layer, in the clean run or the corrupted one."""
        return run["resid_post", len(self.parts.blocks)][self.spans[LAST].run]

    @cached_property
    def ends(self) -> tuple[Float[Tensor, " pair"], Float[Tensor, " pair"]]:
        """The metric of the clean run and of the corrupted one."""
        return self.score(self.final(self.clean)).cpu(), self.score(self.final(self.corrupted)).cpu()

    def share_restored(self, metric: Float[Tensor, " pair"]) -> tuple[float, float]:
        """0 for the corrupted run and 1 for the clean, and the standard error of that ratio."""
        clean, corrupted = self.ends
        restored, gaps = metric - corrupted, clean - corrupted
        share = restored.mean() / gaps.mean()
        return float(share), float((restored - share * gaps).norm() / gaps.sum().abs())


def numbers_for_gradients(subject: Subject, parts: Parts, spans: int, length: int) -> int:
    """About how many numbers attribution holds for each token: what every node writes, and each layer's gradients."""
    heads, layers = parts.blocks[1].heads, len(parts.blocks)
    return subject.width * (layers * (heads + 2 * spans + 28) + 4 * heads) + layers * length


def require_memory(subject: Subject, parts: Parts, pairs: Pairs, spans: int) -> None:
    """Refuses pairs whose recordings, with the gradients of the longest, would not fit."""
    lengths = [len(example.tokens) for example in pairs.clean]
    live = [length - changed[0] for length, changed in zip(lengths, pairs.changed(), strict=True)]
    recorded = subject.width * len(parts.blocks) * (12 * sum(live) + 2 * len(pairs) * max(lengths))
    needed = 4 * (recorded + max(live) * numbers_for_gradients(subject, parts, spans, max(lengths)))
    if needed > (free := free_bytes(subject.device)):
        raise TooManyPairs(
            f"{len(pairs)} pairs of up to {max(lengths):,} tokens need about {needed / 1e9:.3g} GB, and "
            f"{free / 1e9:.3g} GB are free. Use fewer pairs or shorter ones."
        )
