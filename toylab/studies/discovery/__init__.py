"""How does the model do its task? A circuit for each kind of aligned pair, found with no hypothesis, and tested."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import ClassVar

import numpy as np
import pandas as pd

from toylab.circuits import Circuit, find_circuit, trials
from toylab.circuits.circuit import agreement_of, curve_of
from toylab.methods.intervals import NO_DATA, Estimate, proportion
from toylab.studies.discovery import figures
from toylab.studies.discovery.tables import CHECKPOINTS, CONTRASTS, EDGES, EXAMPLES, NODES, ROLES, TRIALS, roles
from toylab.study import Block, Context, NotMeasurable, Results, Row, Study, Tables, matching, measured, stack, wording
from toylab.study.study import Part
from toylab.tasks import Contrast, contrasts_of

MOST_CONTROLS = 5
FEW_PAIRS = 10
FEWEST_CHECKPOINTS, MOST_CHECKPOINTS = 3, 12
CHECKPOINT_PAIRS = 20
ONSET = 0.5
"""A node has started to matter once it has, and keeps, this share of its final effect."""
LEAST_FOLLOWED = 0.03
"""A node that ends with a smaller share of the model's difference has no onset: it would be noise."""


class Discovery(Study):
    name = "discovery"
    title = "The circuit, found and tested"
    teacher_forced = True
    measures: ClassVar = {
        "faithfulness": "faithfulness of the circuit: 0 is the corrupted run, 1 the whole model",
        "ceiling": "faithfulness with every node and edge kept",
        "random_nodes": "faithfulness of as many random nodes, with all edges between them",
        "other_heads": "faithfulness of the same wiring with each layer's heads shuffled",
        "knock_out": "share of the metric that the whole model loses without the circuit's nodes",
        "random_knock_out": "share of the metric that it loses without as many random nodes",
        "circuit_right": "share of pairs in which the circuit prefers the right answer to the wrong one",
        "model_right": "share of pairs in which the model prefers the due answer on both inputs",
        "nodes": "heads and MLPs at spans in the circuit",
        "node_share": "their share of the nodes that lie between a changed token and the logits",
        "share_of_all_nodes": "their share of all heads and MLPs at all spans",
        "edges": "edges in the circuit",
        "agreement": "Pearson's correlation of the edges' estimates with their real effects",
        "rank_agreement": "Spearman's correlation of the edges' estimates with their real effects",
        "by_size": "faithfulness at a number of nodes",
        "onset": "first checkpoint from which a node keeps half of its final effect",
    }

    def check(self, context: Context) -> None:
        context.subject  # noqa: B018  A model that only generates says so, before any pair is made.
        contrasts_of(context.task, "selection", min(context.settings.pairs, FEW_PAIRS))

    def measure(self, context: Context) -> Tables:
        count, parts = context.settings.pairs, defaultdict(list)
        held_out = {contrast.name: contrast for contrast in contrasts_of(context.task, "evaluation", count)}
        for searched in contrasts_of(context.task, "selection", count):
            with context.attempt(f"The circuit for '{searched.name}'"):
                if searched.name not in held_out:
                    raise NotMeasurable("The evaluation split has no such pairs.")
                for name, table in _discover(context, searched, held_out[searched.name]).items():
                    if len(table):
                        parts[name].append(table.assign(contrast=searched.name)[["contrast", *table]])
        return {name: stack(tables) for name, tables in parts.items()}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        for about in tables.get(CONTRASTS, pd.DataFrame()).itertuples():
            if about.reason:
                yield measured("faithfulness", NO_DATA, contrast=about.contrast, detail="no circuit")
                continue
            own = {name: matching(table, {"contrast": about.contrast}) for name, table in tables.items()}
            for measure, estimate, keys in _estimates(own, about.possible_nodes, about.all_nodes):
                yield measured(measure, estimate, contrast=about.contrast, **keys)

    def derive(self, results: Results) -> Tables:
        return {ROLES: table} if len(table := roles(results)) else {}

    def show(self, results: Results) -> Iterator[Block]:
        return figures.blocks(results)

    def findings(self, results: Results, group: str) -> Iterator[str]:
        for contrast in results.select("faithfulness", group=group)["contrast"]:
            of = partial(results.select, group=group, contrast=contrast)
            if not wording.has_value(of("faithfulness")):
                yield f"There is no circuit for '{contrast}'."
                continue
            control, share = wording.has_value(of("random_nodes")), of("node_share")["value"].item()
            finding = (
                f"For '{contrast}', a circuit of {of('nodes')['value'].item():.3g} nodes, "
                f"{share:.0%} of those that could matter, has faithfulness "
                f"{wording.number(of('faithfulness'))} on held-out pairs"
            )
            if control:
                finding += (
                    f"; as many random nodes have {wording.number(of('random_nodes'))}, "
                    f"and its wiring with shuffled heads {wording.number(of('other_heads'))}"
                )
            yield f"{finding}."


