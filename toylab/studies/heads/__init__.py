"""Where do the heads look? Broad, targeted and successor-like attention, each against its control."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np
import pandas as pd

from toylab.methods.intervals import NO_DATA, Estimate, bootstrap_mean, least, pooled_share
from toylab.studies.heads import attention_views, figures
from toylab.studies.heads.figures import plot_heads, score_panels
from toylab.studies.heads.scores import (
    LEAST_EXCESS,
    SCORES,
    head_scores,
    profiles,
    rank_by_excess,
    rank_heads,
    retrieval_ranking,
    with_excess,
)
from toylab.study import Block, Chart, Context, Results, Row, Study, Table, Tables, charts, matching, measured, wording
from toylab.subject import Head
from toylab.tasks.spans import Span

__all__ = [
    "LEAST_EXCESS",
    "SCORES",
    "Heads",
    "head_scores",
    "plot_heads",
    "rank_heads",
    "retrieval_ranking",
    "score_panels",
]

PROFILED = {"B_h": 6, "T_h": 1}
"""How many of the top heads have their attention profile drawn."""


class Heads(Study):
    name = "heads"
    title = "Attention heads"
    spans = (Span.NEEDLE, Span.ANSWER_QUERY)
    teacher_forced = True
    measures: ClassVar = {
        "score": "a head's score",
        "top_score": "the top head's score",
        "chance": "the score of a head that attends evenly",
        "control": "the top head's control",
        "excess": "the top head's score minus its control",
        "over_twice_chance": "the top head's score minus twice chance",
        "over_twice_control": "the top head's score minus twice its control",
        "initial_score": "the best score in the initial weights",
        "gain_over_initial": "the top head's score minus the best in the initial weights",
        "coverage": "the share of the needles that the top head covers",
        "coverage_by_count": "the share of the needles that the top head covers",
        "picks": "how often the top head's favourite needle is the right one",
        "picks_by_count": "how often the top head's favourite needle is the right one",
        "excess_by_count": "the top head's score minus its control",
        "worst_picks": "right favourites at the worst number of needles, from chance (0) to always (1)",
        "shallow_minus_deep": "the best score in the first half of the layers minus the best in the rest",
        "first_layer_lead": "the best excess in the first layer minus the best in the others",
        "last_layer_lead": "the best excess in the last layer minus the best in the others",
    }

    from_scratch = True
    """Whether the model's own initial weights are known, and worth comparing with."""

    def measure(self, context: Context) -> Tables:
        subject, examples = context.subject, context.examples("evaluation")
        selection = head_scores(subject, context.examples("selection"))
        tables = {"heads.csv": head_scores(subject, examples), "heads_selection.csv": selection}
        if context.brief:
            return tables
        if self.from_scratch and context.untrained:
            tables["heads_initial.csv"] = head_scores(context.untrained(), examples)
        rankings = {score: retrieval_ranking(selection, score) for score in selection["score"].unique()}
        profiled = {score: rankings[score][:most] for score, most in PROFILED.items() if score in rankings}
        tables["heads_profile.csv"] = profiles(subject, examples, profiled)
        tables[attention_views.FILE] = attention_views.viewed_attention(context, rankings)
        return tables

    def estimate(self, tables: Tables) -> Iterator[Row]:
        selection = tables["heads_selection.csv"]
        for score, rows in with_excess(tables["heads.csv"]).groupby("score"):
            heads = {Head(*head): own.reset_index(drop=True) for head, own in rows.groupby(["layer", "head"])}
            for head, own in heads.items():
                yield measured("score", _mean(own, own["value"]), score=score, head=str(head))
            ranking = retrieval_ranking(selection, score)
            top = heads[ranking[0]]
            yield measured("top_score", _mean(top, top["value"]), score=score, detail=str(ranking[0]))
            yield from _against_controls(top, score)
            if len(initial := matching(tables.get("heads_initial.csv", pd.DataFrame()), {"score": score})):
                yield from _against_initial(top, initial, score)
            yield from _depth(heads, ranking, rank_by_excess(selection, score), score)

    def findings(self, results: Results, group: str) -> Iterator[str]:
        score = "T_h" if wording.has_value(results.select("picks", group=group)) else "B_h"
        keys = {"group": group, "score": score}
        top, control = results.select("top_score", **keys), results.select("control", **keys)
        if not wording.has_value(top) or not wording.has_value(control):
            return
        head = wording.detail(results, "top_score", **keys)
        retrieves = results.per_run("excess", **keys)["low"] > LEAST_EXCESS[score]
        if score == "T_h":
            retrieves &= (results.per_run("worst_picks", **keys)["low"] > 0.5).to_numpy()
            lead = "finds the needles one at a time" if retrieves.all() else "comes closest to finding each needle"
            picks = wording.percent(results.select("picks", **keys))
            yield (
                f"Head {head} {lead}: its favourite needle is the right one at {picks} of the trace's queries, and "
                f"the right one gets {wording.percent(top)} of its attention."
            )
            return
        retrieves &= (results.per_run("over_twice_control", **keys)["low"] > 0).to_numpy()
        lead = "looks at the needles" if retrieves.all() else "comes closest to singling out the needles"
        yield (
            f"From the answer query, head {head} {lead}: its broad score B_h is {wording.number(top)}, against "
            f"{wording.number(control)} for as much ordinary text."
        )

    def highlights(self, results: Results) -> Iterator[Block]:
        if chart := attention_views.side_by_side(results):
            yield chart

    def show(self, results: Results) -> Iterator[Block]:
        shown = ("top_score", "control", "chance", "initial_score", "coverage", "picks")
        rows = pd.concat(map(results.select, shown)).sort_values(["group", "score"], kind="stable")
        rows = rows[(rows["score"] != "U_h") | (rows["measure"] != "control")].rename(columns={"detail": "top head"})
        yield Table(
            "The top head of each score",
            charts.readable(rows, ["group", "score", "top head"], self.measures),
            "heads_summary.csv",
            "Heads are chosen on the selection split, for each run. The control is the head's own score if it treated "
            "the needles as ordinary text (B_h), or all needles alike (T_h). Heads that beat theirs rank first. "
            "In the claims, T_h's excess over its control leaves out inputs with one needle, where it must be zero.",
        )
        yield Chart(
            "heads",
            self.cited("heads", "Scores of every head"),
            "B_h is attention spread over all needles from the answer query, T_h attention from the k-th trace "
            "query to the k-th needle, and U_h attention from an item back to its query. Heads differ between "
            "seeds, so each group's first run is shown; the table has every run's heads, with intervals.",
            "heads_by_run.csv",
            figures.head_maps(results),
        )
        if len(results.table("heads_profile.csv")):
            yield Chart(
                "heads_profile",
                self.cited("heads_profile", "Attention profiles"),
                "Each needle's share of the attention that a head pays to the needles, averaged over the inputs with "
                "the most. A flat line is broad retrieval, and a diagonal is targeted retrieval.",
                "heads_profile.csv",
                figures.attention_profiles(results),
            )
        if results.select("coverage_by_count")["value"].notna().sum() > 1:
            yield Chart(
                "heads_by_count",
                "The top heads, as the needles grow in number",
                "Coverage is the effective number of needles attended to, over the number there are. A head that "
                "attends to all needles alike covers them all, and picks the right one only by chance.",
                "heads_summary.csv",
                figures.by_count(results),
            )
        yield from attention_views.viewers(results)


