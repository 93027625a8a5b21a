"""Estimates every edge's effect at once, by attribution patching with integrated gradients.

The method is from "Have Faith in Faithfulness": an edge's effect is about the change in what its sender writes, times
the gradient at its receiver's input, averaged along the line from the corrupted embeddings to the clean ones.

Two things differ here. The pairs take their steps at different points of that line, so that together they cannot
miss a sharp transition. And gradients are averaged at the queries, keys and values, and then carried back to the stream
once, at the midpoint of the two runs, so that no pass needs a copy of the stream for each head.
"""

from collections import defaultdict
from collections.abc import Iterator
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
    graph, subject = recording.graph, recording.subject
    each = numbers_for_gradients(subject, recording.parts, len(recording.spans), int(recording.positions.max()))
    totals: dict[tuple[Inlet, str], Tensor] = defaultdict(lambda: torch.zeros(()))
    offsets = (0.5 + GOLDEN * torch.arange(len(recording), device=subject.device)) % 1
    for pairs in subject.chunks(len(recording), each * len(recording.table) // len(recording)):
        some = recording.only(pairs)
        for key, scores in _scores(some, _mean_gradients(some, offsets[pairs], steps)):
            totals[key] = totals[key] + scores.cpu()

    clean, corrupted = recording.ends
    shares = torch.cat([scores.flatten() for scores in totals.values()]) / (clean - corrupted).sum()
    strongest = shares.abs().topk(min(most, int(shares.count_nonzero()))).indices
    starts = torch.tensor([0, *(scores.numel() for scores in totals.values())]).cumsum(dim=0)
    tables = torch.searchsorted(starts, strongest, right=True) - 1
    columns = (each.tolist() for each in (tables, strongest - starts[tables], shares[strongest]))
    ends = [
        (graph.senders(source)[: scores.shape[1]], _receivers(inlet, len(scores)), inlet.input)
        for (inlet, source), scores in totals.items()
    ]
    ranked = {}
    for table, cell, share in zip(*columns, strict=True):
        senders, receivers, name = ends[table]
        receiver, sender = divmod(cell, len(senders))
        ranked[Edge(senders[sender], receivers[receiver], name)] = share
    return ranked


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
    inlets, at = {}, (recording.pairs, recording.positions)
    for layer, block in recording.parts.blocks.items():
        normalised, rule = block.attention_norm(x), recording.subject.backend.rules[layer]
        k = recording.keys[layer].index_put(at, block.project("k", normalised, recording.positions))
        v = recording.values[layer].index_put(at, block.project("v", normalised, recording.positions))
        spans, run = _heard(recording, layer)
        x = x[run]
        inlets[Inlet(layer, "q")] = q = block.project("q", normalised[run], recording.positions[run])
        outputs = []
        for name, queries in zip(spans, q.split([len(recording.spans[name].pairs) for name in spans]), strict=True):
            tokens = recording.spans[name]
            keys, values = k[:, : tokens.reach], v[:, : tokens.reach]
            inlets[Inlet(layer, "k", name)], inlets[Inlet(layer, "v", name)] = keys, values
            outputs.append(tokens.by_token(tokens.queries.attend(rule, tokens.by_pair(queries), keys, values)))
        before, x = x, x + block.attention_output(torch.cat(outputs))
        if block.mlp:
            inlets[Inlet(layer, MLP)] = read = (before if block.parallel else x)[:]
            x = x + block.mlp(read)
    inlets[Inlet(len(recording.parts.blocks) + 1, LOGITS)] = x
    return x, inlets


def _heard(recording: Recording, layer: int) -> tuple[list[str], slice]:
    """The spans at which a layer's output can reach the logits, and their tokens."""
    if layer >= len(recording.parts.blocks):
        return [LAST], recording.spans[LAST].run
    return list(recording.spans), slice(None)


@torch.enable_grad()
def _mean_gradients(recording: Recording, offsets: Float[Tensor, " pair"], steps: int) -> dict[Inlet, Tensor]:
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
            spans, run = _heard(recording, layer)
            own = slice(tokens.run.start - (run.start or 0), tokens.run.stop - (run.start or 0))
            for name in (MLP, LOGITS):
                if source in spans and Inlet(layer, name) in gradients:
                    gradient = gradients[Inlet(layer, name)][own].reshape(1, -1)
                    yield (Inlet(layer, name, source), source), gradient @ changes[: graph.upstream(layer, name)].T
            if layer in parts.blocks:
                wanted = {Inlet(layer, "q", source): gradients[Inlet(layer, "q")][own]} if source in spans else {}
                for inlet in (Inlet(layer, name, span) for name in "kv" for span in spans):
                    if source in graph.sees[inlet.span]:
                        reach = recording.spans[inlet.span].reach
                        seen = (tokens.positions < reach)[:, None, None]
                        wanted[inlet] = gradients[inlet][tokens.pairs, tokens.positions.clamp(max=reach - 1)] * seen
                for inlet, gradient in _back_to_the_stream(recording, layer, tokens.run, wanted):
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
        rows += [change("mlp_out", layer)] if block.mlp else []
    return torch.cat(rows)


def _back_to_the_stream(
    recording: Recording, layer: int, run: slice, gradients: dict[Inlet, Float[Tensor, "token head dim"]]
) -> Iterator[tuple[Inlet, Float[Tensor, "head token width"]]]:
    block, before = recording.parts.blocks[layer], ("resid_post", layer - 1)
    midpoint = recording.clean[before][run].lerp(recording.corrupted[before][run], 0.5)
    with torch.enable_grad():
        streams = midpoint.repeat(block.heads, 1, 1).requires_grad_()
        normalised = block.attention_norm(streams)
        names = {inlet.input for inlet in gradients}
        projected = {name: block.projections[name].of_streams(normalised, recording.positions[run]) for name in names}
    for inlet, gradient in gradients.items():
        yield inlet, torch.autograd.grad(projected[inlet.input], streams, gradient, retain_graph=True)[0]