def _discover(context: Context, searched: Contrast, held_out: Contrast) -> Tables:
    both = Contrast(searched.name, searched.description, searched.spans, [*searched.pairs, *held_out.pairs])
    # A task may name a span that none of these few pairs has.
    spans = [span for span in both.spans if any(pair.clean.spans.get(span) for pair in both.pairs)]
    circuit = find_circuit(
        context.subject,
        *both.columns,
        spans=spans,
        held_out=range(len(searched.pairs), len(both.pairs)),
        controls=0 if context.brief else min(context.settings.controls, MOST_CONTROLS),
    )
    sizes = {"possible_nodes": circuit.possible_nodes, "all_nodes": circuit.all_nodes}
    about = {"description": both.description, **sizes, "reason": circuit.reason}
    if not circuit:
        context.notes.append(f"No circuit for '{both.name}'. {circuit.reason}")
    tables = {TRIALS: circuit.trials, NODES: circuit.nodes, EDGES: circuit.edges, EXAMPLES: circuit.example}
    if circuit and not context.brief and len(context.checkpoints) >= FEWEST_CHECKPOINTS:
        tables[CHECKPOINTS] = _over_checkpoints(context, circuit, held_out)
    return {CONTRASTS: pd.DataFrame([about]), **tables}


def _over_checkpoints(context: Context, circuit: Circuit, held_out: Contrast) -> pd.DataFrame:
    """The final circuit in earlier checkpoints: what the model, the circuit and each node add to the metric."""
    columns, steps = [column[:CHECKPOINT_PAIRS] for column in held_out.columns], sorted(context.checkpoints)

    def measure(step: int) -> Part:
        rows = circuit.test(context.checkpoints[step](), *columns)  # type: ignore[arg-type]
        found = rows[rows["trial"] == trials.FOUND][["clean", "corrupted", "metric"]].mean()
        without = rows.groupby("node", sort=False)["metric"].mean()
        parts = {"model": found["clean"] - found["corrupted"], "circuit": found["metric"] - found["corrupted"]}
        logits = parts | (found["metric"] - without).to_dict()
        return {"part": list(logits), "logits": [float(value) for value in logits.values()]}

    frames = []
    for index in np.unique(np.linspace(0, len(steps) - 1, MOST_CHECKPOINTS).round().astype(int)):
        with context.attempt(f"The circuit at step {steps[index]}"):
            part = context.keep(f"{held_out.name} {steps[index]}", partial(measure, steps[index]))
            frames.append(pd.DataFrame({"step": steps[index], **part}))
    return stack(frames)


def _estimates(tables: Tables, possible: int, every: int) -> Iterator[tuple[str, Estimate, Row]]:
    rows, edges = tables[TRIALS], tables[EDGES]
    found = matching(rows, {"trial": trials.FOUND})
    size = int(found["nodes"].iloc[0])
    yield "faithfulness", trials.share(found), {}
    for measure, keys, high, low in (
        ("ceiling", {"trial": trials.EVERYTHING}, "metric", "corrupted"),
        ("random_nodes", {"trial": trials.RANDOM, "nodes": size}, "metric", "corrupted"),
        ("other_heads", {"trial": trials.OTHER_HEADS}, "metric", "corrupted"),
        ("knock_out", {"trial": trials.KNOCKED_OUT}, "clean", "metric"),
        ("random_knock_out", {"trial": trials.RANDOM_KNOCKED_OUT}, "clean", "metric"),
    ):
        if len(its := matching(rows.dropna(subset="nodes"), keys)):
            yield measure, trials.share(its, high, low), {}
    yield "circuit_right", proportion(found["metric"] > 0, found["block"]), {}
    yield "model_right", proportion((found["clean"] > 0) & (found["corrupted"] < 0), found["block"]), {}
    yield "nodes", _exact(size, possible), {}
    yield "node_share", _exact(size / possible, possible), {}
    yield "share_of_all_nodes", _exact(size / every, every), {}
    yield "edges", _exact(edges["kept"].sum(), len(edges)), {}
    yield "agreement", _exact(agreement_of(edges), len(edges)), {}
    yield "rank_agreement", _exact(agreement_of(edges, "spearman"), len(edges)), {}
    for point in curve_of(rows[rows["trial"].isin([trials.STRONGEST, trials.RANDOM])]).itertuples():
        yield (
            "by_size",
            Estimate(point.value, point.low, point.high, point.n),
            {"trial": point.trial, "size": point.nodes},
        )
    if len(history := tables.get(CHECKPOINTS, pd.DataFrame())):
        final = history.groupby("part")["logits"].last().abs()
        for part, its in history.groupby("part", sort=False):
            if final[part] >= LEAST_FOLLOWED * final["model"]:
                # A node's name means nothing across seeds, and `head` is the key that is never pooled.
                yield "onset", _exact(_onset(its["step"].tolist(), its["logits"].tolist()), len(its)), {"head": part}


def _onset(steps: Sequence[int], effects: Sequence[float]) -> float:
    final = effects[-1]
    short = [index for index, effect in enumerate(effects) if effect * final < ONSET * final**2]
    return steps[max(short, default=-1) + 1]


def _exact(value: float, n: int) -> Estimate:
    """A fact about this circuit, which has no interval."""
    return Estimate(float(value), math.nan, math.nan, n)