def _mean(rows: pd.DataFrame, values: pd.Series) -> Estimate:
    return bootstrap_mean(values, rows["block"])


def _picks(rows: pd.DataFrame) -> Estimate:
    return pooled_share(rows["picks"] * rows["queries"], rows["queries"], rows["block"])


def _against_controls(top: pd.DataFrame, score: str) -> Iterator[Row]:
    for measure in ("chance", "control", "excess"):
        yield measured(measure, _mean(top, top[measure]), score=score)
    yield measured("over_twice_chance", _mean(top, top["value"] - 2 * top["chance"]), score=score)
    several = top[top["needles"] >= 2]
    if score == "B_h":
        yield measured("over_twice_control", _mean(top, top["value"] - 2 * top["control"]), score=score)
        yield measured("coverage", _mean(several, several["coverage"]), score=score)
        for count, rows in several.groupby("needles"):
            yield measured("coverage_by_count", _mean(rows, rows["coverage"]), score=score, count=count)
    elif score == "T_h":
        yield measured("picks", _picks(several), score=score)
        beyond_chance = []
        for count, rows in several.dropna(subset="picks").groupby("needles"):
            yield measured("excess_by_count", _mean(rows, rows["excess"]), score=score, count=count)
            yield measured("picks_by_count", picks := _picks(rows), score=score, count=count)
            value, low, high = (np.array([picks.value, picks.low, picks.high]) * count - 1) / (count - 1)
            beyond_chance.append(Estimate(value, low, high, picks.n))
        yield measured("worst_picks", least(beyond_chance), score=score)


def _against_initial(top: pd.DataFrame, initial: pd.DataFrame, score: str) -> Iterator[Row]:
    """The initial weights' best head is chosen on these very inputs, which can only flatter it."""
    head = rank_heads(initial, score)[0]
    before = matching(initial, head._asdict())["value"].to_numpy()
    yield measured("initial_score", _mean(top, before), score=score, detail=str(head))
    yield measured("gain_over_initial", _mean(top, top["value"] - before), score=score)


def _depth(heads: dict[Head, pd.DataFrame], ranking: list[Head], by_excess: list[Head], score: str) -> Iterator[Row]:
    top, last = heads[ranking[0]], max(heads).layer
    if last == 1:
        return

    def lead(measure: str, order: list[Head], layers: range, column: str) -> Row:
        inside, outside = (next(h for h in order if (h.layer in layers) == side) for side in (True, False))
        gap = _mean(top, heads[inside][column] - heads[outside][column])
        return measured(measure, gap, score=score, detail=f"{inside} - {outside}")

    if (top["value"] - 2 * top["chance"]).mean() > 0:
        yield lead("shallow_minus_deep", ranking, range(1, last // 2 + 1), "value")
    else:
        yield measured("shallow_minus_deep", NO_DATA, score=score, detail="no head has twice the chance score")
    yield lead("first_layer_lead", by_excess, range(1, 2), "excess")
    yield lead("last_layer_lead", by_excess, range(last, last + 1), "excess")
