"""Who counts better, and how does accuracy fall with the count and with the length? Section 2.

It adds to the common `behavior` study. A report of several pretrained models also gets their median accuracy in each
cell of count and length, and the laws of Eq. 2 and 3 fitted to it: Figures 1 and 8.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
import pandas as pd

from toylab.methods.intervals import difference, exactly, r_squared
from toylab.papers.counting.methods.findings import MARGIN, nonthinking, thinking
from toylab.papers.counting.methods.laws import COUNT_LAWS, FEWEST_VALUES, count_laws
from toylab.studies.behavior import Behavior
from toylab.study import Block, Chart, Claim, Results, Row, Rule, Table, Tables, charts, measured, stack

MEDIANS = "across_models.csv"
HELD_OUT = "count held out"

THINKING_COUNTS = Rule("Thinking beats a constant answer", thinking("over_constant"), above=0)
BETTER = Claim(
    "Thinking counts better than Non-thinking",
    thinking("accuracy"),
    minus=nonthinking("accuracy"),
    above=0,
    margin=MARGIN,
    also=[THINKING_COUNTS],
    id="thinking_is_better",
    phrase="Thinking's lead in accuracy",
    main=True,
    paper="0.74 (95% against 21%)",
)
RELIABLE = Claim("Thinking counts reliably", thinking("accuracy"), above=0.9, id="thinking_is_reliable", paper="0.95")
LARGE_COUNTS = Claim(
    "Non-thinking is unreliable at large counts",
    nonthinking("fall_with_count"),
    above=0.1,
    needs=[Rule("Non-thinking beats a constant answer", nonthinking("over_constant"), above=0)],
    id="large_counts_fail",
    phrase="how far accuracy falls from small counts to large ones",
    paper="100% at a count of 3, and 30% at 10",
)
GROWING_LEAD = Claim(
    "Thinking's lead grows with the count",
    nonthinking("fall_with_count"),
    minus=thinking("fall_with_count"),
    above=0,
    margin=MARGIN,
    beyond=[replace(BETTER.rule, text="It is a lead, and no deficit that shrinks")],
    needs=[THINKING_COUNTS],
    id="lead_grows",
    phrase="how much further Non-thinking's accuracy falls with the count than Thinking's",
    paper="Figures 1A and 1B",
)
LONG_PASSAGES = Claim(
    "Thinking worsens in longer passages",
    thinking("fall_with_length"),
    above=0,
    needs=[THINKING_COUNTS],
    id="long_passages_fail",
    phrase="how far accuracy falls from short passages to long ones",
    paper="Figures 1C and 1D",
)


class CountingBehavior(Behavior):
    measures: ClassVar = {
        **Behavior.measures,
        "over_constant": "accuracy minus that of the best constant answer",
        "fall_with_count": "accuracy in the smallest third of the counts minus in the largest",
        "fall_with_length": "accuracy in the shortest third of the lengths minus in the longest",
    }

    def estimate(self, tables: Tables) -> Iterator[Row]:
        yield from super().estimate(tables)
        rows = tables["behavior.csv"]
        best_constant = rows["count"].value_counts(normalize=True).max()
        yield measured("over_constant", difference(self.share(rows, "correct"), exactly(best_constant)))
        for label in rows.columns.intersection(["count", "length"]):
            levels = sorted(rows[label].unique())
            if len(levels) > 1:
                third = max(1, len(levels) // 3)
                at_smallest = self.share(rows[rows[label].isin(levels[:third])], "correct")
                at_largest = self.share(rows[rows[label].isin(levels[-third:])], "correct")
                yield measured(f"fall_with_{label}", difference(at_smallest, at_largest))


class ToyBehavior(CountingBehavior):
    tasks = ("counting",)
    claims = (BETTER, RELIABLE, LARGE_COUNTS, GROWING_LEAD)
    in_paper: ClassVar = {"behavior": "Figure 34C"}


class PretrainedBehavior(CountingBehavior):
    tasks = ("needles",)
    claims = (replace(BETTER, paper="0.28 to 0.63"), LARGE_COUNTS, GROWING_LEAD, LONG_PASSAGES)
    in_paper: ClassVar = {"behavior_grid": "Figures 1 and 10"}
    sometimes_derived = (MEDIANS,)

    def derive(self, results: Results) -> Tables:
        medians = _medians(results)
        return {MEDIANS: medians} if len(medians) else {}

    def show(self, results: Results) -> Iterator[Block]:
        yield from super().show(results)
        medians = _medians(results)
        if medians.empty:
            return
        groups = [cells for _, cells in medians.groupby("group", sort=False)]
        yield _median_chart(groups)
        if fitted := [cells for cells in groups if cells.reindex(columns=COUNT_LAWS).notna().all(axis=None)]:
            yield _laws_chart(fitted)
            yield _laws_table(fitted)


def _medians(results: Results) -> pd.DataFrame:
    """For each group of runs that differ only in the model, the median and quartiles in the cells that all have."""
    cells = results.per_run("accuracy_by_cell")
    models = pd.DataFrame(
        [
            (run.label.name, run.settings.get("model"), run.group_without("model"))
            for run in results.facts
            if not run.is_repeat
        ],
        columns=["run", "model", "group"],
    ).dropna()
    if cells.empty or models.empty:
        return pd.DataFrame()

    tables = []
    for group, rows in cells[["run", "window", "count", "value"]].merge(models).groupby("group", sort=False):
        by_model = rows.pivot(index=["window", "count"], columns="model", values="value").dropna()
        if len(by_model) and len(by_model.columns) > 1:
            table = by_model.index.to_frame(index=False, name=["length", "count"]).astype(int)
            table.insert(0, "group", group)
            for column, share in {"median": 0.5, "lower_quartile": 0.25, "upper_quartile": 0.75}.items():
                table[column] = by_model.quantile(share, axis=1).to_numpy()
            tables.append(table.assign(models=len(by_model.columns), **_fitted_laws(table)))
    return stack(tables)


def _fitted_laws(cells: pd.DataFrame) -> dict[str, np.ndarray]:
    """What each law predicts of the medians, fitted to all of them, and fitted without each cell's count."""
    if cells["count"].nunique() < FEWEST_VALUES or cells["median"].nunique() == 1:
        return {}
    counts, lengths, observed = cells[["count", "length", "median"]].to_numpy(float).T
    predictions = {}
    for name, law in count_laws(counts, lengths).items():
        predictions[name] = law.accuracy(law.fit(observed))
        predictions[f"{name}, {HELD_OUT}"] = law.left_out(observed, folds=counts)
    return predictions


