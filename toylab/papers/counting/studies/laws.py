"""Which law describes accuracy over count and length? Appendices C.3 and C.5."""

import math
from collections.abc import Iterator
from typing import ClassVar

import numpy as np
import pandas as pd

from toylab.methods.intervals import Estimate, r_squared
from toylab.methods.laws import Law, count_laws, length_laws
from toylab.studies.behavior import grid_outputs
from toylab.study import (
    Block,
    Chart,
    Context,
    NotMeasurable,
    Results,
    Row,
    Study,
    Table,
    Tables,
    charts,
    matching,
    measured,
    stack,
)

LONGEST_SHORT = 20_000
FEWEST_VALUES = 3


class Laws(Study):
    name = "laws"
    title = "Laws of count and length"
    tasks = ("needles",)
    measures: ClassVar = {"r_squared": "R squared", "rmse_points": "root mean square error, in points"}

    def measure(self, context: Context) -> Tables:
        if not context.task.grid_decoding:
            raise NotMeasurable("It needs a task with a grid of counts and lengths.")
        outputs = grid_outputs(context)
        cells = outputs.groupby(["length", "count"])["correct"].mean().rename("observed").reset_index()
        if cells["count"].nunique() < FEWEST_VALUES:
            raise NotMeasurable(f"It needs at least {FEWEST_VALUES} task.counts.")
        if cells["observed"].nunique() == 1:
            raise NotMeasurable(f"Accuracy is {cells['observed'].iloc[0]:.0%} in every cell, which any law fits.")
        counts, lengths = cells[["count", "length"]].to_numpy(float).T
        laws = dict.fromkeys(["count"], count_laws(counts, lengths))
        with context.attempt("Eq. 4"):
            if cells["length"].nunique() < FEWEST_VALUES:
                raise NotMeasurable(f"It needs at least {FEWEST_VALUES} task.lengths.")
            laws["length"] = length_laws(counts, lengths)

        predictions, parameters = [], []
        for over, named in laws.items():
            for name, law in named.items():
                fitted = law.fit(cells["observed"].to_numpy(), np.ones(len(cells), dtype=bool))
                parameters.append(pd.DataFrame({"law": name, "parameter": law.parameters, "fitted": fitted}))
                predictions.append(cells.assign(law=name, test="fit", predicted=law.accuracy(fitted)))
                predictions += [rows.assign(law=name) for rows in _validations(law, cells, over)]
        return {"laws.csv": stack(predictions), "laws_parameters.csv": stack(parameters)}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        for (law, test), rows in tables["laws.csv"].groupby(["law", "test"], sort=False):
            # Cells share their seeds, so they are one group, which gives no interval.
            yield measured("r_squared", r_squared(rows["observed"], rows["predicted"], rows["law"]), law=law, test=test)
            error = 100 * math.sqrt(((rows["observed"] - rows["predicted"]) ** 2).mean())
            yield measured("rmse_points", Estimate(error, math.nan, math.nan, len(rows)), law=law, test=test)

    def show(self, results: Results) -> Iterator[Block]:
        scores = results.pooled.pivot_table("value", ["group", "test", "law"], "measure", sort=False)
        cells = results.select("rmse_points").set_index(["group", "test", "law"])["n"]
        shown = scores.map("{:.3f}".format, na_action="ignore").rename(columns=self.measures)
        yield Table(
            "How well each law predicts (the paper's Tables 2 and 3)",
            shown.assign(n=cells.astype(str)).reset_index(),
            "laws_summary.csv",
            "Scalar noise is Eq. 2, step success Eq. 3, and the rest Eq. 4. Compare laws by the tests that leave "
            "cells out. As in the paper there are no intervals, because the cells share their seeds.",
        )
        names, runs = ("scalar noise", "step success"), results.first_runs()
        figure, panels = charts.grid(len(runs), len(names))
        for run, row in zip(runs, panels, strict=True):
            for law, axes in zip(names, row, strict=True):
                rows = matching(results.table("laws.csv"), {"run": run.name, "law": law, "test": "fit"})
                charts.points_and_curves(axes, rows, "count", "length")
                charts.label(axes, f"{run.group}: {law}", "count", "accuracy")
        yield Chart(
            "laws",
            "Fits over the count (the paper's Figure 9)",
            "Points are measured accuracies and lines are the fitted law, in one colour for each length.",
            "laws.csv",
            figure,
        )


def _validations(law: Law, cells: pd.DataFrame, over: str) -> Iterator[pd.DataFrame]:
    observed = cells["observed"].to_numpy()
    yield cells.assign(test=f"leave one {over} out", predicted=law.left_out(observed, cells[over].to_numpy()))
    if over == "length":
        lengths = np.sort(cells["length"].unique())
        edge = LONGEST_SHORT if lengths[1] <= LONGEST_SHORT < lengths[-1] else np.median(lengths)
        short = (cells["length"] <= edge).to_numpy()
        yield cells.assign(test="long from short", predicted=law.accuracy(law.fit(observed, short)))[~short]
