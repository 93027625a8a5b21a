"""Tests a circuit on pairs that its search did not see, beside controls."""

from collections.abc import Iterator, Mapping, Sequence
from random import Random

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from toylab.circuits.attribution import with_everything_kept
from toylab.circuits.edge_patching import EdgePatcher
from toylab.circuits.graph import HEAD, Edge, Node, nodes_of, without
from toylab.circuits.pairs import Pairs
from toylab.circuits.recording import Recording
from toylab.circuits.search import rank_nodes
from toylab.methods.intervals import Estimate, bootstrap_mean
from toylab.subject import Edit, Replace

FOUND, EVERYTHING = "found", "everything"
STRONGEST, RANDOM, OTHER_HEADS = "strongest nodes", "random nodes", "other heads"
KNOCKED_OUT, RANDOM_KNOCKED_OUT = "knocked out", "random nodes knocked out"
WITHOUT_NODE = "without a node"

Trial = tuple[dict[str, object], Float[Tensor, " pair"]]
"""What was run, and the metric that it gave."""


def circuit_trials(patcher: EdgePatcher, edges: Sequence[Edge]) -> Iterator[Trial]:
    """The circuit, and the circuit without each of its nodes."""
    whole, nodes = patcher.run(edges), nodes_of(edges)
    yield {"trial": FOUND, "nodes": len(nodes)}, whole.metric
    for node in nodes:
        yield {"trial": WITHOUT_NODE, "node": str(node)}, patcher.run(without(edges, node), like=whole).metric


def control_trials(
    patcher: EdgePatcher, pairs: Pairs, edges: Sequence[Edge], ranked: Mapping[Edge, float], draws: int, rng: Random
) -> Iterator[Trial]:
    """The ceiling; circuits of other sizes; random circuits; and the whole model without the circuit."""
    recording, nodes = patcher.recording, nodes_of(edges)
    graph, possible, strongest = recording.graph, recording.graph.nodes(), rank_nodes(ranked)
    yield {"trial": EVERYTHING, "nodes": len(possible)}, with_everything_kept(recording)
    found = min(len(nodes), len(possible))
    powers_of_two = (2**power for power in range(found.bit_length() + 1))
    sizes = {size for size in powers_of_two if size < len(possible)}
    for size in sorted(sizes | {found}):
        yield {"trial": STRONGEST, "nodes": size}, patcher.run_among(strongest[:size]).metric
        for draw in range(draws):
            yield {"trial": RANDOM, "nodes": size, "draw": draw}, patcher.run_among(rng.sample(possible, size)).metric
    for draw in range(draws):
        yield (
            {"trial": OTHER_HEADS, "nodes": found, "draw": draw},
            patcher.run(_redrawn(edges, graph.heads, rng)).metric,
        )
    removed = [nodes, *(rng.sample(possible, found) for _ in range(draws))]
    own, *others = pairs.metric.under(recording.subject, pairs.clean, [_knock_out(recording, each) for each in removed])
    yield {"trial": KNOCKED_OUT, "nodes": found}, own
    for draw, metric in enumerate(others):
        yield {"trial": RANDOM_KNOCKED_OUT, "nodes": found, "draw": draw}, metric


def trial_table(pairs: Pairs, recording: Recording, trials: Sequence[Trial]) -> pd.DataFrame:
    """A row for each trial and pair, with the metric of the clean run, the corrupted run and the trial."""
    clean, corrupted = (metric.double().numpy() for metric in recording.ends)
    ends = pairs.identify().assign(clean=clean, corrupted=corrupted)
    table = pd.concat([ends.assign(**about, metric=metric.double().numpy()) for about, metric in trials])
    columns = ["trial", "nodes", "node", "draw", "pair", "block", "clean", "corrupted", "metric"]
    return table.reindex(columns=columns).astype({"nodes": "Int64", "draw": "Int64"}).reset_index(drop=True)


def share(rows: pd.DataFrame, high: str = "metric", low: str = "corrupted") -> Estimate:
    """The mean of `high - low` over that of `clean - corrupted`: by default, faithfulness. Draws are averaged."""
    pairs = rows.groupby(["block", "pair"])[list({high, low, "clean", "corrupted"})].mean()
    amounts, gaps = pairs[high] - pairs[low], pairs["clean"] - pairs["corrupted"]
    ratio = amounts.mean() / gaps.mean()
    # To first order the ratio is the mean of these, so its interval allows for the noise in both of its terms.
    return bootstrap_mean(ratio + (amounts - ratio * gaps) / gaps.mean(), pairs.index.get_level_values("block"))


def node_effects(trials: pd.DataFrame) -> dict[str, Estimate]:
    """For each node, the faithfulness that the circuit loses without it."""
    found = trials[trials["trial"] == FOUND].set_index("pair")["metric"]
    rows = trials[trials["trial"] == WITHOUT_NODE]
    rows = rows.assign(found=rows["pair"].map(found))
    return {str(node): share(its, "found", "metric") for node, its in rows.groupby("node", sort=False)}


def _redrawn(edges: Sequence[Edge], heads: int, rng: Random) -> list[Edge]:
    """The same wiring, spans and MLPs, with the heads of each layer shuffled."""
    shuffled = {layer: rng.sample(range(1, heads + 1), heads) for layer in sorted({n.layer for n in nodes_of(edges)})}

    def moved(node: Node) -> Node:
        return node._replace(head=shuffled[node.layer][node.head - 1]) if node.kind == HEAD else node

    return [Edge(moved(sender), moved(receiver), name) for sender, receiver, name in edges]


def _knock_out(recording: Recording, nodes: Sequence[Node]) -> list[Edit]:
    """Gives these nodes their corrupted outputs in the clean run. The rest of the model is free to make up for it."""
    groups: dict[tuple[str, int, str], list[int]] = {}
    for node in nodes:
        if node.span in recording.spans:
            site = "z" if node.kind == HEAD else "mlp_out"
            groups.setdefault((site, node.layer, node.span), []).append(node.head)
    edits: list[Edit] = []
    for (site, layer, span), heads in groups.items():
        tokens = recording.spans[span]
        values = tokens.by_pair(recording.corrupted[site, layer][tokens.run])
        edits.append(Replace(site, tokens.position_lists(), layer, values, heads=heads if site == "z" else None))
    return edits
