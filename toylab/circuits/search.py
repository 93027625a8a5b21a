"""From ranked edges to a circuit: take the strongest until they are faithful, then prune by real patching."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from toylab.circuits.edge_patching import EdgePatcher, Outcome
from toylab.circuits.graph import Edge, Node, connected, nodes_of, without

MOST_EDGES = 4096
GROWTH = 1.5
NEGLIGIBLE = 0.02
"""A part that moves the metric by this share of its difference stays, even if it works against the answer."""
NOTHING = 1e-4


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
    """The smallest of the `growing` circuits whose faithfulness is that near to 1, or else the nearest."""
    outcome, best, least_error = None, list[Edge](), 1.0
    for circuit in growing(ranked):
        outcome = patcher.run(circuit, like=outcome)
        if (error := abs(1 - outcome.faithfulness)) <= tolerance:
            return circuit
        if error < least_error:
            best, least_error = circuit, error
    return best


def prune(patcher: EdgePatcher, edges: list[Edge], estimates: Mapping[Edge, float], tolerance: float) -> Pruned:
    """Tries the circuit without each node, and then without each edge, the weakest first."""
    current, effects = patcher.run(edges), {}
    clean, corrupted = patcher.recording.ends
    gap = (clean - corrupted).mean()

    def spares(trial: Outcome) -> bool:
        # Each pair's change counts, so that a part that helps some pairs and harms others is not taken for idle.
        moved = (trial.metric - current.metric).abs().mean() / gap
        allowed = max(tolerance, abs(1 - current.faithfulness))
        return bool(moved < NOTHING or (moved < NEGLIGIBLE and abs(1 - trial.faithfulness) <= allowed))

    sent: dict[Node, float] = defaultdict(float)
    for edge in edges:
        sent[edge.sender] += abs(estimates[edge])
    for node in sorted(nodes_of(edges), key=sent.__getitem__):
        if len(fewer := without(edges, node)) < len(edges) and spares(trial := patcher.run(fewer, like=current)):
            edges, current = fewer, trial
    for edge in sorted(edges, key=lambda edge: abs(estimates[edge])):
        if edge in edges:
            fewer = connected(other for other in edges if other != edge)
            trial = patcher.run(fewer, like=current)
            effects[edge] = current.faithfulness - trial.faithfulness
            if spares(trial):
                edges, current = fewer, trial
    return Pruned(edges, effects)