def _median_chart(groups: Sequence[pd.DataFrame]) -> Chart:
    figure, panels = charts.wrapped_grid(len(groups))
    for cells, axes in zip(groups, panels, strict=True):
        bands = cells.rename(columns={"median": "value", "lower_quartile": "low", "upper_quartile": "high"})
        charts.lines(axes, bands, "count", "length")
        charts.label(axes, f"{cells['group'].iloc[0]}: {cells['models'].iloc[0]} models", "count", "median accuracy")
    return Chart(
        "across-models",
        "Accuracy across models (the paper's Figures 1A and 1B)",
        "The median over the models, in the cells that all of them have. A band is their interquartile range, and no "
        "confidence interval.",
        MEDIANS,
        figure,
    )


def _laws_chart(groups: Sequence[pd.DataFrame]) -> Chart:
    figure, panels = charts.grid(len(groups), len(COUNT_LAWS))
    for cells, row in zip(groups, panels, strict=True):
        for law, axes in zip(COUNT_LAWS, row, strict=True):
            fit = cells.assign(observed=cells["median"], predicted=cells[law])
            charts.points_and_curves(axes, fit, "count", "length")
            charts.label(axes, f"{law}: {cells['group'].iloc[0]}", "count", "median accuracy")
    return Chart(
        "across-models-laws",
        "Laws fitted to the medians (the paper's Figure 8)",
        "Points are the medians over the models, and lines are Eq. 2 and 3, fitted to all of those points.",
        MEDIANS,
        figure,
    )


def _laws_table(groups: Sequence[pd.DataFrame]) -> Table:
    def explained(cells: pd.DataFrame, column: str) -> str:
        return f"{r_squared(cells['median'], cells[column], cells['group']).value:.3f}"

    rows = pd.DataFrame(
        {
            "group": cells["group"].iloc[0],
            "law": law,
            "R squared of the fit": explained(cells, law),
            f"R squared, {HELD_OUT}": explained(cells, f"{law}, {HELD_OUT}"),
            "n": f"{len(cells)} cells",
        }
        for cells in groups
        for law in COUNT_LAWS
    )
    caption = "For the second number, each count is predicted by a fit to the others. Compare the laws by that."
    return Table("How well each law predicts the medians", rows, MEDIANS, caption)
