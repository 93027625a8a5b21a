"""Runs a circuit for real: its edges carry what their senders now write, and every other edge its corrupted value.

So a receiver's input is the corrupted run's stream, plus the change in the output of each of its senders. A node
outside the circuit has no change, and is never computed. A node whose senders are as they were is not computed again.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from toylab.circuits.graph import EMBEDDING, HEAD, Edge, Node, Wiring, wiring_of
from toylab.circuits.recording import Recording

Stream = Float[Tensor, "token width"]
Inputs = Mapping[tuple[str, str], tuple["_Change", ...]]
"""The changes that a node receives, by the input and the span that they enter at."""


class _Change:
    """What a node adds to the stream beyond its corrupted output. Changes are compared by identity."""

    def __init__(self, amount: Stream) -> None:
        self.amount = amount


class Outcome(NamedTuple):
    """What a run of a circuit gave."""

    metric: Float[Tensor, " pair"]
    faithfulness: float
    shortfall: float
    """How far from 1 the faithfulness may be on other pairs: its distance here, plus a standard error."""
    memory: dict[object, _Change]
    """What was computed, by all that it depends on."""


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
        earlier = like.memory if like else {}
        memory: dict[object, _Change] = {}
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
            key = node, tuple(inputs.items())
            compute = self._head if node.kind == HEAD else self._mlp
            changes[node] = memory[key] = earlier.get(key) or _Change(compute(node, inputs))
        faithfulness, error = recording.share_restored(metric)
        return Outcome(metric, faithfulness, abs(1 - faithfulness) + error, memory)

    def _mlp(self, node: Node, inputs: Inputs) -> Stream:
        """The change in an MLP's output, when these senders' changes enter it."""
        corrupted, run = self.recording.corrupted, self.recording.spans[node.span].run
        block, (senders,) = self.recording.parts.blocks[node.layer], inputs.values()
        assert block.mlp is not None
        stream = corrupted["resid_post", node.layer - 1][run]
        if not block.parallel:
            stream = stream + corrupted["attn_out", node.layer][run]
        return block.mlp(_plus(stream, senders)) - corrupted["mlp_out", node.layer][run]

    def _head(self, node: Node, inputs: Inputs) -> Stream:
        """The change in a head's output, when these senders' changes enter its queries, keys and values."""
        recording, layer = self.recording, node.layer
        one = slice(node.head - 1, node.head)
        tokens, block = recording.spans[node.span], recording.parts.blocks[layer]
        q = recording.corrupted["q", layer][tokens.run, one]
        seen = {"k": recording.keys[layer][:, :, one].clone(), "v": recording.values[layer][:, :, one].clone()}
        for (name, span), senders in inputs.items():
            source = recording.spans[span]
            projected = block.project(name, self._normalised(layer, span, senders), source.positions, node.head)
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
            return block.output_of_head(z - before, node.head)
        # The norm of the heads' sum is held at its clean scale, so that a head's output depends on no other head.
        output, output_before = block.output_of_head(z, node.head), block.output_of_head(before, node.head)
        return output * gain[tokens.run] - output_before * gain_before[tokens.run]

    def _normalise(self, layer: int, span: str, senders: Sequence[_Change]) -> Stream:
        corrupted = self.recording.corrupted["resid_post", layer - 1][self.recording.spans[span].run]
        return self.recording.parts.blocks[layer].attention_norm(_plus(corrupted, senders))


def _plus(stream: Stream, changes: Sequence[_Change]) -> Stream:
    total = stream + changes[0].amount
    for change in changes[1:]:
        total += change.amount
    return total
