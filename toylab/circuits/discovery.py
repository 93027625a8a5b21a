"""From aligned pairs to a tested circuit.

1. Hold out half of the pairs, and record the clean and the corrupted run of the others (`recording`).
2. Estimate every edge's effect, with gradients (`attribution`).
3. Grow a circuit from the strongest nodes, and prune it (`search`), running each candidate for real (`edge_patching`).
4. Test it on the held-out pairs, beside controls (`trials`), and say what its heads do (`roles`).
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from random import Random

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

from toylab.circuits.attribution import rank_edges, with_everything_kept
from toylab.circuits.circuit import EDGE_COLUMNS, NODE_COLUMNS, Circuit
from toylab.circuits.edge_patching import EdgePatcher
from toylab.circuits.graph import EMBEDDING, HEAD, Edge, nodes_of
from toylab.circuits.pairs import (
    LAST,
    Pairs,
    SpanPositions,
    TokenIds,
    Unpatchable,
    of_pairs,
    partition,
    require_a_difference,
    span_order,
    spelled,
)
from toylab.circuits.rebuilding import parts_of
from toylab.circuits.recording import Recording, require_memory
from toylab.circuits.roles import describe_heads
from toylab.circuits.search import MOST_EDGES, Pruned, search
from toylab.circuits.trials import circuit_trials, control_trials, node_effects, trial_table
from toylab.subject import Subject
from toylab.subject.arguments import whole_number, whole_numbers
from toylab.tasks.example import Example

TARGET, MOST_NODES = 0.93, 160
MOST_STEPS = MOST_CONTROLS = 1000
LEAST_SHARE = 0.25
"""Of the pairs, for the search and for its test alike, when they are divided at random."""
STANDARD_ERRORS = 3
"""By so many the clean runs must beat the corrupted ones, or there is no behaviour to explain."""


@torch.no_grad()
def find_circuit(
    subject: Subject,
    clean: Sequence[Example],
    corrupted: Sequence[Example],
    right: TokenIds,
    wrong: TokenIds,
    *,
    spans: Sequence[str] | None = None,
    held_out: Sequence[int] | None = None,
    target: float = TARGET,
    most_nodes: int = MOST_NODES,
    steps: int = 5,
    controls: int = 5,
    least_gap: float = 0.5,
    seed: int = 0,
) -> Circuit:
    """Find the heads, MLPs and edges that carry the difference between clean and corrupted inputs to the logits.

    Edges are ranked by attribution patching with integrated gradients, and then verified and pruned by real patching.
    The metric is the mean logit of the right tokens less that of the wrong ones, after each example's last token.

    Args:
        subject: The model, toy or pretrained.
        clean: Examples that end with the token from which the prediction is made. One that holds its answer already,
            as a task's own do, is cut at its answer query.
        corrupted: For each, an example of as many tokens, after which something else is due.
        right: For each pair, the token id that is due after the clean example, or several.
        wrong: For each pair, the token id to compare it with, or several: usually what is due after the corrupted one.
        spans: The spans at which a head or an MLP is a node of its own, beside `last` and `rest`. A token in several
            belongs to the first. By default all spans of the clean examples, the shortest first.
        held_out: The indices of the pairs that the search may not see, nor any copy of them. All are tested. By
            default a random half of the pairs, as nearly as whole groups allow.
        target: The search keeps the circuit's faithfulness at least this near to 1, by a standard error, on its pairs.
        most_nodes: The search starts from at most so many nodes. Its time grows with their square.
        steps: The number of gradients that each pair adds to the estimates.
        controls: The number of random circuits of each size. With 0, no control and no knock-out is run.
        least_gap: If the clean runs beat the corrupted ones by fewer logits, there is no circuit.
        seed: Decides the held-out pairs and the random circuits.

    Returns:
        A `Circuit`, with `heads`, `faithfulness`, `nodes` and `edges`. It is empty if the model does not do the task.

    Raises:
        UserError: Before the search, if the pairs do not align, the metric does not differ, or memory is too small.

    >>> import toylab
    >>> run = toylab.load_run("reference/counting/thinking")
    >>> count, next_needle, progress = run.task.contrasts("selection", 8)
    >>> circuit = toylab.find_circuit(run.subject, *next_needle.columns, spans=next_needle.spans, controls=0)
    >>> circuit.nodes["role"][0]
    'targeted retrieval; promotes the answer'
    """
    steps, controls = whole_number(steps, "steps"), whole_number(controls, "controls")
    most_nodes, seed = whole_number(most_nodes, "most_nodes"), whole_number(seed, "seed")
    if not (0 < target <= 1 and 1 <= steps <= MOST_STEPS and 0 <= controls <= MOST_CONTROLS):
        raise Unpatchable(f"Give a target in (0, 1], 1 to {MOST_STEPS} steps, and 0 to {MOST_CONTROLS} controls.")
    if most_nodes < 1:
        raise Unpatchable(f"most_nodes must be at least 1, not {most_nodes}.")
    pairs, rng = Pairs.checked(subject, clean, corrupted, right, wrong), Random(seed)
    spans = span_order(pairs.clean, spans)
    places, parts = partition(pairs.clean, spans), parts_of(subject)
    seen, unseen = _split(pairs, held_out, rng)
    copies = sorted(set(range(len(pairs))) - {*seen, *unseen})
    require_memory(subject, parts, pairs, len(places))

    searched = Recording.of(subject, parts, pairs.only(seen), of_pairs(places, seen))
    with_everything_kept(searched.only(slice(1)))
    if reason := _nothing_to_explain(searched.ends[0] - searched.ends[1], least_gap):
        return Circuit(reason=reason)
    ranked = rank_edges(searched, steps, MOST_EDGES)
    pruned = search(EdgePatcher(searched), ranked, 1 - target, most_nodes)
    if not pruned.edges:
        return Circuit(reason=f"The strongest nodes, up to {most_nodes}, do no better than none.")
    del searched

    pairs, places = pairs.only(unseen), of_pairs(places, unseen)
    tested = Recording.of(subject, parts, pairs, places)
    require_a_difference(tested.ends[0] - tested.ends[1])
    patcher = EdgePatcher(tested)
    trials = list(circuit_trials(patcher, pruned.edges))
    if controls:
        trials += control_trials(patcher, pairs, pruned.edges, ranked, controls, rng)
    table = trial_table(pairs, tested, trials)
    edges = _edge_table(pruned, ranked)
    return Circuit(
        nodes=_by_importance(_node_table(tested, pairs, places, pruned.edges, table), edges),
        edges=edges,
        trials=table.assign(pair=table["pair"].map(dict(enumerate(unseen)))),
        example=_example_table(pairs, places),
        possible_nodes=len({*tested.graph.nodes(), *nodes_of(pruned.edges)}),
        all_nodes=len(places) * sum(node.kind != EMBEDDING for node in tested.graph.senders(LAST)),
        spans=spans,
        kept=pruned.edges,
        copies=copies,
    )


def _split(pairs: Pairs, held_out: Sequence[int] | None, rng: Random) -> tuple[list[int], list[int]]:
    """The pairs for the search, and those for its test. The search gets no copy of one of those, either way round."""
    contents = [frozenset((one.tokens, other.tokens)) for one, other in zip(pairs.clean, pairs.corrupted, strict=True)]
    if held_out is None:
        held_out = _random_half(_dependent_pairs(pairs, contents), rng)
    unseen = sorted(set(whole_numbers(held_out, "held_out")))
    if not set(unseen) <= set(range(len(pairs))):
        raise Unpatchable(f"held_out must hold indices of pairs, from 0 to {len(pairs) - 1}.")
    tested = {contents[index] for index in unseen}
    seen = [index for index, content in enumerate(contents) if content not in tested]
    if not seen or not unseen:
        raise Unpatchable("The search needs some pairs, and its test needs others. Give more pairs that differ.")
    return seen, unseen


def _dependent_pairs(pairs: Pairs, contents: Sequence[Hashable]) -> list[set[int]]:
    """Sets of pairs that must stay on one side: those of one group, unless all are, and those with the same tokens."""
    groups = [example.group for example in pairs.clean]
    joined = DisjointSet(range(len(pairs)))
    for keys in (contents, groups if len(set(groups)) > 1 else ()):
        first_with: dict[Hashable, int] = {}
        for index, key in enumerate(keys):
            joined.merge(first_with.setdefault(key, index), index)
    return joined.subsets()


def _random_half(units: Sequence[set[int]], rng: Random) -> list[int]:
    """Takes each unit if that brings their pairs nearer to half of all: the largest first, equal ones at random."""
    total, drawn = sum(map(len, units)), list[int]()
    for unit in sorted(rng.sample(units, len(units)), key=len, reverse=True):
        if abs(len(drawn) + len(unit) - total / 2) < abs(len(drawn) - total / 2):
            drawn += unit
    if len(units) > 1 and min(len(drawn), total - len(drawn)) < LEAST_SHARE * total:
        raise Unpatchable(
            f"{max(map(len, units))} of the {total} pairs share a group or are copies of each other, so they cannot be "
            "halved for the search and its test. Give pairs from more groups, or name the test's as held_out."
        )
    return drawn


def _nothing_to_explain(gaps: Float[Tensor, " pair"], least_gap: float) -> str:
    """Why the model cannot be said to do the task, or "" if it does."""
    require_a_difference(gaps)
    mean = float(gaps.mean())
    error = float(gaps.std()) / math.sqrt(len(gaps)) if len(gaps) > 1 else 0
    # A few pairs give no useful standard error, and then it is enough that all agree.
    if mean >= max(least_gap, 1e-3) and (mean > STANDARD_ERRORS * error or (gaps > 0).all()):
        return ""
    return (
        f"The model does not do this task: the clean inputs favour the right answer by {mean:.2f} logits more than "
        f"the corrupted ones do, with a standard error of {error:.2f}."
    )


def _node_table(
    recording: Recording, pairs: Pairs, places: SpanPositions, edges: Sequence[Edge], trials: pd.DataFrame
) -> pd.DataFrame:
    nodes, effects = nodes_of(edges), node_effects(trials)
    roles = describe_heads(recording, pairs, places, nodes)
    rows = []
    for node in nodes:
        effect = effects[str(node)]
        name = {"node": str(node), **node._asdict(), "head": node.head if node.kind == HEAD else None}
        rows.append(name | {"effect": effect.value, "low": effect.low, "high": effect.high} | roles.get(node, {}))
    return pd.DataFrame(rows, columns=NODE_COLUMNS).astype({"head": "Int64"})


def _by_importance(nodes: pd.DataFrame, edges: pd.DataFrame) -> pd.DataFrame:
    """Later heads may make up for the loss of a node, as for GPT-2's name movers. Its edges still show what it does."""
    kept = edges[edges["kept"]]
    strongest = nodes["node"].map(kept["effect"].abs().groupby(kept["sender"]).max())
    importance = np.fmax(nodes["effect"].abs().astype(float), strongest.astype(float))
    return nodes.assign(importance=importance).sort_values(
        "importance", ascending=False, kind="stable", ignore_index=True
    )


