"""The nodes and edges that a circuit is made of. Layers and heads count from 1."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from toylab.circuits.pairs import LAST

EMBEDDING, HEAD, MLP, LOGITS = "embedding", "head", "mlp", "logits"


class Node(NamedTuple):
    """A head or an MLP at the tokens of one span; or one of a circuit's ends, an embedding or the logits.

    Nodes sort in the order in which they are computed.
    """

    layer: int
    kind: str
    head: int
    span: str

    @property
    def part(self) -> str:
        """Its name without the span."""
        return {HEAD: f"L{self.layer}H{self.head}", MLP: f"L{self.layer}MLP"}.get(self.kind, self.kind)

    def __str__(self) -> str:
        return LOGITS if self.kind == LOGITS else f"{self.part}@{self.span}"


class Edge(NamedTuple):
    """What `sender` writes, as `receiver` reads it. `input` is `q`, `k` or `v` for a head, and else its kind.

    Only keys and values can come from another span.
    """

    sender: Node
    receiver: Node
    input: str


Wiring = dict[Node, dict[tuple[str, str], list[Node]]]
"""Each receiver's senders, by the input and the span that they enter at."""


@dataclass(frozen=True)
class Graph:
    """All that a difference between the inputs could pass through.

    `sees` gives, for each span, the spans that have a token at or before one of its own. `changed` are the spans
    with a token that differs. Tokens before the first of those are the same in both runs, and belong to no span here.
    """

    heads: int
    has_mlp: Mapping[int, bool]
    parallel: Collection[int]
    sees: Mapping[str, Sequence[str]]
    changed: Sequence[str]

    @property
    def logits(self) -> Node:
        return Node(len(self.has_mlp) + 1, LOGITS, 0, LAST)

    def senders(self, span: str) -> list[Node]:
        """All that write at a span, in order."""
        nodes = [Node(0, EMBEDDING, 0, span)]
        for layer, has_mlp in self.has_mlp.items():
            nodes += [Node(layer, HEAD, head, span) for head in range(1, self.heads + 1)]
            if has_mlp:
                nodes.append(Node(layer, MLP, 0, span))
        return nodes

    def upstream(self, layer: int, kind: str) -> int:
        """How many of a span's senders come before a receiver."""
        earlier = 1 + sum(self.heads + has_mlp for before, has_mlp in self.has_mlp.items() if before < layer)
        reads_own_heads = kind == MLP and layer not in self.parallel
        return earlier + self.heads if reads_own_heads else earlier

    def nodes(self) -> list[Node]:
        """The heads and MLPs that lie on some path from a changed token to the logits."""

        def can_matter(node: Node) -> bool:
            if node.kind == EMBEDDING or (node.layer == len(self.has_mlp) and node.span != LAST):
                return False
            # A parallel first MLP sees nothing but its own token.
            return node.span in self.changed or self.upstream(node.layer, node.kind) > 1 or node.kind == HEAD

        return sorted(node for span in self.sees for node in self.senders(span) if can_matter(node))

    def wiring_among(self, nodes: Iterable[Node]) -> Wiring:
        """Every edge between these heads and MLPs, the embeddings and the logits."""
        kept = {*nodes, *(Node(0, EMBEDDING, 0, span) for span in self.changed)}
        senders = {span: list(enumerate(self.senders(span))) for span in self.sees}
        senders = {span: [(index, node) for index, node in row if node in kept] for span, row in senders.items()}
        wiring: Wiring = {}
        for receiver in (*(node for node in kept if node.kind != EMBEDDING), self.logits):
            count = self.upstream(receiver.layer, receiver.kind)
            wiring[receiver] = {
                (name, span): [node for index, node in senders[span] if index < count]
                for name, span in self._inputs(receiver)
            }
        return wiring

    def _inputs(self, receiver: Node) -> Iterator[tuple[str, str]]:
        if receiver.kind != HEAD:
            yield receiver.kind, receiver.span
            return
        yield "q", receiver.span
        yield from ((name, span) for span in self.sees[receiver.span] for name in ("k", "v"))


def wiring_of(edges: Iterable[Edge]) -> Wiring:
    wiring: Wiring = defaultdict(lambda: defaultdict(list))
    for edge in sorted(edges):
        wiring[edge.receiver][edge.input, edge.sender.span].append(edge.sender)
    return wiring


def connected(edges: Iterable[Edge]) -> list[Edge]:
    """The edges that lie on a path from an embedding to the logits. No other can change the result."""
    # Edges sort by their senders, so one sweep forwards and one backwards are enough.
    fed: list[Edge] = []
    reached: set[Node] = set()
    for edge in sorted(edges):
        if edge.sender.kind == EMBEDDING or edge.sender in reached:
            fed.append(edge)
            reached.add(edge.receiver)
    kept: list[Edge] = []
    leading_to_logits: set[Node] = set()
    for edge in reversed(fed):
        if edge.receiver.kind == LOGITS or edge.receiver in leading_to_logits:
            kept.append(edge)
            leading_to_logits.add(edge.sender)
    return kept[::-1]


def nodes_of(edges: Iterable[Edge]) -> list[Node]:
    """The heads and MLPs that these edges touch."""
    return sorted({node for edge in edges for node in (edge.sender, edge.receiver) if node.kind in (HEAD, MLP)})


def without(edges: Iterable[Edge], node: Node) -> list[Edge]:
    """What is left of a circuit once a node sends nothing."""
    return connected(edge for edge in edges if edge.sender != node)
