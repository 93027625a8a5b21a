"""Where do the heads look? Broad, targeted and successor-like attention, each against its control.

1. Score every head on both splits, and in the run's initial weights.
2. For each score, choose the top head on the selection split, and measure it on the evaluation split.
3. Keep the attention on a few inputs, for the report's viewers.

Coverage is the effective number of needles attended to, over the number that there are. Picks is how often the right
needle gets more attention than any other. An input with one needle leaves no choice, so it counts in T_h, but not in
its excess, in picks or in coverage.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from toylab.methods.attention import attention_rows
from toylab.methods.head_scores import (
    LEAST_EXCESS,
    SCORES,
    head_scores,
    profiles,
    rank_by_excess,
    rank_heads,
    retrieval_ranking,
    rows_of,
    with_excess,
)
from toylab.methods.intervals import NO_DATA, Estimate, bootstrap_mean, least, pooled_share
from toylab.report import Attention, AttentionExample
from toylab.study import (
    Block,
    Chart,
    Context,
    Measure,
    Results,
    Row,
    Study,
    Table,
    Tables,
    charts,
    matching,
    measured,
    wording,
)
from toylab.study.results import RunLabel
from toylab.study.views import opening_query
from toylab.subject import Head
from toylab.tasks import Example, Span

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

EVALUATION = "heads.csv"
SELECTION = "heads_selection.csv"
INITIAL = "heads_initial.csv"
PROFILES = "heads_profile.csv"
VIEWS = "heads_attention.jsonl"

VIEWED_EXAMPLES = 3
VIEWED_WEIGHTS = 1_000_000
VIEWED_QUERIES = (Span.ITEM_QUERY, Span.ITEM, Span.ANSWER_QUERY)
BEST_KEPT = 4
"""How many of each score's top heads a view names."""
MOST_MODES = 4
LONGEST_NEEDLE_NAME = 8
SHARE = "share of attention to needles"
PROFILED = {"B_h": 6, "T_h": 1}
"""How many of the top heads have their attention profile drawn."""


