"""Learning curves, from what training logged."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd

from toylab.errors import NotMeasurable, UserError
from toylab.methods.intervals import Estimate, wilson
from toylab.report import Block, Chart
from toylab.studies import charts
from toylab.studies.results import Results, Tables
from toylab.studies.study import Context, Row, Study, measured

SHARES = ("accuracy", "exact_trace")
LOSSES = {
    "teacher_forced/train_loss": "training region",
    "teacher_forced/validation_loss": "validation region",
}


class Learning(Study):
    name = "learning"
    title = "Learning curves"

    def measure(self, context: Context) -> Tables:
        try:
            rows = pd.DataFrame(context.history())
        except UserError as error:
            raise NotMeasurable(str(error)) from None
        if "accuracy" not in rows:
            raise NotMeasurable("There is no record of this model's training.")
        return {"learning.csv": rows.dropna(subset="accuracy").filter(["step", "evaluated", *SHARES, *LOSSES])}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        for row in tables["learning.csv"].to_dict("records"):
            trials = np.arange(row["evaluated"])
            for measure in SHARES:
                if measure in row:
                    yield measured(measure, wilson(trials < round(row[measure] * len(trials))), step=row["step"])
            for column, region in LOSSES.items():
                loss = Estimate(row[column], math.nan, math.nan, 1)
                yield measured("teacher_forced_loss", loss, step=row["step"], region=region)

    def show(self, results: Results) -> Iterator[Block]:
        figure, ((accuracy, exact, loss),) = charts.grid(1, 3)
        charts.lines(accuracy, results.select("accuracy"), "step")
        charts.label(accuracy, "Free-running accuracy", "step")
        charts.lines(exact, results.select("exact_trace"), "step")
        charts.label(exact, "Exact traces", "step")
        losses = results.select("teacher_forced_loss")
        charts.lines(loss, losses.assign(curve=losses["group"] + ", " + losses["region"]), "step", "curve", share=False)
        charts.label(loss, "Teacher-forced loss on the full sequence", "step", "nats a token")
        yield Chart(
            "learning",
            "Training (the paper's Figures 6A, 34A and 34B)",
            "A gap between the regions' losses would mean overfitting. That loss covers the prompt too, so it "
            "may rise once only the output is trained; it has an interval only across seeds.",
            "learning_summary.csv",
            figure,
        )
