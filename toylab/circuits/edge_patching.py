"""Runs a circuit for real: its edges carry what their senders now write, and every other edge its corrupted value.

So a receiver's input is the corrupted run's stream, plus the change in the output of each of its senders. A node
outside the circuit has no change, and is never computed. A node whose senders are as they were is not computed again,
and nor are such queries, keys or values of a head whose other inputs have changed.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from toylab.circuits.graph import EMBEDDING, HEAD, Edge, Node, Wiring, wiring_of
from toylab.circuits.recording import Recording

T = TypeVar("T")
Stream = Float[Tensor, "token width"]
Inputs = Mapping[tuple[str, str], tuple["_Change", ...]]
"""The changes that a node receives, by the input and the span that they enter at."""


class _Change:
    """What a node adds to the stream beyond its corrupted output. Changes are compared by identity."""

    def __init__(self, amount: Stream) -> None:
        self.amount = amount


class _Memory:
    """What a run computed, by all that it depends on. It takes what it can from an `earlier` run's."""

    def __init__(self, earlier: "_Memory | None") -> None:
        self._earlier = earlier._own if earlier else {}
        self._own: dict[Hashable, Any] = {}

    def recall(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._own:
            self._own[key] = self._earlier[key] if key in self._earlier else compute()
        return self._own[key]


class Outcome(NamedTuple):
    """What a run of a circuit gave."""

    metric: Float[Tensor, " pair"]
    faithfulness: float
    shortfall: float
    """How far from 1 the faithfulness may be on other pairs: its distance here, plus a standard error."""
    memory: _Memory


class EdgePatcher:
    """Runs any circuit on the pairs of one recording."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        embedded = recording.clean["resid_post", 0] - recording.corrupted["resid_post", 0]
        self._embeddings = {
            Node(0, EMBEDDING, 0, span): _Change(embedded[recording.spans[span].run])
            for span in recording.graph.changed
        }
        self._gains: dict[int, tuple[Tensor | None, Tensor | None]] = {
            layer: (block.output_gain(recording.clean["z", layer]), block.output_gain(recording.corrupted["z", layer]))
            for layer, block in recording.parts.blocks.items()
        }
        # Heads of one layer often read the same senders.
        self._normalised = lru_cache(maxsize=2 * len(recording.spans))(self._normalise)

    def run(self, edges: Iterable[Edge], like: Outcome | None = None) -> Outcome:
        """`like` is the outcome of a similar circuit, whose work is used again."""
        return self._run(wiring_of(edges), like)

    def run_among(self, nodes: Iterable[Node], like: Outcome | None = None) -> Outcome:
        """The circuit of these heads and MLPs, with all edges between them."""
        return self._run(self.recording.graph.wiring_among(nodes), like)

    @torch.no_grad()
    def _run(self, wiring: Wiring, like: Outcome | None) -> Outcome:
        recording, changes = self.recording, dict(self._embeddings)
        memory = _Memory(like.memory if like else None)
        metric = recording.ends[1]
        for node in sorted(wiring):
            inputs = {
                inlet: senders
                for inlet, nodes in wiring[node].items()
                if (senders := tuple(changes[sender] for sender in nodes if sender in changes))
            }
            if not inputs or node.span not in recording.spans:
                continue
            if node == recording.graph.logits:
                (senders,) = inputs.values()
                metric = recording.score(_plus(recording.final(recording.corrupted), senders)).cpu()
                continue
            compute = partial(self._head, memory) if node.kind == HEAD else self._mlp
            changes[node] = memory.recall((node, *inputs.items()), partial(compute, node, inputs))
        faithfulness, error = recording.share_restored(metric)
        return Outcome(metric, faithfulness, abs(1 - faithfulness) + error, memory)

    def _mlp(self, node: Node, inputs: Inputs) -> _Change:
        """The change in an MLP's output, when these senders' changes enter it."""
        corrupted, run = self.recording.corrupted, self.recording.spans[node.span].run
        block, (senders,) = self.recording.parts.blocks[node.layer], inputs.values()
        assert block.mlp is not None
        stream = corrupted["resid_post", node.layer - 1][run]
        if not block.parallel:
            stream = stream + corrupted["attn_out", node.layer][run]
        return _Change(block.mlp(_plus(stream, senders)) - corrupted["mlp_out", node.layer][run])

    def _head(self, memory: _Memory, node: Node, inputs: Inputs) -> _Change:
        """The change in a head's output, when these senders' changes enter its queries, keys and values."""
        recording, layer = self.recording, node.layer
        one = slice(node.head - 1, node.head)
        tokens, block = recording.spans[node.span], recording.parts.blocks[layer]
        q = recording.corrupted["q", layer][tokens.run, one]
        seen = {"k": recording.keys[layer][:, :, one], "v": recording.values[layer][:, :, one]}
        seen |= {name: seen[name].clone() for name in seen.keys() & {name for name, _ in inputs}}
        for (name, span), senders in inputs.items():
            source = recording.spans[span]
            inlet = layer, node.head, name, span, senders
            projected = memory.recall(inlet, partial(self._project, *inlet))
            if name == "q":
                q = projected
            else:
                seen[name][source.pairs, source.positions] = projected
        k, v = (each[:, : tokens.reach] for each in seen.values())
        rule = recording.subject.backend.rules[layer]
        z = tokens.attend(rule, q, k, v, node.head)[:, 0]
        before = recording.corrupted["z", layer][tokens.run, node.head - 1]
        gain, gain_before = self._gains[layer]
        if gain is None or gain_before is None:
            return _Change(block.output_of_head(z - before, node.head))
        # The norm of the heads' sum is held at its clean scale, so that a head's output depends on no other head.
        output, output_before = block.output_of_head(z, node.head), block.output_of_head(before, node.head)
        return _Change(output * gain[tokens.run] - output_before * gain_before[tokens.run])

    def _project(self, layer: int, head: int, name: str, span: str, senders: Sequence[_Change]) -> Tensor:
        """A head's queries, keys or values at a span."""
        block, positions = self.recording.parts.blocks[layer], self.recording.spans[span].positions
        return block.project(name, self._normalised(layer, span, senders), positions, head)

    def _normalise(self, layer: int, span: str, senders: Sequence[_Change]) -> Stream:
        corrupted = self.recording.corrupted["resid_post", layer - 1][self.recording.spans[span].run]
        return self.recording.parts.blocks[layer].attention_norm(_plus(corrupted, senders))


def _plus(stream: Stream, changes: Sequence[_Change]) -> Stream:
    total = stream + changes[0].amount
    for change in changes[1:]:
        total += change.amount
    return total
