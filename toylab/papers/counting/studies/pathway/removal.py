"""Consolidate: does the answer need the count's subspace, more than another of the same size? Appendix D.3."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np
import pandas as pd

from toylab.methods.intervals import NO_DATA, bootstrap_mean, proportion
from toylab.methods.significance import holm, mean_is_zero
from toylab.papers.counting.studies.pathway.common import PathwayStudy, answer_subspaces, counts
from toylab.study import (
    Block,
    Chart,
    Context,
    NotMeasurable,
    Results,
    Row,
    Table,
    Tables,
    charts,
    measured,
    outcomes,
    stack,
)
from toylab.tasks.spans import Span

POPULATIONS = ("all", "correct")


class Removal(PathwayStudy):
    name = "removal"
    title = "Removing the count subspace"
    measures: ClassVar = {
        "excess_error": "the error without the count's subspace minus without an orthogonal one",
        "invalid": "the share of invalid outputs",
        "late_excess_error": "the error without the count's subspace minus without an orthogonal one, in late layers",
        "late_invalid": "the share of invalid outputs without the count's subspace, in late layers",
    }

    def measure(self, context: Context) -> Tables:
        asked, known = self.asked(context), counts(context)
        asked = [example for example in asked if example.labels["count"] > known[0]]
        subspaces = answer_subspaces(context, context.swept_layers())
        cases = [(layer, aligned) for layer in subspaces for aligned in (True, False)]
        conditions = [[subspaces[layer].removal("resid_post", Span.ANSWER_QUERY, layer, a)] for layer, a in cases]
        clean, *frames = outcomes.answers(context, asked, [[], *conditions])
        if not clean["valid"].any():
            raise NotMeasurable("None of the model's clean answers is a number.")
        rows = stack(
            [
                frame.assign(
                    layer=layer, removed="aligned" if aligned else "orthogonal", clean_correct=clean["correct"]
                )
                for frame, (layer, aligned) in zip(frames, cases, strict=True)
            ]
        )
        # As in the paper, an output that is no number is as far off as the largest count.
        distance = (rows["prediction"] - rows["count"]).abs().fillna(known[-1]).astype(float)
        rows["error"] = distance / rows["count"]
        return {"removal.csv": rows, "removal_tests.csv": stack(list(_tests(rows)))}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        for inputs, excess in _excess(tables["removal.csv"]):
            for layer in excess:
                blocks = excess.index.get_level_values("block")
                yield measured("excess_error", bootstrap_mean(excess[layer], blocks), inputs=inputs, layer=layer)
        for (layer, removed), rows in tables["removal.csv"].groupby(["layer", "removed"]):
            yield measured("invalid", proportion(~rows["valid"], rows["block"]), layer=layer, removed=removed)
        yield from _late_estimates(tables["removal.csv"])

    def show(self, results: Results) -> Iterator[Block]:
        groups = results.groups_with("excess_error")
        figure, panels = charts.grid(len(groups), 1)
        for group, (axes,) in zip(groups, panels, strict=True):
            rows = results.select("excess_error", group=group)
            charts.lines(axes, rows.assign(inputs=rows["inputs"] + " inputs"), "layer", "inputs", share=False)
            charts.label(axes, group, "layer", "excess error, over the count")
        yield Chart(
            "removal",
            "Removal at the answer query (the paper's Figure 19B)",
            "The error when the three leading directions of the counts' means are removed, less that when as much "
            "is removed along orthogonal directions. Above zero, the answer uses that subspace.",
            "removal_summary.csv",
            figure,
        )
        tests = results.table("removal_tests.csv")
        shown = [
            {"run": run, "inputs": inputs, "layers": _surviving(rows), "n": f"{rows['n'].max()} blocks"}
            for (run, inputs), rows in tests.groupby(["run", "inputs"], sort=False)
        ]
        yield Table(
            "Layers whose excess error survives Holm's correction",
            pd.DataFrame(shown),
            "removal_tests.csv",
            "Two-sided t tests over the blocks' means, corrected across layers, at 5%.",
        )


def _late_estimates(rows: pd.DataFrame) -> Iterator[Row]:
    """Averages over the later half of the layers that were tried, so that none is picked for its effect."""
    layers = np.sort(rows["layer"].unique())
    late = rows[rows["layer"].isin(layers[len(layers) // 2 :])]
    aligned, clean = late[late["removed"] == "aligned"], rows.drop_duplicates("input")
    yield measured("late_invalid", proportion(~aligned["valid"], aligned["block"]))
    if not outcomes.beats_chance(clean.assign(correct=clean["clean_correct"])):
        yield measured("late_excess_error", NO_DATA, detail=outcomes.AT_CHANCE)
        return
    excess = next(_excess(late))[1].mean(axis=1)
    yield measured("late_excess_error", bootstrap_mean(excess, excess.index.get_level_values("block")))


def _excess(rows: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """For each population with any input, a row for each input and a column for each layer."""
    for inputs, kept in zip(POPULATIONS, (rows, rows[rows["clean_correct"]]), strict=True):
        if len(kept):
            errors = kept.pivot(index=["block", "input"], columns=["removed", "layer"], values="error")
            yield inputs, errors["aligned"] - errors["orthogonal"]


def _tests(rows: pd.DataFrame) -> Iterator[pd.DataFrame]:
    for inputs, excess in _excess(rows):
        means = excess.groupby("block").mean()
        p = [mean_is_zero(means[layer]) for layer in means]
        columns = {"layer": means.columns, "excess_error": means.mean().to_numpy(), "p": p, "p_holm": holm(p)}
        yield pd.DataFrame({"inputs": inputs, **columns, "n": len(means)})


def _surviving(tests: pd.DataFrame) -> str | None:
    if tests["p_holm"].isna().all():
        return None
    layers = tests.loc[(tests["p_holm"] < 0.05) & (tests["excess_error"] > 0), "layer"]
    return " ".join(f"L{layer}" for layer in layers) or "none"
