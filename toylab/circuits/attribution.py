"""Estimates every edge's effect at once, by attribution patching with integrated gradients.

The method is from "Have Faith in Faithfulness": an edge's effect is about the change in what its sender writes, times
the gradient at its receiver's input, averaged along the line from the corrupted embeddings to the clean ones.

Two things differ here. The pairs take their steps at different points of that line, so that together they cannot
miss a sharp transition. And gradients are averaged at the queries, keys and values, and then carried back to the stream
once, at the midpoint of the two runs, so that no pass needs a copy of the stream for each head.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from toylab.circuits.graph import HEAD, LOGITS, MLP, Edge, Node
from toylab.circuits.pairs import LAST
from toylab.circuits.rebuilding import agrees, not_a_sum
from toylab.circuits.recording import Recording, numbers_for_gradients

GOLDEN = 0.6180339887
"""Multiples of it spread evenly over an interval, however many there are."""


class Inlet(NamedTuple):
    """One input of a layer's receivers at a span. For queries and MLPs, one gradient serves every span."""

    layer: int
    input: str
    span: str = ""


def rank_edges(recording: Recording, steps: int, most: int) -> dict[Edge, float]:
    """The strongest edges first, each with the share of the metric's difference that it is estimated to carry."""
    totals = _summed_scores(recording, steps)
    clean, corrupted = recording.ends
    shares = torch.cat([scores.flatten() for scores in totals.values()]) / (clean - corrupted).sum()
    strongest = shares.abs().topk(min(most, int(shares.count_nonzero()))).indices

    # There are too many edges to name them all, so each of the strongest is traced back to its matrix and its cell.
    starts = torch.tensor([0, *(scores.numel() for scores in totals.values())]).cumsum(dim=0)
    matrices = torch.searchsorted(starts, strongest, right=True) - 1
    cells = strongest - starts[matrices]
    labels = [
        (recording.graph.senders(source)[: scores.shape[1]], _receivers(inlet, len(scores)), inlet.input)
        for (inlet, source), scores in totals.items()
    ]
    ranked = {}
    for matrix, cell, share in zip(matrices.tolist(), cells.tolist(), shares[strongest].tolist(), strict=True):
        senders, receivers, input_name = labels[matrix]
        receiver, sender = divmod(cell, len(senders))
        ranked[Edge(senders[sender], receivers[receiver], input_name)] = share
    return ranked


def _summed_scores(recording: Recording, steps: int) -> dict[tuple[Inlet, str], Float[Tensor, "receiver sender"]]:
    """`_scores` over all pairs, as many at a time as the memory budget allows."""
    subject, length = recording.subject, int(recording.positions.max())
    per_token = numbers_for_gradients(subject, recording.parts, len(recording.spans), length)
    per_pair = per_token * len(recording.table) // len(recording)
    offsets = (0.5 + GOLDEN * torch.arange(len(recording), device=subject.device)) % 1
    totals: dict[tuple[Inlet, str], Tensor] = defaultdict(lambda: torch.zeros(()))
    for pairs in subject.chunks(len(recording), per_pair):
        batch = recording.only(pairs)
        for key, scores in _scores(batch, _mean_gradients(batch, offsets[pairs], steps)):
            totals[key] = totals[key] + scores.cpu()
    return totals


def _receivers(inlet: Inlet, count: int) -> list[Node]:
    if inlet.input in (MLP, LOGITS):
        return [Node(inlet.layer, inlet.input, 0, inlet.span)]
    return [Node(inlet.layer, HEAD, head, inlet.span) for head in range(1, count + 1)]


@torch.no_grad()
def with_everything_kept(recording: Recording) -> Float[Tensor, " pair"]:
    """The metric when every part is run by itself on the clean inputs. Refuses a model whose parts do not add up."""
    final, _ = _forward(recording, recording.clean["resid_post", 0])
    if not agrees(final, recording.final(recording.clean), recording.parts):
        raise not_a_sum("run one by one, they do not give its output")
    return recording.score(final).cpu()


def _forward(recording: Recording, x: Float[Tensor, "token width"]) -> tuple[Tensor, dict[Inlet, Tensor]]:
    """The last token's final states from these embeddings, and each receiver's input as a tensor of its own."""
    inlets = {}
    at = (recording.pairs, recording.positions)
    for layer, block in recording.parts.blocks.items():
        normalised, rule = block.attention_norm(x), recording.subject.backend.rules[layer]
        # Tokens before the first change are not run, and keep their recorded keys and values.
        k = recording.keys[layer].index_put(at, block.project("k", normalised, recording.positions))
        v = recording.values[layer].index_put(at, block.project("v", normalised, recording.positions))
        spans, run = _reaching_logits(recording, layer)
        x = x[run]
        inlets[Inlet(layer, "q")] = q = block.project("q", normalised[run], recording.positions[run])
        outputs = []
        sizes = [len(recording.spans[name].pairs) for name in spans]
        for name, queries in zip(spans, q.split(sizes), strict=True):
            tokens = recording.spans[name]
            keys, values = k[:, : tokens.reach], v[:, : tokens.reach]
            inlets[Inlet(layer, "k", name)], inlets[Inlet(layer, "v", name)] = keys, values
            outputs.append(tokens.attend(rule, queries, keys, values))
        before_attention = x
        x = x + block.attention_output(torch.cat(outputs))
        if block.mlp:
            stream = before_attention if block.parallel else x
            mlp_input = stream[:]  # A view of its own, whose gradient is that of the MLP's path alone.
            inlets[Inlet(layer, MLP)] = mlp_input
            x = x + block.mlp(mlp_input)
    inlets[Inlet(len(recording.parts.blocks) + 1, LOGITS)] = x
    return x, inlets