class Heads(Study):
    name = "heads"
    title = "Attention heads"
    spans = (Span.NEEDLE, Span.ANSWER_QUERY)
    teacher_forced = True
    measures: ClassVar = {
        "score": Measure("a head's score", by=["score", "head"]),
        **Measure.each(
            ["score"],
            top_score="the top head's score",
            chance="the score of a head that attends evenly",
            control="the top head's control",
            excess="the top head's score minus its control",
            over_twice_chance="the top head's score minus twice chance",
            over_twice_control="the top head's score minus twice its control",
            initial_score="the best score in the initial weights",
            gain_over_initial="the top head's score minus the best in the initial weights",
            coverage="the share of the needles that the top head covers",
            picks="how often the top head's favourite needle is the right one",
            worst_picks="right favourites at the worst number of needles, from chance (0) to always (1)",
            shallow_minus_deep="the best score in the first half of the layers minus the best in the rest",
            first_layer_lead="the best excess in the first layer minus the best in the others",
            last_layer_lead="the best excess in the last layer minus the best in the others",
        ),
        **Measure.each(
            ["score", "count"],
            coverage_by_count="the share of the needles that the top head covers",
            picks_by_count="how often the top head's favourite needle is the right one",
            excess_by_count="the top head's score minus its control",
        ),
    }
    selection_tables = (SELECTION,)
    from_scratch = True
    """Whether the model's own initial weights are known, and worth comparing with."""

    def measure(self, context: Context) -> Tables:
        subject = context.subject
        examples = context.examples("evaluation")
        selection = head_scores(subject, context.examples("selection"))
        tables = {EVALUATION: head_scores(subject, examples), SELECTION: selection}
        if context.brief:
            return tables
        if self.from_scratch and context.untrained:
            with context.attempt("The initial weights' scores"):
                tables[INITIAL] = head_scores(context.untrained(), examples)
        rankings = {score: retrieval_ranking(selection, score) for score in selection["score"].unique()}
        profiled = {score: rankings[score][:most] for score, most in PROFILED.items() if score in rankings}
        tables[PROFILES] = profiles(subject, examples, profiled)
        tables[VIEWS] = _viewed_attention(context, rankings)
        return tables

    def estimate(self, tables: Tables) -> Iterator[Row]:
        selection = tables[SELECTION]
        for score, rows in with_excess(tables[EVALUATION]).groupby("score"):
            heads = {Head(*head): own.reset_index(drop=True) for head, own in rows.groupby(["layer", "head"])}
            for head, own in heads.items():
                yield measured("score", _mean(own, own["value"]), score=score, head=str(head))
            ranking = retrieval_ranking(selection, score)
            top = heads[ranking[0]]
            yield measured("top_score", _mean(top, top["value"]), score=score, detail=str(ranking[0]))
            yield from _against_controls(top, score)
            if len(initial := matching(tables.get(INITIAL, pd.DataFrame()), {"score": score})):
                yield from _against_initial(top, initial, score)
            yield from _depth(heads, ranking, rank_by_excess(selection, score), score)

    def findings(self, results: Results, group: str) -> Iterator[str]:
        score = "T_h" if wording.has_value(results.select("picks", group=group)) else "B_h"
        keys = {"group": group, "score": score}
        top = results.select("top_score", **keys)
        control = results.select("control", **keys)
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
            f"{wording.number(control)} for as much ordinary text. That does not show that the answer needs it."
        )

    def highlights(self, results: Results) -> Iterator[Block]:
        if chart := _side_by_side(results):
            yield chart

    def show(self, results: Results) -> Iterator[Block]:
        shown = ("top_score", "control", "chance", "initial_score", "coverage", "picks")
        rows = pd.concat(map(results.select, shown)).sort_values(["group", "score"], kind="stable")
        rows = rows[(rows["score"] != "U_h") | (rows["measure"] != "control")].rename(columns={"detail": "top head"})
        yield Table(
            "The top head of each score",
            charts.readable(rows, ["group", "score", "top head"]),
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
            _head_maps(results),
        )
        if len(results.table(PROFILES)):
            yield Chart(
                "heads_profile",
                self.cited("heads_profile", "Attention profiles"),
                "Each needle's share of the attention that a head pays to the needles, averaged over the inputs with "
                "the most. A flat line is broad retrieval, and a diagonal is targeted retrieval.",
                PROFILES,
                _attention_profiles(results),
            )
        if results.select("coverage_by_count")["value"].notna().sum() > 1:
            yield Chart(
                "heads_by_count",
                "The top heads, as the needles grow in number",
                "Coverage is the effective number of needles attended to, over the number there are. A head that "
                "attends to all needles alike covers them all, and picks the right one only by chance.",
                "heads_summary.csv",
                _by_count(results),
            )
        yield from _viewers(results)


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
            picks = _picks(rows)
            yield measured("picks_by_count", picks, score=score, count=count)
            # From chance, which is one in `count`, to always.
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
    """Is the best head in some layers better than the best in the others?"""
    top = heads[ranking[0]]
    last = max(heads).layer
    if last == 1:
        return

    def lead(measure: str, order: list[Head], layers: range, column: str) -> Row:
        inside = next((head for head in order if head.layer in layers), None)
        outside = next((head for head in order if head.layer not in layers), None)
        if inside is None or outside is None:
            return measured(measure, NO_DATA, score=score, detail="only one side has layers with attention")
        gap = _mean(top, heads[inside][column] - heads[outside][column])
        return measured(measure, gap, score=score, detail=f"{inside} - {outside}")

    if (top["value"] - 2 * top["chance"]).mean() > 0:
        yield lead("shallow_minus_deep", ranking, range(1, last // 2 + 1), "value")
    else:
        yield measured("shallow_minus_deep", NO_DATA, score=score, detail="no head has twice the chance score")
    yield lead("first_layer_lead", by_excess, range(1, 2), "excess")
    yield lead("last_layer_lead", by_excess, range(last, last + 1), "excess")


# The figures.


def plot_heads(scores: pd.DataFrame, score: str) -> Figure:
    """Draw a heat map of each head's mean score, white at chance. It shows itself in Jupyter.

    Args:
        scores: What `head_scores` returns.
        score: "B_h", "T_h" or "U_h".

    Returns:
        A matplotlib figure.

    >>> import toylab
    >>> run = toylab.load_run("reference/counting/thinking")
    >>> scores = toylab.head_scores(run.subject, run.task.examples("selection")[:5])
    >>> toylab.plot_heads(scores, "T_h").axes[0].get_ylabel()
    'layer'
    """
    figure, ((axes,),) = charts.grid(1, 1)
    _head_map(axes, rows_of(scores, score), score, score)
    return figure


def score_panels(results: Results, height: float) -> tuple[Figure, list[tuple[str, RunLabel, Axes]]]:
    """A panel for each score of each group's first run, laid out so that one score's panels can share a colour bar."""
    runs = results.first_runs()
    scores = [score for score in SCORES if len(results.per_run("score", score=score))]
    places = list(product(scores, runs))
    drawn = [(score, run) for score, run in places if len(results.per_run("score", score=score, run=run.name))]
    if len(drawn) <= 4:
        figure, panels = charts.wrapped_grid(len(drawn), height)
        return figure, [(*place, axes) for place, axes in zip(drawn, panels, strict=True)]
    figure, grid = charts.grid(len(runs), len(scores), height)
    at = dict(zip(places, grid.T.flat, strict=True))
    for place in at.keys() - drawn:
        at[place].set_axis_off()
    return figure, [(*place, at[place]) for place in drawn]


def _head_maps(results: Results) -> Figure:
    scores = results.table(EVALUATION)
    figure, panels = score_panels(results, height=2.3)
    for score, run, axes in panels:
        rows = matching(scores, {"run": run.name, "score": score})
        title = f"{run.group}: {score} (n = {results.per_run('score', run=run.name, score=score)['n'].max():.0f})"
        _head_map(axes, rows, score, title, rows_of(scores, score)["chance"].mean())
    return figure


def _by_count(results: Results) -> Figure:
    """The top head of each retrieval score, as the needles grow in number."""
    titles = {
        "coverage_by_count": ("Top head by B_h", "share of the needles covered"),
        "picks_by_count": ("Top head by T_h", "favourite needle is right"),
    }
    shown = {measure: rows for measure in titles if len(rows := results.select(measure))}
    figure, (panels,) = charts.grid(1, len(shown))
    for (measure, rows), axes in zip(shown.items(), panels, strict=True):
        counts = rows["count"].drop_duplicates()
        reference = "one needle only" if measure == "coverage_by_count" else "chance"
        one_in_n = pd.DataFrame({"count": counts, "group": reference, "value": 1 / counts, "low": None, "high": None})
        charts.lines(axes, pd.concat([rows, one_in_n.astype({"low": float, "high": float})]), "count")
        charts.label(axes, titles[measure][0], "needles in the input", titles[measure][1])
    return figure


def _attention_profiles(results: Results) -> Figure:
    """For each group's first run, its top head by T_h at each query if it has a trace, or else its top heads by B_h."""
    table = results.table(PROFILES)
    runs = [run for run in results.first_runs() if run.name in table["run"].unique()]
    figure, panels = charts.wrapped_grid(len(runs), height=3)
    for run, axes in zip(runs, panels, strict=True):
        rows = matching(table, {"run": run.name})
        even = 1 / rows["needle"].max()
        n = f"(n = {rows['n'].max()})"
        if len(targeted := matching(rows, {"score": "T_h"})):
            charts.heatmap(axes, targeted.pivot_table("share", "query", "needle"), top=1, quantity=SHARE, chance=even)
            charts.label(axes, f"{run.group}: {targeted['head'].iloc[0]} in the trace {n}", "needle", "item")
        else:
            shares = rows.assign(value=rows["share"], low=math.nan, high=math.nan)
            charts.lines(axes, shares, "needle", "head", share=False, chance=even)
            axes.set_ylim(0, max(3 * even, 1.1 * rows["share"].max()))
            charts.label(axes, f"{run.group}: at the answer query {n}", "needle", SHARE)
    return figure


def _head_map(axes: Axes, rows: pd.DataFrame, score: str, title: str, chance: float | None = None) -> None:
    cells = rows.pivot_table("value", "layer", "head", dropna=False)
    level = rows["chance"].mean() if chance is None else chance
    charts.heatmap(axes, cells, numbers=True, quantity=score, chance=0.0 if pd.isna(level) else level)
    charts.label(axes, title)


# Attention on a few inputs: the viewers, and the modes side by side.


def _viewed_attention(context: Context, rankings: Mapping[str, Sequence[Head]]) -> pd.DataFrame:
    """Attention on a few inputs of the first block, from its most needles to its fewest.

    `rankings` has the heads by each score, best first. If all would make the page too large, the best take turns.
    """
    examples = context.examples("evaluation")
    block = [example for example in examples if example.group == examples[0].group and _queries(example)]
    if not block:
        return pd.DataFrame()
    block.sort(key=lambda example: len(example.ends(Span.NEEDLE)), reverse=True)
    evenly_spaced = np.unique(np.linspace(0, len(block) - 1, VIEWED_EXAMPLES).astype(int))
    viewed = [block[index] for index in evenly_spaced]
    queries = [_queries(example) for example in viewed]

    weights_of_a_head = sum(len(_queries(example)) * len(example.tokens) for example in viewed)
    most_heads = max(VIEWED_WEIGHTS // weights_of_a_head, len(rankings))
    in_turn = list(dict.fromkeys(head for rank in zip(*rankings.values(), strict=True) for head in rank))
    heads = sorted(in_turn[:most_heads])
    weights = attention_rows(context.subject, viewed, queries, heads).astype(float).round(4)
    best = {score: [str(head) for head in ranking[:BEST_KEPT] if head in heads] for score, ranking in rankings.items()}
    return pd.DataFrame(
        _places(example, own)
        | {
            "tokens": context.task.spell(example.tokens),
            "heads": [str(head) for head in heads],
            "best": best,
            "weights": rows[: len(own), :, : len(example.tokens)].tolist(),
        }
        for example, own, rows in zip(viewed, queries, weights, strict=True)
    )


def _queries(example: Example) -> list[int]:
    return sorted({end for span in VIEWED_QUERIES for end in example.ends(span)})


def _places(example: Example, queries: list[int]) -> dict[str, Any]:
    needles = example.spans.get(Span.NEEDLE, ())
    return {
        "label": wording.counted(len(needles), "needle"),
        "queries": queries,
        "marked": example.positions(Span.NEEDLE),
        "first_query": opening_query(example, queries) or queries[-1],
        "needles": [[span.start, span.stop] for span in needles],
        "item_queries": example.ends(Span.ITEM_QUERY),
        "answer_queries": example.ends(Span.ANSWER_QUERY),
    }


def _viewers(results: Results) -> Iterator[Attention]:
    """A viewer for each group's first run. With a trace, it opens on the retrieval head at a trace query."""
    for run, views in _views(results):
        examples = [
            AttentionExample(
                view["label"], view["tokens"], view["queries"], _weights(view), view["marked"], view["first_query"]
            )
            for view in views
        ]
        best = views[0]["best"]
        first_head = next(iter(best.get("T_h") or best.get("B_h") or ()), None)
        yield Attention(f"Attention in {run.name}", views[0]["heads"], examples, first_head)


def _side_by_side(results: Results) -> Chart | None:
    """Each mode's attention to the needles of the first block's fullest input."""
    firsts: dict[str, tuple[RunLabel, dict[str, Any]]] = {}
    for run, views in _views(results):
        if views[0]["needles"] and (_retrieves(views[0]) or views[0]["answer_queries"]):
            firsts.setdefault(run.mode, (run, views[0]))
    if not (shown := list(firsts.values())[:MOST_MODES]):
        return None
    figure, (panels,) = charts.grid(1, len(shown), height=3.3)
    figure.set_figwidth(min(5.5 * len(shown), 11))
    for (run, view), axes in zip(shown, panels, strict=True):
        cells, title, rows = _by_item(view) if _retrieves(view) else _by_head(view)
        top = 1 if _retrieves(view) else None
        query = "the trace's query" if _retrieves(view) else "the answer query"
        charts.heatmap(axes, cells, top, numbers=True, quantity=f"weight from {query}", every_name=len(cells.T) <= 16)
        charts.label(axes, f"{run.name}: {title}", "needle, and its position", rows)
    same = len({str(_needle_names(view)) for _, view in shown}) == 1
    return Chart(
        "attention_by_mode",
        f"Where the heads look, on one input{'' if same else ' for each mode'}",
        "The input with the most needles in the first evaluation block. A diagonal is a head that reads one needle for "
        "each step of the trace, and an even row is one that reads all at once. Beside each row is its weight on all "
        "the needles together. Heads were chosen on other inputs, and by their attention alone: a head "
        "can look at the needles and yet not be needed.",
        VIEWS,
        figure,
    )


def _views(results: Results) -> Iterator[tuple[RunLabel, list[dict[str, Any]]]]:
    viewed = results.table(VIEWS)
    for run in results.first_runs():
        if "best" in viewed and len(rows := matching(viewed, {"run": run.name})):
            yield run, rows.to_dict("records")


def _weights(view: Mapping[str, Any]) -> np.ndarray:
    return np.array(view["weights"], dtype=float)


def _retrieves(view: Mapping[str, Any]) -> bool:
    """Whether the view has a trace, and a head that is scored on it."""
    return bool(view["item_queries"] and view["best"].get("T_h"))


def _by_item(view: Mapping[str, Any]) -> tuple[pd.DataFrame, str, str]:
    """The cells of a heat map, its title, and what its rows are."""
    head = view["best"]["T_h"][0]
    queries = [view["queries"].index(position) for position in view["item_queries"]]
    rows = _weights(view)[queries, view["heads"].index(head)]
    return _on_needles(view, rows, range(1, len(rows) + 1)), f"{head}, the top head by T_h", "step of the trace"


def _by_head(view: Mapping[str, Any]) -> tuple[pd.DataFrame, str, str]:
    heads = view["best"]["B_h"]
    query = view["queries"].index(view["answer_queries"][0])
    rows = _weights(view)[query, [view["heads"].index(head) for head in heads]]
    return _on_needles(view, rows, heads), "the top heads by B_h", "head, at the answer query"


def _on_needles(view: Mapping[str, Any], rows: np.ndarray, names: Sequence[object]) -> pd.DataFrame:
    masses = np.stack([rows[:, start:stop].sum(axis=1) for start, stop in view["needles"]], axis=1)
    totals = rows[:, view["marked"]].sum(axis=1)
    named = [f"{name} ({total:.0%})" for name, total in zip(names, totals, strict=True)]
    return pd.DataFrame(masses, named, _needle_names(view))


def _needle_names(view: Mapping[str, Any]) -> list[str]:
    """A needle's position, below its text if that is short and in every font."""
    names = []
    for start, stop in view["needles"]:
        text = "".join(view["tokens"][start:stop]).strip()
        is_shown = len(text) <= LONGEST_NEEDLE_NAME and text.isascii()
        names.append(f"{text if is_shown else ''}\n{start}")
    return names
