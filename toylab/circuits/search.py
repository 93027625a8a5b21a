"""From ranked edges to a circuit: take the strongest until they are faithful, then prune by real patching.

Parts are ordered by how far they move each pair's metric, whichever way, and pruning stops at the first that cannot be
spared. To go on past it would pick out parts whose effects happen to cancel on these pairs, and on no others.
"""

import heapq
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from toylab.circuits.edge_patching import EdgePatcher, Outcome
from toylab.circuits.graph import Edge, connected, nodes_of, without

MOST_EDGES = 4096
GROWTH = 1.5
TO_GROW, FOR_NODES = 0.4, 0.85
"""How much of the tolerance may be used up before pruning, and once nodes are pruned. The rest is for edges."""


@dataclass(frozen=True)
class Pruned:
    edges: list[Edge]
    effects: dict[Edge, float]
    """For each edge that was tried by itself, kept or not, the faithfulness that was lost without it."""


def growing(ranked: Mapping[Edge, float]) -> Iterator[list[Edge]]:
    """Ever larger circuits of the strongest edges, each within the next."""
    edges, count, size = list(ranked), 1, 0
    while True:
        circuit = connected(edges[:count])
        if len(circuit) > size:
            size = len(circuit)
            yield circuit
        if count >= len(edges):
            return
        count = max(count + 1, round(GROWTH * count))


def first_faithful(patcher: EdgePatcher, ranked: Mapping[Edge, float], tolerance: float) -> list[Edge]:
    """The smallest of the `growing` circuits whose shortfall is within the tolerance, or else the nearest."""
    outcome, best, least = None, list[Edge](), 1.0
    for circuit in growing(ranked):
        outcome = patcher.run(circuit, like=outcome)
        if outcome.shortfall <= tolerance:
            return circuit
        if outcome.shortfall < least:
            best, least = circuit, outcome.shortfall
    return best


def search(patcher: EdgePatcher, ranked: Mapping[Edge, float], tolerance: float) -> Pruned:
    """A small circuit whose shortfall is within the tolerance, or as near to that as the ranked edges allow."""
    edges = first_faithful(patcher, ranked, TO_GROW * tolerance)
    if not edges:
        return Pruned([], {})
    excess = max(0, patcher.run(edges).shortfall - FOR_NODES * tolerance)
    edges = _prune_nodes(patcher, edges, excess + FOR_NODES * tolerance)
    return _prune_edges(patcher, edges, excess + tolerance)


def _prune_nodes(patcher: EdgePatcher, edges: list[Edge], tolerance: float) -> list[Edge]:
    """Drops the node that matters least, again and again. A node is tried anew when it seems to be the next."""
    current = patcher.run(edges)
    queue = [(0.0, node) for node in nodes_of(edges)]
    while queue:
        _, node = heapq.heappop(queue)
        fewer = without(edges, node)
        if len(fewer) == len(edges):
            continue
        trial = patcher.run(fewer, like=current)
        moved = _moved(current, trial)
        if queue and moved > queue[0][0]:
            heapq.heappush(queue, (moved, node))
        elif trial.shortfall <= tolerance:
            edges, current = fewer, trial
        else:
            break
    return edges


def _prune_edges(patcher: EdgePatcher, edges: list[Edge], tolerance: float) -> Pruned:
    """Tries the circuit without each edge, and keeps as few of those that matter most as the tolerance allows."""
    whole, moved, effects = patcher.run(edges), {}, {}
    for edge in edges:
        trial = patcher.run((other for other in edges if other != edge), like=whole)
        moved[edge], effects[edge] = _moved(whole, trial), whole.faithfulness - trial.faithfulness
    strongest = sorted(edges, key=moved.__getitem__, reverse=True)

    def suffice(count: int) -> bool:
        return patcher.run(strongest[:count], like=whole).shortfall <= tolerance

    return Pruned(connected(strongest[: bisect_left(range(len(edges)), True, key=suffice)]), effects)


def _moved(before: Outcome, after: Outcome) -> float:
    return float((after.metric - before.metric).abs().mean())
