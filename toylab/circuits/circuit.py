"""A circuit, with the evidence for it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import pandas as pd
import torch

from toylab.circuits.attribution import with_everything_kept
from toylab.circuits.edge_patching import EdgePatcher
from toylab.circuits.graph import HEAD, Edge
from toylab.circuits.pairs import LAST, REST, Pairs, TokenIds, Unpatchable, partition, require_a_difference
from toylab.circuits.rebuilding import parts_of
from toylab.circuits.recording import Recording, require_memory
from toylab.circuits.trials import FOUND, circuit_trials, share, trial_table
from toylab.methods.intervals import NO_DATA, Estimate
from toylab.subject import Head, Subject
from toylab.tasks.example import Example

NODE_COLUMNS = (
    *("node", "layer", "kind", "head", "span", "effect", "low", "high", "importance", "role", "attends_to"),
    *("attention", "B_h", "T_h", "previous_token", "duplicate_token", "induction", "own_token"),
    *("direct", "copies", "promotes"),
)
EDGE_COLUMNS = ("sender", "receiver", "input", "estimate", "effect", "kept")
MOST_SHORTFALL = 0.2
UNFAITHFUL = "It does not explain the model. Give more pairs, pairs that differ less, or a larger most_nodes."


@dataclass(frozen=True, repr=False, eq=False)
class Circuit:
    """What `find_circuit` found. Printed, it sums itself up. If there is no circuit, it is false and has a `reason`.

    Attributes:
        nodes: A row for each head or MLP at a span, the most important first. `effect` is the faithfulness that the
            circuit loses without it on the held-out pairs. `importance` is the size of that, or of the effect of its
            strongest edge if that is larger. Heads have a `role`, and the scores behind it.
        edges: A row for each edge that was `kept`, or tried by itself on the search's pairs, with its `estimate`.
            Up to 200 of the strongest are tried, and have a real `effect`.
        trials: The metric of each held-out pair under each trial: the circuit, its controls, and its knock-out.
        example: The tokens of one held-out pair, with their spans.
        possible_nodes: How many nodes lie on any path from a changed token to the logits.
        all_nodes: The number of heads and MLPs, times the number of spans.
        copies: The pairs that neither side got: they were not held out, but have the same tokens as one that was.

    >>> import toylab
    >>> run = toylab.load_run("reference/counting/thinking")
    >>> pairs = run.task.contrasts("selection", 4)[0]
    >>> circuit = toylab.find_circuit(run.subject, *pairs.columns, spans=[], most_nodes=8, controls=0)
    >>> len(circuit.heads) <= len(circuit.nodes) < circuit.possible_nodes
    True
    """

    nodes: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=NODE_COLUMNS))
    edges: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=EDGE_COLUMNS))
    trials: pd.DataFrame = field(default_factory=pd.DataFrame)
    example: pd.DataFrame = field(default_factory=pd.DataFrame)
    possible_nodes: int = 0
    all_nodes: int = 0
    reason: str = ""
    spans: Sequence[str] = ()
    kept: Sequence[Edge] = ()
    copies: Sequence[int] = ()

    def __bool__(self) -> bool:
        return bool(self.kept)

    @property
    def heads(self) -> list[Head]:
        """The most important first, whether they work for the answer or against it."""
        rows = self.nodes[self.nodes["kind"] == HEAD]
        weights = rows.groupby(["layer", "head"])["importance"].sum()
        return [
            Head(int(layer), int(head)) for layer, head in weights.sort_values(ascending=False, kind="stable").index
        ]

    @property
    def faithfulness(self) -> float:
        """On the held-out pairs: 0 is the corrupted run, and 1 the whole model. NaN if there is no circuit."""
        return self._estimate().value

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of `faithfulness`."""
        estimate = self._estimate()
        return estimate.low, estimate.high

    @property
    def curve(self) -> pd.DataFrame:
        """The faithfulness of each kind of trial at each number of nodes, as `value`, `low` and `high`."""
        return curve_of(self.trials)

    @property
    def agreement(self) -> float:
        """Pearson's correlation between the edges' estimates and their real effects."""
        return agreement_of(self.edges)

    @torch.no_grad()
    def test(
        self, subject: Subject, clean: Sequence[Example], corrupted: Sequence[Example], right: TokenIds, wrong: TokenIds
    ) -> pd.DataFrame:
        """Run the circuit, and the circuit without each node, on other pairs or in another checkpoint of the model.

        Args:
            subject, clean, corrupted, right, wrong: As for `find_circuit`. The examples need the same spans.

        Returns:
            Rows like those of `trials`.
        """
        pairs = Pairs.checked(subject, clean, corrupted, right, wrong)
        parts, places = parts_of(subject), partition(pairs.clean, self.spans)
        require_memory(subject, parts, pairs, len(places))
        recording = Recording.of(subject, parts, pairs, places)
        with_everything_kept(recording.only(slice(1)))
        graph = recording.graph
        possible = {graph.logits, *(node for span in (*self.spans, REST, LAST) for node in graph.senders(span))}
        if lacking := [node for edge in self.kept for node in (edge.sender, edge.receiver) if node not in possible]:
            raise Unpatchable(f"The circuit was found in a model of another shape, as its node {lacking[0]} shows.")
        require_a_difference(recording.ends[0] - recording.ends[1])
        return trial_table(pairs, recording, list(circuit_trials(EdgePatcher(recording), self.kept)))

    def __repr__(self) -> str:
        if not self:
            return f"No circuit. {self.reason}"
        low, high = self.interval
        interval = "" if math.isnan(low) else f" [{low:.2f}, {high:.2f}]"
        table = self.nodes[["node", "effect", "importance", "role"]].fillna({"role": ""})
        lines = [
            f"A circuit of {len(self.nodes)} of {self.possible_nodes} nodes and {len(self.kept)} edges, with "
            f"faithfulness {self.faithfulness:.2f}{interval} on {self.trials['pair'].nunique()} held-out pairs."
        ]
        if self.copies:
            lines.append(f"The search was not given {len(self.copies)} pairs, which are copies of held-out ones.")
        if abs(1 - self.faithfulness) > MOST_SHORTFALL:
            lines.append(UNFAITHFUL)
        lines.append(table.to_string(index=False, max_rows=40, float_format="{:.2f}".format) if len(table) else "")
        return "\n".join(lines)

    def _estimate(self) -> Estimate:
        return share(self.trials[self.trials["trial"] == FOUND]) if self else NO_DATA


def curve_of(trials: pd.DataFrame) -> pd.DataFrame:
    kinds = trials.groupby(["trial", "nodes"], sort=False) if len(trials) else ()
    rows = [{"trial": trial, "nodes": nodes, **vars(share(its))} for (trial, nodes), its in kinds]
    return pd.DataFrame(rows, columns=["trial", "nodes", "value", "low", "high", "n"])


def agreement_of(edges: pd.DataFrame, method: str = "pearson") -> float:
    """NaN for fewer than three edges, or if either side is constant."""
    sides = edges[["estimate", "effect"]].astype(float)
    return float(sides.corr(method, min_periods=3).loc["estimate", "effect"])
