"""Do the needles, their retrieval and the answer's state lie on one pathway? Appendix D.3.

1. On the selection split, choose three stages: a layer for the needles, heads that retrieve, a layer for the answer.
2. In a corrupted prompt, restore the needles' states, which brings the count back.
3. Cut the count's subspace from the heads' output, from the answer's state, or from both.
4. If the stages are in series, each cut does harm, and the first adds little once the second is made.

A sham cut removes as much along orthogonal directions.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import pandas as pd
import torch

from toylab.methods import read_layers
from toylab.methods.intervals import bootstrap_mean
from toylab.methods.probes import choose_layer
from toylab.papers.counting.methods.findings import nonthinking
from toylab.papers.counting.methods.pathway import (
    LEAST_ERROR,
    ORDINARY,
    SCREENED_INPUTS,
    TRIAL,
    PathwayStudy,
    answer_states,
    answer_subspaces,
    corrupted,
    error_removed,
    expected_counts,
    fullest_inputs,
    in_parts,
    patches,
)
from toylab.papers.counting.methods.subspaces import LabelSubspace
from toylab.studies.heads import head_scores, retrieval_ranking
from toylab.study import (
    Block,
    Claim,
    Context,
    Measure,
    NotMeasurable,
    Quantity,
    Results,
    Row,
    Rule,
    Table,
    Tables,
    charts,
    estimates,
    outcomes,
    stack,
    sweep,
)
from toylab.subject import Edit, Head
from toylab.tasks import Span

ROWS = "serial.csv"
NEARLY_ALL = 0.95
COARSE_LAYERS = 6

# The edits, with the codes that make up the column `condition`.
RESTORE_NEEDLES, RESTORE_ORDINARY = "S", "O"
CUT_RETRIEVAL, SHAM_RETRIEVAL = "Ra", "Ro"
CUT_ANSWER, SHAM_ANSWER = "Aa", "Ao"
CONDITIONS = [
    [RESTORE_ORDINARY],
    [RESTORE_NEEDLES],
    *([RESTORE_NEEDLES, cut] for cut in (CUT_RETRIEVAL, SHAM_RETRIEVAL, CUT_ANSWER, SHAM_ANSWER)),
    *([RESTORE_NEEDLES, one, two] for two in (CUT_ANSWER, SHAM_ANSWER) for one in (CUT_RETRIEVAL, SHAM_RETRIEVAL)),
]


def _effect(contrast: str) -> Quantity:
    return nonthinking("effect", contrast=contrast)


ONE_PATHWAY = Claim(
    "Needles, retrieval and answer lie on one pathway",
    _effect("interaction"),
    below=0,
    also=[
        Rule("Cutting the retrieval does harm", _effect("retrieval removal"), above=0),
        Rule("Cutting the answer's state does harm", _effect("answer removal"), above=0),
    ],
    beyond=[
        Rule("Cutting the retrieval is worse than no cut", _effect("retrieval removal, against none"), above=0),
        Rule("Cutting the answer's state is worse than no cut", _effect("answer removal, against none"), above=0),
        Rule(
            "The second cut does not undo the first",
            _effect("retrieval removal, after the answer's"),
            above=-LEAST_ERROR,
        ),
        Rule(
            "Cutting the retrieval adds less after the answer's cut than after none",
            _effect("interaction, against none"),
            below=-LEAST_ERROR,
        ),
    ],
    needs=[Rule("The needles restore the count", _effect("restoration"), above=LEAST_ERROR)],
    caveat=lambda *_: "two cuts that each spoil the count would give this too, in series or not",
    id="one_pathway",
    phrase="the change in the harm of cutting retrieval, once the answer's state is cut too",
    paper="Figure 20",
)


@dataclass(frozen=True)
class Stages:
    needle_layer: int
    retrieval_heads: Sequence[Head]
    """All of one layer."""
    answer_layer: int

    def __str__(self) -> str:
        return f"L{self.needle_layer}, {' '.join(map(str, self.retrieval_heads))}, L{self.answer_layer}"


class Serial(PathwayStudy):
    name = "serial"
    title = "The pathway in series"
    claims = (ONE_PATHWAY,)
    measures: ClassVar = {"effect": Measure("a difference of errors, |E - N| / N", by=["contrast"])}

    def measure(self, context: Context) -> Tables:
        prefixes = outcomes.through_answer_query(context.examples("evaluation"))
        stages = _choose_stages(context)
        cuts = _cuts(context, stages)
        parts = []
        for clean in in_parts(context, prefixes, layers=1):
            corrupt = [corrupted(example) for example in clean]
            places = {
                (code, stages.needle_layer): [example.positions(span) for example in corrupt]
                for code, span in {RESTORE_NEEDLES: Span.NEEDLE, RESTORE_ORDINARY: ORDINARY}.items()
            }
            edits = cuts | {code: edit for (code, _), edit in patches(context, clean, places).items()}
            conditions = [({"condition": " ".join(codes)}, [edits[code] for code in codes]) for codes in CONDITIONS]
            for alike in (conditions[:1], conditions[1:]):  # Those that restore the needles share that pass.
                parts.append(sweep(context, corrupt, alike, outcome=expected_counts))
        return {ROWS: stack(parts).assign(stages=str(stages))}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        rows = tables[ROWS]
        errors = rows.pivot(index=TRIAL, columns="condition", values="error")
        effects = _contrasts(errors).melt(var_name="contrast", value_name="effect", ignore_index=False).reset_index()
        return estimates(effects, "effect", bootstrap_mean, by="contrast", detail=rows["stages"].iloc[0])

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


def _contrasts(errors: pd.DataFrame) -> pd.DataFrame:
    """From a column of errors for each condition, a column for each contrast."""

    def error(*cuts: str) -> pd.Series:
        return errors[" ".join([RESTORE_NEEDLES, *cuts])]

    retrieval_after_cut = error(CUT_RETRIEVAL, CUT_ANSWER) - error(SHAM_RETRIEVAL, CUT_ANSWER)
    retrieval_after_sham = error(CUT_RETRIEVAL, SHAM_ANSWER) - error(SHAM_RETRIEVAL, SHAM_ANSWER)
    return pd.DataFrame(
        {
            "restoration": errors[RESTORE_ORDINARY] - error(),
            "retrieval removal": error(CUT_RETRIEVAL) - error(SHAM_RETRIEVAL),
            "answer removal": error(CUT_ANSWER) - error(SHAM_ANSWER),
            "interaction": retrieval_after_cut - retrieval_after_sham,
            "remaining repair": errors[RESTORE_ORDINARY] - error(CUT_RETRIEVAL, CUT_ANSWER),
            "retrieval removal, against none": error(CUT_RETRIEVAL) - error(),
            "answer removal, against none": error(CUT_ANSWER) - error(),
            "retrieval removal, after the answer's": retrieval_after_cut,
            "interaction, against none": retrieval_after_cut - (error(CUT_RETRIEVAL) - error(SHAM_RETRIEVAL)),
        }
    )


def _choose_stages(context: Context) -> Stages:
    """The best broad heads of one layer after the first, and the best layer for NCC from there on."""
    subject = context.subject
    examples = context.examples("selection")
    ranking = [head for head in retrieval_ranking(head_scores(subject, examples), "B_h") if head.layer > 1]
    if not ranking:
        raise NotMeasurable("It needs a model with at least two layers.")
    retrieval_layer = ranking[0].layer
    top_heads = ranking[: context.most_heads(few=4, many=32)]
    heads = sorted(head for head in top_heads if head.layer == retrieval_layer)

    at_answer = {layer: states for layer, states in answer_states(context).items() if layer >= retrieval_layer}
    return Stages(_needle_layer(context, retrieval_layer), heads, choose_layer(at_answer))


def _needle_layer(context: Context, retrieval_layer: int) -> int:
    """The deepest layer before the retrieval from which the needles restore nearly as much as from any.

    Further on, other heads have already read the corrupted needles, and there would be no count left to cut.
    """
    earlier = [layer for layer in context.subject.reaching_layers if layer < retrieval_layer]
    layers = [layer for layer in earlier if layer in (context.settings.layers or ())] or earlier
    fullest = fullest_inputs(context)[: SCREENED_INPUTS if context.saves_work else None]
    coarse = context.coarse(layers, COARSE_LAYERS)
    removed = error_removed(context, fullest, coarse)
    deepest = _deepest_with_enough(removed)
    next_tried = min((layer for layer in coarse if layer > deepest), default=deepest)
    if between := [layer for layer in layers if deepest < layer < next_tried]:
        removed = pd.concat([removed, error_removed(context, fullest, between)])
    return _deepest_with_enough(removed)


def _deepest_with_enough(removed: pd.Series) -> int:
    enough = min(removed.max(), NEARLY_ALL * removed.max())  # Even the best layer may add error.
    return int(removed.index[removed >= enough].max())


def _cuts(context: Context, stages: Stages) -> dict[str, Edit]:
    """The two cuts and their shams, fitted on the selection split."""
    examples = context.examples("selection")
    counts = torch.tensor([example.labels["count"] for example in examples])
    layer = stages.retrieval_heads[0].layer
    heads = [head.head for head in stages.retrieval_heads]
    outputs = read_layers(context.subject, examples, "z", Span.ANSWER_QUERY, [layer])[layer][:, 0]
    retrieves = torch.tensor([head in heads for head in range(1, outputs.shape[1] + 1)])

    retrieval = LabelSubspace.fit(outputs * retrieves[:, None], counts)
    answer = answer_subspaces(context, [stages.answer_layer])[stages.answer_layer]
    return {
        CUT_RETRIEVAL: retrieval.removal("z", Span.ANSWER_QUERY, layer, aligned=True, heads=heads),
        SHAM_RETRIEVAL: retrieval.removal("z", Span.ANSWER_QUERY, layer, aligned=False, heads=heads),
        CUT_ANSWER: answer.removal("resid_post", Span.ANSWER_QUERY, stages.answer_layer, aligned=True),
        SHAM_ANSWER: answer.removal("resid_post", Span.ANSWER_QUERY, stages.answer_layer, aligned=False),
    }