def _reaching_logits(recording: Recording, layer: int) -> tuple[list[str], slice]:
    """The spans at which a layer's output can reach the logits, and their tokens."""
    if layer >= len(recording.parts.blocks):
        return [LAST], recording.spans[LAST].run
    return list(recording.spans), slice(None)


@torch.enable_grad()
def _mean_gradients(recording: Recording, offsets: Float[Tensor, " pair"], steps: int) -> dict[Inlet, Tensor]:
    """The metric's gradient at each inlet, averaged along the line. `offsets` shift each pair's points on it."""
    start, end = recording.corrupted["resid_post", 0], recording.clean["resid_post", 0]
    means: dict[Inlet, Tensor] = {}
    for step in range(steps):
        along = (step + offsets[recording.pairs, None]) / steps
        final, inlets = _forward(recording, start.lerp(end, along).requires_grad_())
        gradients = torch.autograd.grad(recording.score(final).sum() / steps, list(inlets.values()))
        for inlet, gradient in zip(inlets, gradients, strict=True):
            means[inlet] = means[inlet] + gradient if step else gradient
    return means


def _scores(
    recording: Recording, gradients: dict[Inlet, Tensor]
) -> Iterator[tuple[tuple[Inlet, str], Float[Tensor, "receiver sender"]]]:
    """For each inlet and each span that it reads, the estimates of its edges, summed over the pairs."""
    graph, parts = recording.graph, recording.parts
    for source, tokens in recording.spans.items():
        changes = _changes(recording, tokens.run).flatten(1)
        for layer in range(1, len(parts.blocks) + 2):
            spans, run = _reaching_logits(recording, layer)
            first = run.start or 0
            own = slice(tokens.run.start - first, tokens.run.stop - first)  # The source's, among this layer's tokens.
            for name in (MLP, LOGITS):
                if source in spans and Inlet(layer, name) in gradients:
                    gradient = gradients[Inlet(layer, name)][own].reshape(1, -1)
                    yield (Inlet(layer, name, source), source), gradient @ changes[: graph.upstream(layer, name)].T
            if layer not in parts.blocks:
                continue
            at_heads = {Inlet(layer, "q", source): gradients[Inlet(layer, "q")][own]} if source in spans else {}
            readers = [span for span in spans if source in graph.sees[span]]
            for name, reader in product(("k", "v"), readers):
                inlet, reach = Inlet(layer, name, reader), recording.spans[reader].reach
                is_seen = (tokens.positions < reach)[:, None, None]
                at_heads[inlet] = gradients[inlet][tokens.pairs, tokens.positions.clamp(max=reach - 1)] * is_seen
            for inlet, gradient in _back_to_the_stream(recording, layer, tokens.run, at_heads):
                yield (inlet, source), gradient.flatten(1) @ changes[: graph.upstream(layer, HEAD)].T


def _changes(recording: Recording, run: slice) -> Float[Tensor, "sender token width"]:
    """What each sender writes in the clean run, less what it writes in the corrupted one."""

    def change(site: str, layer: int) -> Tensor:
        return (recording.clean[site, layer][run] - recording.corrupted[site, layer][run])[None]

    rows = [change("resid_post", 0)]
    for layer, block in recording.parts.blocks.items():
        if block.output_norm is None:
            rows.append(block.head_outputs(change("z", layer)[0]))
        else:
            clean, corrupted = (
                block.head_outputs(each["z", layer][run]) for each in (recording.clean, recording.corrupted)
            )
            rows.append(clean - corrupted)
        if block.mlp:
            rows.append(change("mlp_out", layer))
    return torch.cat(rows)


def _back_to_the_stream(
    recording: Recording, layer: int, run: slice, gradients: dict[Inlet, Float[Tensor, "token head dim"]]
) -> Iterator[tuple[Inlet, Float[Tensor, "head token width"]]]:
    """Carries gradients at queries, keys or values back to each head's own copy of the stream."""
    block, before = recording.parts.blocks[layer], ("resid_post", layer - 1)
    midpoint = recording.clean[before][run].lerp(recording.corrupted[before][run], 0.5)
    with torch.enable_grad():
        streams = midpoint.repeat(block.heads, 1, 1).requires_grad_()
        normalised = block.attention_norm(streams)
        names = {inlet.input for inlet in gradients}
        projected = {name: block.projections[name].of_streams(normalised, recording.positions[run]) for name in names}
        # Given a gradient in place of a scalar, torch would first spend a second on importing sympy.
        effects = {inlet: (projected[inlet.input] * gradient).sum() for inlet, gradient in gradients.items()}
    for inlet, effect in effects.items():
        yield inlet, torch.autograd.grad(effect, streams, retain_graph=True)[0]
