"""Says what each head of a circuit does at its span: where it looks, and what its output promotes.

A head's role is the pattern that most exceeds even attention, or else the span that does. At the last token, `direct`
is the share of the metric's difference that it writes straight to the logits. `promotes` lists the tokens that its
output most often favours, and `copies` is how often that is the token it attends to most.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from toylab.circuits.graph import HEAD, Node
from toylab.circuits.pairs import LAST, Pairs, SpanPositions, of_pairs, spelled
from toylab.circuits.rebuilding import has_linear_readout
from toylab.circuits.recording import Recording
from toylab.methods.attention import Broad, HeadScore, Paired, score_heads
from toylab.subject import Head, Read
from toylab.subject.places import ABSENT, padded
from toylab.tasks.example import Example
from toylab.tasks.spans import Span

RETRIEVAL: dict[str, HeadScore] = {
    "T_h": Paired(Span.ITEM_QUERY, Span.ITEM_SOURCE),
    "B_h": Broad(Span.ANSWER_QUERY, Span.NEEDLE),
}
PATTERNS = {
    "T_h": "targeted retrieval",
    "B_h": "broad retrieval",
    "previous_token": "previous token",
    "duplicate_token": "duplicate token",
    "induction": "induction",
    "own_token": "own token",
}
"""Each score's column, and the role that it stands for."""
FIRST, ALL_NEEDLES = "first token", "all needles"
LEAST_EXCESS = 0.25
"""A role needs this much more attention than a head that attends evenly would pay."""
LEAST_SPAN_EXCESS = 0.1
LEAST_EVENNESS = 2 / 3
"""Broad retrieval needs a B_h of this share of the head's attention on needles."""
LEAST_DIRECT = 0.05
PROMOTES, SUPPRESSES = "; promotes the answer", "; suppresses the answer"
MOST_PAIRS, MOST_QUERIES = 40, 8
Row = dict[str, Any]


def describe_heads(recording: Recording, pairs: Pairs, places: SpanPositions, nodes: Sequence[Node]) -> dict[Node, Row]:
    """The role of each head among the nodes, and the scores behind it, measured on the first clean inputs."""
    first = range(min(len(pairs), MOST_PAIRS))
    recording, pairs, places = recording.only(slice(MOST_PAIRS)), pairs.only(first), of_pairs(places, first)
    heads = [node for node in nodes if node.kind == HEAD and node.span in recording.spans]
    retrieval, described = _retrieval(recording, pairs.clean), {}
    for span in dict.fromkeys(node.span for node in heads):
        queries = _queries(recording, span)
        masks = _masks(pairs.clean, queries, places)
        here = [node for node in heads if node.span == span]
        reads = {str(node.layer): Read("attention", queries, node.layer) for node in here}
        attention = recording.subject.without_journal().run(pairs.clean, reads)
        for node in here:
            weights = attention[str(node.layer)][:, :, node.head - 1].nan_to_num()
            scores = {name: _mass(weights, mask, masks["seen"]) for name, mask in masks.items()}
            index = recording.subject.heads.index(Head(node.layer, node.head))
            for name, (values, chance) in retrieval.items():
                if _has_query_among(pairs.clean, RETRIEVAL[name].query, places[span]):
                    scores[name] = float(values[index]), chance
            row = _attention_role(scores, [*places, FIRST])
            if span == LAST and has_linear_readout(recording.parts, recording.final(recording.clean)):
                row |= _direct_effect(recording, pairs.clean, node, weights[:, 0])
                if abs(row["direct"]) >= LEAST_DIRECT:
                    row["role"] += PROMOTES if row["direct"] > 0 else SUPPRESSES
            described[node] = row
    return described


def _retrieval(recording: Recording, examples: Sequence[Example]) -> dict[str, tuple[np.ndarray, float]]:
    """Every head's mean B_h and T_h, with chance, if the examples have the spans for them."""
    scores = {
        name: score
        for name, score in RETRIEVAL.items()
        if any(example.spans.get(score.query) and example.spans.get(score.target) for example in examples)
    }
    found = score_heads(recording.subject, examples, scores) if scores else {}
    return {name: (np.nanmean(each.values, axis=0), float(np.nanmean(each.chance))) for name, each in found.items()}


def _has_query_among(examples: Sequence[Example], query: str, positions: Sequence[Sequence[int]]) -> bool:
    """Whether a score's query span ends among these positions."""
    return any(set(example.ends(query)) & set(row) for example, row in zip(examples, positions, strict=True))


