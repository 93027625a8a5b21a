"""Which law describes accuracy over count and length? Appendices C.3 and C.5.

1. Measure accuracy in each cell of the grid of counts and lengths.
2. Fit each law to all cells.
3. Test it on cells that its fit has not seen: one count or length at a time, and the long passages from the short.
"""

import math
from collections.abc import Iterator
from typing import ClassVar

import numpy as np
import pandas as pd

from toylab.methods.intervals import Estimate, r_squared, without_interval
from toylab.papers.counting.methods.laws import COUNT_LAWS, FEWEST_VALUES, Law, count_laws, length_laws
from toylab.studies.behavior import grid_outputs
from toylab.study import (
    Block,
    Chart,
    Context,
    Measure,
    NotMeasurable,
    Results,
    Row,
    Study,
    Table,
    Tables,
    charts,
    estimates,
    matching,
    stack,
)

ROWS = "laws.csv"
KEYS = ["law", "test"]
LONGEST_SHORT = 20_000
"""The paper predicts its longer passages from those of up to so many tokens."""


class Laws(Study):
    name = "laws"
    title = "Laws of count and length"
    tasks = ("needles",)
    measures: ClassVar = Measure.each(KEYS, r_squared="R squared", rmse_points="root mean square error, in points")

    def measure(self, context: Context) -> Tables:
        cells = _accuracy_by_cell(context)
        counts, lengths, observed = cells[["count", "length", "observed"]].to_numpy(float).T
        laws_over = {"count": count_laws(counts, lengths)}
        with context.attempt("Eq. 4"):
            if cells["length"].nunique() < FEWEST_VALUES:
                raise NotMeasurable(f"It needs at least {FEWEST_VALUES} task.lengths.")
            laws_over["length"] = length_laws(counts, lengths)

        predictions = []
        parameters = []
        for label, laws in laws_over.items():
            for name, law in laws.items():
                fitted = law.fit(observed)
                parameters.append(pd.DataFrame({"law": name, "parameter": law.parameters, "fitted": fitted}))
                predictions.append(cells.assign(law=name, test="fit", predicted=law.accuracy(fitted)))
                left_out = law.left_out(observed, folds=cells[label].to_numpy())
                predictions.append(cells.assign(law=name, test=f"leave one {label} out", predicted=left_out))
                if label == "length":
                    predictions.append(_long_from_short(law, cells).assign(law=name, test="long from short"))
        return {ROWS: stack(predictions), "laws_parameters.csv": stack(parameters)}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        columns = ("observed", "predicted")
        # A law's cells share their seeds, so they are one block, which gives no interval.
        yield from estimates(tables[ROWS], {"r_squared": columns}, r_squared, by=KEYS, blocks="law")
        yield from estimates(tables[ROWS], {"rmse_points": columns}, _rmse_points, by=KEYS, blocks=None)

    def show(self, results: Results) -> Iterator[Block]:
        scores = results.pooled.pivot_table("value", ["group", "test", "law"], "measure", sort=False)
        cells = results.select("rmse_points").set_index(["group", "test", "law"])["n"]
        words = {name: str(measure) for name, measure in self.measures.items()}
        shown = scores.map("{:.3f}".format, na_action="ignore").rename(columns=words)
        yield Table(
            "How well each law predicts (the paper's Tables 2 and 3)",
            shown.assign(n=cells.astype(str)).reset_index(),
            "laws_summary.csv",
            "Scalar noise is Eq. 2, step success Eq. 3, and the rest Eq. 4. Compare laws by the tests that leave "
            "cells out. As in the paper there are no intervals, because the cells share their seeds.",
        )

        runs = results.first_runs()
        figure, panels = charts.grid(len(runs), len(COUNT_LAWS))
        for run, row in zip(runs, panels, strict=True):
            for law, axes in zip(COUNT_LAWS, row, strict=True):
                fit = matching(results.table(ROWS), {"run": run.name, "law": law, "test": "fit"})
                charts.points_and_curves(axes, fit, "count", "length")
                charts.label(axes, f"{run.group}: {law}", "count", "accuracy")
        yield Chart(
            "laws",
            "Fits over the count (the paper's Figure 9)",
            "Points are measured accuracies and lines are the fitted law, in one colour for each length.",
            ROWS,
            figure,
        )


def _accuracy_by_cell(context: Context) -> pd.DataFrame:
    if not context.task.grid_decoding:
        raise NotMeasurable("It needs a task with a grid of counts and lengths.")
    cells = grid_outputs(context).groupby(["length", "count"])["correct"].mean().reset_index(name="observed")
    if cells["count"].nunique() < FEWEST_VALUES:
        raise NotMeasurable(f"It needs at least {FEWEST_VALUES} task.counts.")
    if cells["observed"].nunique() == 1:
        raise NotMeasurable(f"Accuracy is {cells['observed'].iloc[0]:.0%} in every cell, which any law fits.")
    return cells


def _long_from_short(law: Law, cells: pd.DataFrame) -> pd.DataFrame:
    """The long passages' cells, as a fit to the short ones predicts them."""
    lengths = np.sort(cells["length"].unique())
    fits_papers_split = lengths[1] <= LONGEST_SHORT < lengths[-1]
    longest_short = LONGEST_SHORT if fits_papers_split else np.median(lengths)
    is_short = (cells["length"] <= longest_short).to_numpy()
    fitted = law.fit(cells["observed"].to_numpy(), used=is_short)
    return cells.assign(predicted=law.accuracy(fitted))[~is_short]


def _rmse_points(observed: pd.Series, predicted: pd.Series) -> Estimate:
    return without_interval(100 * math.sqrt(((observed - predicted) ** 2).mean()), len(observed))
