"""Attention on a few inputs, stored for the report: its viewers, and the modes side by side."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from toylab.methods.attention import attention_rows
from toylab.report import Attention, AttentionExample
from toylab.study import Chart, Context, Results, charts, matching
from toylab.study.results import RunLabel
from toylab.study.views import opening_query
from toylab.subject import Head
from toylab.tasks.example import Example
from toylab.tasks.spans import Span

FILE = "heads_attention.jsonl"
VIEWED_EXAMPLES = 3
VIEWED_WEIGHTS = 1_000_000
QUERIES = (Span.ITEM_QUERY, Span.ITEM, Span.ANSWER_QUERY)
BROAD_HEADS = 4
MOST_MODES = 4
LONGEST_NAME = 8


def viewed_attention(context: Context, rankings: Mapping[str, Sequence[Head]]) -> pd.DataFrame:
    """Attention on a few inputs of the first block, from its most needles to its fewest.

    `rankings` has the heads by each score, best first. If all would make the page too large, the best take turns.
    """
    examples = context.examples("evaluation")
    block = [e for e in examples if e.group == examples[0].group and any(map(e.ends, QUERIES))]
    if not block:
        return pd.DataFrame()
    block.sort(key=lambda example: -len(example.ends(Span.NEEDLE)))
    viewed = [block[index] for index in np.unique(np.linspace(0, len(block) - 1, VIEWED_EXAMPLES).astype(int))]
    queries = [sorted({end for span in QUERIES for end in example.ends(span)}) for example in viewed]
    room = VIEWED_WEIGHTS // sum(len(ends) * len(e.tokens) for ends, e in zip(queries, viewed, strict=True))
    in_turn = list(dict.fromkeys(head for rank in zip(*rankings.values(), strict=True) for head in rank))
    heads = sorted(in_turn[: max(room, len(rankings))])
    weights = attention_rows(context.subject, viewed, queries, heads).astype(float).round(4)
    best = {
        score: [str(head) for head in ranking[:BROAD_HEADS] if head in heads] for score, ranking in rankings.items()
    }
    return pd.DataFrame(
        _places(example, asked)
        | {
            "tokens": context.task.spell(example.tokens),
            "heads": [str(head) for head in heads],
            "best": best,
            "weights": rows[: len(asked), :, : len(example.tokens)].tolist(),
        }
        for example, asked, rows in zip(viewed, queries, weights, strict=True)
    )


def _places(example: Example, queries: list[int]) -> dict[str, Any]:
    needles = example.spans.get(Span.NEEDLE, ())
    return {
        "label": f"{len(needles)} needle{'s' * (len(needles) != 1)}",
        "queries": queries,
        "marked": example.positions(Span.NEEDLE),
        "first_query": opening_query(example, queries) or queries[-1],
        "needles": [[span.start, span.stop] for span in needles],
        "item_queries": example.ends(Span.ITEM_QUERY),
        "answer_queries": example.ends(Span.ANSWER_QUERY),
    }


def viewers(results: Results) -> Iterator[Attention]:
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


def side_by_side(results: Results) -> Chart | None:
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
        top, query = (1, "the trace's query") if _retrieves(view) else (None, "the answer query")
        charts.heatmap(axes, cells, top, numbers=True, quantity=f"weight from {query}", every_name=len(cells.T) <= 16)
        charts.label(axes, f"{run.name}: {title}", "needle, and its position", rows)
    same = len({str(_needle_names(view)) for _, view in shown}) == 1
    return Chart(
        "attention_by_mode",
        f"Where the heads look, on one input{'' if same else ' for each mode'}",
        "The input with the most needles in the first evaluation block. A diagonal is a head that reads one needle for "
        "each step of the trace, and an even row is one that reads all at once. Beside each row is its weight on all "
        "the needles together. Heads were chosen on other inputs.",
        FILE,
        figure,
    )


def _views(results: Results) -> Iterator[tuple[RunLabel, list[dict[str, Any]]]]:
    viewed = results.table(FILE)
    for run in results.first_runs():
        if "best" in viewed and len(rows := matching(viewed, {"run": run.name})):
            yield run, rows.to_dict("records")


def _weights(view: Mapping[str, Any]) -> np.ndarray:
    return np.array(view["weights"], dtype=float)


def _retrieves(view: Mapping[str, Any]) -> bool:
    return bool(view["item_queries"] and view["best"].get("T_h"))


def _by_item(view: Mapping[str, Any]) -> tuple[pd.DataFrame, str, str]:
    head = view["best"]["T_h"][0]
    queries = [view["queries"].index(position) for position in view["item_queries"]]
    rows = _weights(view)[queries, view["heads"].index(head)]
    return _on_needles(view, rows, range(1, len(rows) + 1)), f"{head}, the top head by T_h", "step of the trace"


def _by_head(view: Mapping[str, Any]) -> tuple[pd.DataFrame, str, str]:
    heads = view["best"]["B_h"]
    rows = _weights(view)[view["queries"].index(view["answer_queries"][0]), list(map(view["heads"].index, heads))]
    return _on_needles(view, rows, heads), "the top heads by B_h", "head, at the answer query"


def _on_needles(view: Mapping[str, Any], rows: np.ndarray, names: Sequence[object]) -> pd.DataFrame:
    masses = np.stack([rows[:, start:stop].sum(axis=1) for start, stop in view["needles"]], axis=1)
    totals = rows[:, view["marked"]].sum(axis=1)
    named = [f"{name} ({total:.0%})" for name, total in zip(names, totals, strict=True)]
    return pd.DataFrame(masses, named, _needle_names(view))


def _needle_names(view: Mapping[str, Any]) -> list[str]:
    """A needle's position, below its text if that is short and in every font."""
    texts = [("".join(view["tokens"][start:stop]).strip(), start) for start, stop in view["needles"]]
    return [f"{text if len(text) <= LONGEST_NAME and text.isascii() else ''}\n{start}" for text, start in texts]
