"""Several pretrained models together: Figures 1 and 8 of "Targeted Retrieval, Compact Representations"."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from toylab.methods.intervals import r_squared
from toylab.methods.laws import count_laws
from toylab.report import Block, Chart, Table, charts
from toylab.study.description import Description
from toylab.study.results import Results

FILE = "across_models.csv"
HELD_OUT = "count held out"
FEWEST_COUNTS = 3
"""With fewer, a law with a free parameter for each length fits anything."""


def medians(description: Description, found: Mapping[str, Results]) -> pd.DataFrame:
    """The median and quartiles of accuracy over models, in each cell of count and length that all of a mode have."""
    if "behavior" not in found or (cells := found["behavior"].per_run("accuracy_by_cell")).empty:
        return pd.DataFrame()
    models = pd.DataFrame(
        {"run": run.label.name, "model": run.settings.get("model"), "kind": run.group_without("model")}
        for run in description.runs
        if not run.is_repeat
    ).dropna()
    frames = []
    for kind, rows in cells[["run", "window", "count", "value"]].merge(models).groupby("kind", sort=False):
        shared = rows.pivot(index=["window", "count"], columns="model", values="value").dropna()
        if len(shared) and len(shared.columns) > 1:
            low, median, high = shared.quantile([0.25, 0.5, 0.75], axis=1).to_numpy()
            frame = shared.index.to_frame(index=False).astype(int).rename(columns={"window": "length"})
            frame = frame.assign(median=median, lower_quartile=low, upper_quartile=high, models=len(shared.columns))
            frames.append(frame.assign(**_fitted_laws(frame), group=kind))
    return pd.concat(frames, ignore_index=True).set_index("group").reset_index() if frames else pd.DataFrame()


def _fitted_laws(cells: pd.DataFrame) -> dict[str, np.ndarray]:
    if cells["count"].nunique() < FEWEST_COUNTS or cells["median"].nunique() == 1:
        return {}
    laws = count_laws(*cells[["count", "length"]].to_numpy(float).T)
    every = np.ones(len(cells), dtype=bool)
    observed, fitted = cells["median"].to_numpy(), {}
    for name, law in laws.items():
        fitted[name] = law.accuracy(law.fit(observed, every))
        fitted[f"{name}, {HELD_OUT}"] = law.left_out(observed, cells["count"].to_numpy())
    return fitted


def show(medians: pd.DataFrame) -> Iterator[Block]:
    if medians.empty:
        return
    kinds = list(medians.groupby("group", sort=False))
    figure, panels = charts.wrapped_grid(len(kinds))
    for (kind, rows), axes in zip(kinds, panels, strict=True):
        bands = rows.rename(columns={"median": "value", "lower_quartile": "low", "upper_quartile": "high"})
        charts.lines(axes, bands, "count", "length")
        charts.label(axes, f"{kind}: {rows['models'].iloc[0]} models", "count", "median accuracy")
    yield Chart(
        "across-models",
        "Accuracy across models (the paper's Figures 1A and 1B)",
        "The median over the models, in the cells that all of them have. A band is their interquartile range, and no "
        "confidence interval.",
        FILE,
        figure,
    )
    laws = [law for law in ("scalar noise", "step success") if law in medians]
    if fitted := [(kind, rows) for kind, rows in kinds if laws and rows[laws].notna().all(axis=None)]:
        figure, grid = charts.grid(len(fitted), len(laws))
        for (kind, rows), row in zip(fitted, grid, strict=True):
            for law, axes in zip(laws, row, strict=True):
                charts.points_and_curves(
                    axes, rows.assign(observed=rows["median"], predicted=rows[law]), "count", "length"
                )
                charts.label(axes, f"{law}: {kind}", "count", "median accuracy")
        yield Chart(
            "across-models-laws",
            "Laws fitted to the medians (the paper's Figure 8)",
            "Points are the medians over the models, and lines are Eq. 2 and 3, fitted to all of those points.",
            FILE,
            figure,
        )
        yield _goodness(fitted, laws)


def _goodness(kinds: Sequence[tuple[str, pd.DataFrame]], laws: Sequence[str]) -> Table:
    def explained(cells: pd.DataFrame, column: str) -> str:
        return f"{r_squared(cells['median'], cells[column], cells['group']).value:.3f}"

    rows = pd.DataFrame(
        {
            "group": kind,
            "law": law,
            "R squared of the fit": explained(cells, law),
            f"R squared, {HELD_OUT}": explained(cells, f"{law}, {HELD_OUT}"),
            "n": f"{len(cells)} cells",
        }
        for kind, cells in kinds
        for law in laws
    )
    caption = "For the second number, each count is predicted by a fit to the others. Compare the laws by that."
    return Table("How well each law predicts the medians", rows, FILE, caption)
