"""Where do the heads look? Broad, targeted and successor-like attention: Eq. 8, 9 and 11."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from toylab.methods.attention import Broad, HeadScore, Paired, attention_rows, score_heads
from toylab.methods.intervals import NO_DATA, bootstrap_mean
from toylab.report import Attention, AttentionExample, Block, Chart, Table
from toylab.studies import charts
from toylab.studies.claims import Claim, Quantity
from toylab.studies.results import Results, Tables, matching
from toylab.studies.study import Context, Row, Study, identify, measured, stack
from toylab.subject import Condition, Head, Subject
from toylab.tasks.example import Example

SCORES: dict[str, HeadScore] = {
    "B_h": Broad("answer_query", "needle"),
    "T_h": Paired("item_query", "item_source"),
    "U_h": Paired("item", "item_query"),
}
VIEWED_EXAMPLES = 3
VIEWED_WEIGHTS = 1_000_000


def head_scores(subject: Subject, examples: Sequence[Example], edits: Condition = ()) -> pd.DataFrame:
    """B_h, and with a trace T_h and U_h, teacher-forced: a row for each score, example and head."""
    scores = {name: score for name, score in SCORES.items() if any(e.spans.get(score.query) for e in examples)}
    layers, heads = np.tile(np.array(subject.heads).T, len(examples))
    who = identify(examples)
    who = who.loc[who.index.repeat(len(subject.heads))]
    return stack(
        [
            who.assign(
                score=name,
                layer=layers,
                head=heads,
                value=s.values.ravel(),
                chance=s.chance.repeat(len(subject.heads)),
            )
            for name, s in score_heads(subject, examples, scores, edits).items()
        ]
    )


def rank_heads(scores: pd.DataFrame, score: str) -> list[Head]:
    """All heads by their mean score, best first; ties go to the earlier head."""
    means = _of(scores, score).groupby(["layer", "head"])["value"].mean()
    return [Head(int(layer), int(head)) for layer, head in means.sort_values(ascending=False, kind="stable").index]


def plot_heads(scores: pd.DataFrame, score: str) -> Figure:
    """A heat map of each head's mean score."""
    figure, ((axes,),) = charts.grid(1, 1)
    _draw(axes, _of(scores, score), score)
    return figure


def _of(scores: pd.DataFrame, score: str) -> pd.DataFrame:
    if score not in set(scores["score"]):
        raise ValueError(f"There is no score {score} here, only {', '.join(scores['score'].unique())}.")
    return scores[scores["score"] == score]


def _draw(axes: Axes, rows: pd.DataFrame, title: str) -> None:
    cells = rows.pivot_table("value", "layer", "head").rename(index="L{}".format, columns="H{}".format)
    charts.heatmap(axes, cells, numbers=True)
    charts.label(axes, f"{title} (chance {rows['chance'].mean():.3f})")


