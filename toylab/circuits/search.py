"""From estimated edges to a circuit: take the strongest nodes until they are faithful, then prune by real patching.

Nodes come first, with all edges between them, because a pretrained model passes much through very many weak edges.
Pruning orders parts by how far they move each pair's metric, whichever way, and drops only the weakest. To pick and
choose would select parts whose effects happen to cancel on these pairs, and on no others.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from toylab.circuits.edge_patching import EdgePatcher, Outcome
from toylab.circuits.graph import EMBEDDING, LOGITS, Edge, Node, connected

MOST_EDGES = 2**16
MOST_TRIED = 200
"""So many of the strongest edges are each patched by themselves."""
FEW_NODES = 64
"""With more, a trial is dear: nodes are tried only once, and half as many edges."""
GROWTH = 1.3
"""Each trial of the growing circuit has so many times the nodes of the last."""
GROWN, NODES_HALF_PRUNED, NODES_PRUNED, EDGES_CHOSEN = 0.3, 0.55, 0.8, 0.87
"""How much of the tolerance may be used up after each stage."""

Part = TypeVar("Part", Node, Edge)
Run = Callable[[Sequence[Part], Outcome | None], Outcome]


@dataclass(frozen=True)
class Pruned:
    edges: list[Edge]
    effects: dict[Edge, float]
    """For each edge that was tried by itself, kept or not, the faithfulness that was lost without it."""


def search(patcher: EdgePatcher, ranked: Mapping[Edge, float], tolerance: float, most_nodes: int) -> Pruned:
    """A small circuit whose shortfall is within the tolerance, or as near to that as so many nodes allow."""
    nodes, shortfall = grow(patcher, rank_nodes(ranked)[:most_nodes], GROWN * tolerance)
    if not nodes:
        return Pruned([], {})
    # What the grown circuit already falls short by is not held against the pruning.
    excess = max(0, shortfall - NODES_HALF_PRUNED * tolerance)
    stages = [NODES_HALF_PRUNED, NODES_PRUNED] if len(nodes) <= FEW_NODES else [NODES_PRUNED]
    for stage in stages:
        nodes, _ = _prune(patcher.run_among, nodes, excess + stage * tolerance)
    edges = strongest_edges(patcher, ranked, nodes, excess + EDGES_CHOSEN * tolerance)
    count = MOST_TRIED if len(nodes) <= FEW_NODES else MOST_TRIED // 2
    tried, untried = edges[:count], edges[count:]
    kept, effects = _prune(lambda some, like: patcher.run([*some, *untried], like), tried, excess + tolerance)
    return Pruned(connected(kept + untried), effects)


def rank_nodes(ranked: Mapping[Edge, float]) -> list[Node]:
    """Heads and MLPs, by the sizes of the estimates of all that they send."""
    sent: dict[Node, float] = defaultdict(float)
    for edge, estimate in ranked.items():
        sent[edge.sender] += abs(estimate)
    return sorted((node for node in sent if node.kind != EMBEDDING), key=sent.__getitem__, reverse=True)


def grow(patcher: EdgePatcher, nodes: Sequence[Node], tolerance: float) -> tuple[list[Node], float]:
    """The fewest of the first nodes whose shortfall is within the tolerance, and that shortfall.

    If no number of them is enough, it is the fewest that come within the tolerance of the best.
    """
    outcome, count = None, 0
    shortfalls = {0: 1.0}
    while count < len(nodes) and shortfalls[count] > tolerance:
        count = min(len(nodes), max(count + 1, round(GROWTH * count)))
        outcome = patcher.run_among(nodes[:count], outcome)
        shortfalls[count] = outcome.shortfall
    if shortfalls[count] > tolerance:
        best = min(shortfalls.values())
        count = min(size for size, shortfall in shortfalls.items() if shortfall <= best + tolerance)
    return list(nodes[:count]), shortfalls[count]


def strongest_edges(
    patcher: EdgePatcher, ranked: Mapping[Edge, float], nodes: Iterable[Node], tolerance: float
) -> list[Edge]:
    """As few of the edges between these nodes as the tolerance allows, with the largest estimate first."""
    inside = set(nodes)

    def is_inside(node: Node) -> bool:
        return node in inside or node.kind in (EMBEDDING, LOGITS)

    edges = [edge for edge in ranked if is_inside(edge.sender) and is_inside(edge.receiver)]
    edges = _fewest(partial(patcher.run, like=None), edges, tolerance)
    live = set(connected(edges))
    return [edge for edge in edges if edge in live]


def _prune(run: Run[Part], parts: Sequence[Part], tolerance: float) -> tuple[list[Part], dict[Part, float]]:
    """Tries the circuit without each part. Gives the parts that must stay, and the faithfulness that each adds."""
    whole = run(parts, None)
    moved, effects = {}, {}
    for part in parts:
        trial = run([other for other in parts if other != part], whole)
        moved[part] = float((whole.metric - trial.metric).abs().mean())
        effects[part] = whole.faithfulness - trial.faithfulness
    strongest = sorted(parts, key=moved.__getitem__, reverse=True)
    return _fewest(lambda some: run(some, whole), strongest, tolerance), effects


def _fewest(run: Callable[[Sequence[Part]], Outcome], parts: Sequence[Part], tolerance: float) -> list[Part]:
    """The first parts, as few as bisection finds to be enough; or else all."""
    count = bisect_left(range(len(parts)), True, key=lambda count: run(parts[:count]).shortfall <= tolerance)
    return list(parts[:count])