def _edge_table(pruned: Pruned, ranked: Mapping[Edge, float]) -> pd.DataFrame:
    kept = set(pruned.edges)
    rows = [
        (str(edge.sender), str(edge.receiver), edge.input, estimate, pruned.effects.get(edge, math.nan), edge in kept)
        for edge, estimate in ranked.items()
        if edge in kept or edge in pruned.effects
    ]
    table = pd.DataFrame(rows, columns=EDGE_COLUMNS)
    return table.sort_values("effect", key=abs, ascending=False, kind="stable", ignore_index=True)


def _example_table(pairs: Pairs, places: SpanPositions) -> pd.DataFrame:
    """The first pair that has the most spans, and then a row for its answers."""
    row = max(range(len(pairs)), key=lambda row: sum(bool(positions[row]) for positions in places.values()))
    clean, corrupted = pairs.clean[row], pairs.corrupted[row]
    owner = {position: span for span, positions in places.items() for position in positions[row]}
    tokens, weights = pairs.metric.tokens[row], pairs.metric.weights[row]
    answers = (spelled(clean, tokens[side].tolist()) for side in (weights > 0, weights < 0))
    right, wrong = (", ".join(piece.strip(" ") or piece for piece in pieces) for pieces in answers)
    return pd.DataFrame(
        {
            "position": range(len(clean.tokens) + 1),
            "span": [*(owner[position] for position in range(len(clean.tokens))), "logits"],
            "clean": [*spelled(clean, clean.tokens), right],
            "corrupted": [*spelled(clean, corrupted.tokens), wrong],
        }
    )
