"""Is it one pathway? Restore the needles, then cut the retrieval, the answer's state, or both. Appendix D.3."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
import torch

from toylab.methods.intervals import bootstrap_mean
from toylab.methods.patching import read_layers
from toylab.methods.probes import choose_layer
from toylab.methods.subspaces import LabelSubspace
from toylab.papers.counting.studies.geometry import collect
from toylab.papers.counting.studies.pathway.common import (
    PathwayStudy,
    answer_subspaces,
    corrupted,
    counts,
    expected_counts,
    in_parts,
)
from toylab.studies.heads import head_scores, retrieval_ranking
from toylab.study import Block, Context, NotMeasurable, Results, Row, Table, Tables, charts, measured, outcomes, stack
from toylab.subject import Edit, Head, Replace
from toylab.tasks.example import Example
from toylab.tasks.spans import Span

CONTRASTS = {
    "restoration": {"O": 1, "S": -1},
    "retrieval removal": {"S Ra": 1, "S Ro": -1},
    "answer removal": {"S Aa": 1, "S Ao": -1},
    "interaction": {"S Ra Aa": 1, "S Ro Aa": -1, "S Ra Ao": -1, "S Ro Ao": 1},
    "remaining repair": {"O": 1, "S Ra Aa": -1},
    "retrieval removal, against none": {"S Ra": 1, "S": -1},
    "answer removal, against none": {"S Aa": 1, "S": -1},
    "retrieval removal, after the answer's": {"S Ra Aa": 1, "S Ro Aa": -1},
}
"""Sums of errors. S restores the needles and O ordinary text; R and A remove from the retrieval and from the
answer's state, either the aligned subspace (a) or an orthogonal one (o)."""
NEARLY_ALL = 0.95


@dataclass(frozen=True)
class Stages:
    needle_layer: int
    bank: Sequence[Head]
    answer_layer: int

    def __str__(self) -> str:
        return f"L{self.needle_layer}, {' '.join(map(str, self.bank))}, L{self.answer_layer}"


class Serial(PathwayStudy):
    name = "serial"
    title = "The pathway in series"
    measures: ClassVar = {"effect": "a difference of errors, |E - N| / N"}

    def measure(self, context: Context) -> Tables:
        asked, stages = self.asked(context), _choose_stages(context)
        removals = _removals(context, stages)
        frames = [rows for part in in_parts(context, asked, 1) for rows in _errors(context, part, stages, removals)]
        return {"serial.csv": stack(frames).assign(stages=str(stages))}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        rows = tables["serial.csv"]
        errors = rows.pivot(index=["block", "input"], columns="condition", values="error")
        for contrast, signs in CONTRASTS.items():
            values = errors[list(signs)] @ pd.Series(signs)
            estimate = bootstrap_mean(values, errors.index.get_level_values("block"))
            yield measured("effect", estimate, contrast=contrast, detail=rows["stages"].iloc[0])

    def show(self, results: Results) -> Iterator[Block]:
        rows = results.select("effect").rename(columns={"detail": "stages"})
        yield Table(
            "Serial interventions (the paper's Figure 20)",
            charts.readable(rows, ["group", "contrast", "stages"], self.measures),
            "serial_summary.csv",
            "On corrupted prompts. The stages are the needles' layer, the retrieval heads "
            "and the answer's layer. In one pathway the first three are above zero, and the interaction below: "
            "cutting the retrieval adds little once the answer's state is cut. Removals are held against an orthogonal "
            "one, and also against none, since a control can happen to mend an answer.",
        )


def _choose_stages(context: Context) -> Stages:
    """On the selection split: the best broad heads of one layer, and the best NCC layer from there on."""
    subject, examples = context.subject, context.examples("selection")
    ranking = [head for head in retrieval_ranking(head_scores(subject, examples), "B_h") if head.layer > 1]
    if not ranking:
        raise NotMeasurable("It needs a model with at least two layers.")
    middle = ranking[0].layer
    bank = sorted(head for head in ranking[: context.most_heads(4, 32)] if head.layer == middle)
    late = collect(subject, examples, Span.NEEDLE, [n for n in subject.layers if n >= middle])["final count"].layers
    return Stages(_needle_layer(context, middle), bank, choose_layer(late))


def _needle_layer(context: Context, retrieval_layer: int) -> int:
    """The deepest layer before the retrieval from which the needles restore nearly as much as from any.

    Further on, other heads have already read the corrupted needles, and there would be no count left to cut.
    """
    early = [layer for layer in context.subject.reaching_layers if layer < retrieval_layer]
    layers = [layer for layer in early if layer in (context.settings.layers or ())] or early
    most = counts(context)[-1]
    fullest = [example for example in context.examples("selection") if example.labels["count"] == most]
    removed = np.zeros(len(layers))
    for clean in in_parts(context, outcomes.through_answer_query(fullest), len(layers)):
        where = [example.positions(Span.NEEDLE) for example in clean]
        states = read_layers(context.subject, clean, "resid_post", where, layers)
        conditions = [[Replace("resid_post", where, layer, states[layer])] for layer in layers]
        spoilt, *restored = expected_counts(context, list(map(corrupted, clean)), [[], *conditions])
        removed += [(spoilt["error"] - frame["error"]).sum() for frame in restored]
    enough = min(removed.max(), NEARLY_ALL * removed.max())
    return max(layer for layer, error in zip(layers, removed, strict=True) if error >= enough)


def _removals(context: Context, stages: Stages) -> dict[str, Edit]:
    examples, layer = context.examples("selection"), stages.bank[0].layer
    outputs = read_layers(context.subject, examples, "z", Span.ANSWER_QUERY, [layer])[layer][:, 0]
    heads = [head.head for head in stages.bank]
    in_bank = torch.tensor([head in heads for head in range(1, outputs.shape[1] + 1)])
    labels = torch.tensor([example.labels["count"] for example in examples])
    retrieval = LabelSubspace.fit(outputs * in_bank[:, None], labels)
    answer = answer_subspaces(context, [stages.answer_layer])[stages.answer_layer]
    edits: dict[str, Edit] = {}
    for kind, aligned in (("a", True), ("o", False)):
        edits[f"R{kind}"] = retrieval.removal("z", Span.ANSWER_QUERY, layer, aligned, heads)
        edits[f"A{kind}"] = answer.removal("resid_post", Span.ANSWER_QUERY, stages.answer_layer, aligned)
    return edits


def _errors(
    context: Context, clean: Sequence[Example], stages: Stages, removals: dict[str, Edit]
) -> Iterator[pd.DataFrame]:
    spoilt, layer, edits = [corrupted(example) for example in clean], stages.needle_layer, dict(removals)
    for name, span in (("S", Span.NEEDLE), ("O", "ordinary")):
        where = [example.positions(span) for example in spoilt]
        states = read_layers(context.subject, clean, "resid_post", where, [layer])[layer]
        edits[name] = Replace("resid_post", where, layer, states)
    names = list(dict.fromkeys(name for signs in CONTRASTS.values() for name in signs))
    frames = expected_counts(context, spoilt, [[edits[part] for part in name.split()] for name in names])
    return (frame.assign(condition=name) for frame, name in zip(frames, names, strict=True))
