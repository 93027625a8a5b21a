"""The transplant study's figures."""

from collections.abc import Callable, Iterator

import pandas as pd

from toylab.papers.counting.studies.transplant.answer import ADJACENT, SAME
from toylab.study import Block, Chart, Results, charts
from toylab.study.results import without_copy

PAIRS = ("all pairs", "same character")
FOLLOWS = "goes on from the source"


def show_transplants(results: Results, cited: Callable[[str, str], str]) -> Iterator[Block]:
    if groups := results.groups_with("follows_source"):
        yield _counter(results, groups, cited("transplant_counter", "Counter-state transplants"))
        yield _directions(results, groups, cited("transplant_directions", "Forward and backward transplants"))
    if groups := results.groups_with("agreement"):
        yield _answer(results, groups, cited("transplant_answer", "Answer-state transplants"))


def _counter(results: Results, groups: list[str], title: str) -> Chart:
    kinds = [pairs for pairs in PAIRS if results.groups_with("follows_source", pairs=pairs)]
    figure, panels = charts.grid(len(groups), len(kinds) + 1, height=2.5)
    for group, (*row, by_layer) in zip(groups, panels, strict=True):
        for pairs, axes in zip(kinds, row, strict=True):
            rows = results.select("follows_source", group=group, pairs=pairs, scope="item")
            rows = without_copy(rows, "condition", "clean", of="self")
            charts.lines(axes, rows, "horizon", "condition")
            layers = "".join(f", {layer}" for layer in rows["detail"].dropna().unique())
            charts.label(axes, f"{group}: {pairs}{layers}", "items generated", FOLLOWS)
        charts.lines(by_layer, results.select("logit_shift", group=group), "layer", "pairs", share=False)
        charts.label(by_layer, f"{group}: on the selection split", "layer", "logit shift to the source")
    return Chart(
        "transplant_counter",
        title,
        "How often the trace goes on from the source item, where that differs from going on as before. A transplant "
        "moves content and progress together. Where both items are the same character, only progress moves. The last "
        "panel, from which the layer is chosen, shows whether another layer would do more.",
        "transplant_summary.csv",
        figure,
    )


def _directions(results: Results, groups: list[str], title: str) -> Chart:
    figure, panels = charts.grid(len(groups), 2, height=2.5)
    for group, (first, later) in zip(groups, panels, strict=True):
        rows = results.select("follows_source_by_direction", group=group)
        if len(rows):
            rows = rows[rows["condition"] != "clean"]
            several = rows["scope"].nunique() > 1
            rows = rows.assign(patch=rows["direction"] + ", " + rows["scope"] if several else rows["direction"])
        charts.bars(first, rows, "patch", "condition")
        charts.label(first, f"{group}: the next item", "transplant", FOLLOWS)
        charts.lines(later, results.select("keeps_following", group=group).dropna(subset="low"), "step", "direction")
        charts.label(later, f"{group}: given that all steps before did", "step after the transplant", FOLLOWS)
    return Chart(
        "transplant_directions",
        title,
        "A forward transplant skips a needle, and a backward one repeats a needle. On the right are the transplants "
        "that have followed the source so far, at the steps where the source and the target would differ, for as long "
        "as enough are left for an interval.",
        "transplant_summary.csv",
        figure,
    )


def _answer(results: Results, groups: list[str], title: str) -> Chart:
    far = bool(results.groups_with("match_apart"))
    figure, panels = charts.grid(len(groups), 1 + far, height=2.5)
    for group, row in zip(groups, panels, strict=True):
        rows = without_copy(results.select("agreement", group=group, donor=ADJACENT), "scope", "cumulative", of="state")
        control = results.select("agreement", group=group, donor=SAME, scope="state").assign(scope="control")
        charts.lines(row[0], pd.concat([rows, control]), "layer", "scope")
        charts.label(row[0], f"{group}: adjacent counts", "layer", "agreement with the source")
        if far:
            rows = results.select("match_apart", group=group)
            names = [f"{apart:g} apart, {scope}" for apart, scope in zip(rows["apart"], rows["scope"], strict=True)]
            charts.lines(row[1], rows.assign(patch=names), "layer", "patch")
            charts.label(row[1], f"{group}: distant counts", "layer", "gives the source's count")
    return Chart(
        "transplant_answer",
        title,
        "How often the target takes on the source's answer, teacher-forced. The last layer is trivial, as its state "
        "goes straight to the output; so is, for a one-token answer, any patch from a layer on. Copying all layers so "
        "far (cumulative) is drawn only where it differs from copying the last of them (state). Attention only shows "
        "which block brings the answer in. The control is a state of the target's own count.",
        "transplant_summary.csv",
        figure,
    )