def _queries(recording: Recording, span: str) -> list[list[int]]:
    """A few of the span's tokens in each pair, evenly spread."""
    rows = recording.spans[span].position_lists()
    return [row[:: max(1, math.ceil(len(row) / MOST_QUERIES))] for row in rows]


def _masks(
    examples: Sequence[Example], queries: Sequence[Sequence[int]], places: SpanPositions
) -> dict[str, Bool[Tensor, "pair query key"]]:
    """The keys that each pattern and each span stands for, and all that are `seen`."""
    tokens = padded([example.tokens for example in examples], ABSENT)
    positions = padded(queries, ABSENT)
    distance = positions[:, :, None] - torch.arange(tokens.shape[1])
    query_tokens = tokens.gather(1, positions.clamp(min=0))
    is_copy = (query_tokens[:, :, None] == tokens[:, None]) & (distance > 0)
    follows_copy = torch.cat([torch.zeros_like(is_copy[:, :, :1]), is_copy[:, :, :-1]], dim=2)
    masks = {
        "previous_token": distance == 1,
        "duplicate_token": is_copy,
        "induction": follows_copy & (distance > 0),
        "own_token": distance == 0,
        "seen": distance >= 0,
        FIRST: (distance == positions[:, :, None]) & (distance >= 0),
    }
    for span, rows in {**places, ALL_NEEDLES: [example.positions(Span.NEEDLE) for example in examples]}.items():
        inside = torch.zeros_like(tokens, dtype=torch.bool)
        for row, keys in zip(inside, rows, strict=True):
            row[keys] = True
        masks[span] = inside[:, None] & masks["seen"] & ~masks[FIRST]
    return masks


def _mass(weights: Float[Tensor, "pair query key"], mask: Tensor, seen: Tensor) -> tuple[float, float]:
    """The mean attention on some keys, and what a head that attends evenly would give them."""
    real = seen.any(dim=2)
    return float((weights * mask).sum(dim=2)[real].mean()), float((mask.sum(dim=2) / seen.sum(dim=2))[real].mean())


def _attention_role(scores: dict[str, tuple[float, float]], spans: Sequence[str]) -> Row:
    """Names the pattern, or else the span, whose attention most exceeds chance. A score is a value and its chance."""
    excess = {name: value - chance for name, (value, chance) in scores.items()}
    if "B_h" in scores and scores["B_h"][0] < LEAST_EVENNESS * scores[ALL_NEEDLES][0]:
        excess["B_h"] = 0  # A head that looks at one needle of a few has some B_h too.
    pattern = max((name for name in PATTERNS if name in scores), key=excess.__getitem__)
    # Idle attention often rests on the first token, so it is named only if nothing else stands out.
    span = max((name for name in spans if name != FIRST), key=excess.__getitem__)
    if excess[span] < LEAST_SPAN_EXCESS <= excess[FIRST]:
        span = FIRST
    if excess[pattern] >= LEAST_EXCESS:
        role = PATTERNS[pattern]
    else:
        role = f"attends to {span}" if excess[span] >= LEAST_SPAN_EXCESS else "attends widely"
    row = {name: scores[name][0] for name in PATTERNS if name in scores}
    return {"role": role, **row, "attends_to": span, "attention": scores[span][0]}


def _direct_effect(
    recording: Recording, examples: Sequence[Example], node: Node, weights: Float[Tensor, "pair key"]
) -> Row:
    """The head's direct effect on the logits, with the last norm held at each run's own scale."""
    parts, metric, (clean, corrupted) = recording.parts, recording.metric, recording.ends
    direction = (parts.output_vectors(metric.tokens) * metric.weights[:, :, None]).sum(dim=1)

    def outputs() -> Iterator[Tensor]:
        for run in (recording.clean, recording.corrupted):
            z = run["z", node.layer][recording.spans[LAST].run]
            yield parts.normalised_within(parts.blocks[node.layer].head_outputs(z)[node.head - 1], recording.final(run))

    own, other = outputs()
    promoted = (own.to(parts.unembedding) @ parts.unembedding.T).argmax(dim=1).tolist()
    # The first token is passed over, as idle attention rests there.
    attended = [example.tokens[1 + int(row[1:].argmax())] for example, row in zip(examples, weights, strict=True)]
    commonest = [token for token, _ in Counter(promoted).most_common(3)]
    return {
        "direct": float(((own - other) * direction).sum() / (clean - corrupted).sum()),
        "copies": float(np.mean(np.equal(promoted, attended))),
        "promotes": ", ".join(map(repr, spelled(examples[0], commonest))),
    }
