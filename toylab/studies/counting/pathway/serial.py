"""Is it one pathway? Restore the needles, then cut the retrieval, the answer's state, or both. Appendix D.3."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import pandas as pd
import torch

from toylab.errors import NotMeasurable
from toylab.methods.intervals import bootstrap_mean
from toylab.methods.patching import read_layers
from toylab.methods.probes import choose_layer
from toylab.methods.subspaces import LabelSubspace
from toylab.report import Block, Table
from toylab.studies import charts
from toylab.studies.common.heads import head_scores, retrieval_ranking
from toylab.studies.counting.geometry import collect
from toylab.studies.counting.pathway.common import PathwayStudy, answer_subspaces, corrupted, expected_counts, in_parts
from toylab.studies.results import Results, Tables
from toylab.studies.study import Context, Row, measured, stack
from toylab.subject import Edit, Head, Replace
from toylab.tasks.example import Example
from toylab.tasks.spans import Span

CONTRASTS = {
    "restoration": {"O": 1, "S": -1},
    "retrieval removal": {"S Ra": 1, "S Ro": -1},
    "answer removal": {"S Aa": 1, "S Ao": -1},
    "interaction": {"S Ra Aa": 1, "S Ro Aa": -1, "S Ra Ao": -1, "S Ro Ao": 1},
    "remaining repair": {"O": 1, "S Ra Aa": -1},
}
"""Sums of errors. S restores the needles and O ordinary text; R and A remove from the retrieval and from the
answer's state, either the aligned subspace (a) or an orthogonal one (o)."""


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
            "cutting the retrieval adds little once the answer's state is cut.",
        )


def _choose_stages(context: Context) -> Stages:
    """On the selection split: the best broad heads of one layer, and the best NCC layer before and from there on."""
    subject, examples = context.subject, context.examples("selection")
    ranking = [head for head in retrieval_ranking(head_scores(subject, examples), "B_h") if head.layer > 1]
    if not ranking:
        raise NotMeasurable("It needs a model with at least two layers.")
    middle = ranking[0].layer
    bank = sorted(head for head in ranking[: context.most_heads(4, 32)] if head.layer == middle)
    samples = collect(subject, examples, Span.NEEDLE)
    early = {n: s for n, s in samples["running index"].layers.items() if n < middle and n in subject.reaching_layers}
    late = {n: s for n, s in samples["final count"].layers.items() if n >= middle}
    return Stages(choose_layer(early), bank, choose_layer(late))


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