class Heads(Study):
    name = "heads"
    title = "Attention heads"
    spans = ("needle", "answer_query")
    teacher_forced = True
    claims = (
        Claim(
            "Non-thinking develops broad retrieval",
            "Figure 35A",
            Quantity("nonthinking", "over_twice_chance", score="B_h"),
            above=0,
        ),
        Claim(
            "Broad retrieval is shallow",
            "first layer",
            Quantity("nonthinking", "shallow_minus_deep", score="B_h"),
            above=0,
        ),
        Claim(
            "Thinking develops targeted retrieval",
            "Figure 35B",
            Quantity("thinking", "top_score", score="T_h"),
            above=0.3,
        ),
        Claim(
            "Targeted retrieval is deep",
            "last layer",
            Quantity("thinking", "shallow_minus_deep", score="T_h"),
            below=0,
        ),
        Claim(
            "Thinking develops successor-like attention",
            "Figure 41D",
            Quantity("thinking", "top_score", score="U_h"),
            above=0.3,
        ),
    )

    def measure(self, context: Context) -> Tables:
        tables = {
            "heads.csv": head_scores(context.subject, context.examples("evaluation")),
            "heads_selection.csv": head_scores(context.subject, context.examples("selection")),
        }
        if not context.brief:
            tables["heads_attention.jsonl"] = self._viewed(context, tables["heads_selection.csv"])
        return tables

    def _viewed(self, context: Context, scores: pd.DataFrame) -> pd.DataFrame:
        """Attention on a few inputs of the first block, from its smallest count to its largest.

        If all heads would make the page too large, the best of each score take turns.
        """
        examples = context.examples("evaluation")
        block = [example for example in examples if example.group == examples[0].group]
        viewed = [block[index] for index in np.unique(np.linspace(0, len(block) - 1, VIEWED_EXAMPLES).astype(int))]
        queries = [sorted({end for score in SCORES.values() for end in e.ends(score.query)}) for e in viewed]
        room = VIEWED_WEIGHTS // sum(len(ends) * len(e.tokens) for ends, e in zip(queries, viewed, strict=True))
        rankings = [rank_heads(scores, score) for score in scores["score"].unique()]
        in_turn = list(dict.fromkeys(head for rank in zip(*rankings, strict=True) for head in rank))
        heads = sorted(in_turn[: max(room, len(rankings))])
        weights = attention_rows(context.subject, viewed, queries, heads).astype(float).round(4)
        return pd.DataFrame(
            {
                "label": f"{len(example.spans['needle'])} needles",
                "tokens": context.task.spell(example.tokens),
                "queries": asked,
                "marked": example.positions("needle"),
                "heads": [str(head) for head in heads],
                "weights": rows[: len(asked), :, : len(example.tokens)].tolist(),
            }
            for example, asked, rows in zip(viewed, queries, weights, strict=True)
        )

    def estimate(self, tables: Tables) -> Iterator[Row]:
        for score, rows in tables["heads.csv"].groupby("score"):
            wide = rows.pivot(index=["block", "input"], columns=["layer", "head"], values="value")
            chance, blocks = (
                rows.groupby(["block", "input"])["chance"].first(),
                wide.index.get_level_values("block"),
            )
            for head in wide:
                yield measured("score", bootstrap_mean(wide[head], blocks), score=score, head=str(Head(*head)))
            ranking = rank_heads(tables["heads_selection.csv"], score)
            top = ranking[0]
            yield measured("top_score", bootstrap_mean(wide[top], blocks), score=score, detail=str(top))
            yield measured("chance", bootstrap_mean(chance, blocks), score=score)
            yield measured("over_twice_chance", excess := bootstrap_mean(wide[top] - 2 * chance, blocks), score=score)
            if not excess.value > 0:
                yield measured("shallow_minus_deep", NO_DATA, score=score, detail="no head has twice the chance score")
            elif (half := max(ranking).layer // 2) > 0:
                shallow, deep = (next(h for h in ranking if (h.layer <= half) == early) for early in (True, False))
                gap = bootstrap_mean(wide[shallow] - wide[deep], blocks)
                yield measured("shallow_minus_deep", gap, score=score, detail=f"{shallow} - {deep}")

    def show(self, results: Results) -> Iterator[Block]:
        tops = pd.concat([results.select("top_score"), results.select("chance")]).sort_values(
            ["group", "score"], kind="stable"
        )
        yield Table(
            "The top head of each score",
            charts.readable(tops, ["group", "score", "measure", "detail"]),
            "heads_summary.csv",
            "Heads are chosen on the selection split, for each run. Chance is a head that attends evenly.",
        )
        scores, runs = results.table("heads.csv"), results.first_runs()
        figure, panels = charts.grid(len(runs), len(SCORES), height=2.2)
        for run, row in zip(runs, panels, strict=True):
            for score, axes in zip(SCORES, row, strict=True):
                if len(rows := matching(scores, {"run": run.name, "score": score})):
                    _draw(axes, rows, f"{score}, {run.name}")
                else:
                    axes.set_axis_off()
        yield Chart(
            "heads",
            "Scores of every head (the paper's Figure 35)",
            "B_h is attention spread over all needles from the answer query, T_h attention from the k-th trace "
            "query to the k-th needle, and U_h attention from an item back to its query. Heads differ between "
            "seeds, so each group's first run is shown; the table has every run's heads, with intervals.",
            "heads_by_run.csv",
            figure,
        )
        viewed = results.table("heads_attention.jsonl")
        for run in runs:
            if (rows := matching(viewed, {"run": run.name})).empty:
                continue
            examples = [
                AttentionExample(row.label, row.tokens, row.queries, np.array(row.weights, dtype=float), row.marked)
                for row in rows.itertuples()
            ]
            top = results.per_run("top_score", run=run.name).set_index("score")["detail"]
            yield Attention(f"Attention in {run.name}", rows["heads"].iloc[0], examples, top.get("T_h", top["B_h"]))
