"""A sweep as one table with a row for each run, and its measures against the settings that were swept."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import pandas as pd
from matplotlib.axes import Axes

from toylab.errors import did_you_mean
from toylab.report import Chart, charts
from toylab.study.description import Description
from toylab.study.measures import flat_names
from toylab.study.results import Results, RunFacts
from toylab.study.study import Study

MOST_DRAWN = 9
WIDE_RANGE = 8
"""A setting whose largest value is this many times its smallest gets a logarithmic axis."""


@dataclass(frozen=True)
class Sweep:
    runs: Sequence[RunFacts]
    table: pd.DataFrame
    """`runs.csv`."""
    drawn: Sequence[str]
    """The table's columns that are drawn against each swept setting."""
    titles: Mapping[str, str]
    """Some of those columns in words."""
    warnings: Sequence[str]

    @classmethod
    def of(cls, description: Description, studies: Sequence[Study], found: Mapping[str, Results]) -> Self:
        runs = description.runs
        asked = description.plot
        studies = sorted(studies, key=lambda study: study.of_training)
        asked_of = {name.partition("/")[0] for name in asked}
        measures = _measures([study for study in studies if study.run_columns or study.name in asked_of], found)
        usual_columns = {column: f"{study.name}/{column}" for study in studies for column in study.run_columns}
        columns = {column: name for column, name in usual_columns.items() if name in measures}
        chosen, warnings = _chosen(asked, list(measures))
        columns |= {name: name for name in chosen}
        differing = [key for key in _differing(runs) if key not in ("mode", "seed")]
        table = pd.DataFrame(
            {"run": run.label.name, "group": run.label.group, "mode": run.label.mode, "seed": run.label.seed}
            | {key: _cell(run.settings.get(key)) for key in differing}
            | {column: measures[name].get(run.label.name) for column, name in columns.items()}
            for run in runs
        )
        table = table.astype(
            {column: "Int64" for column in usual_columns if column in table and _are_counts(table[column])}
        )
        if asked and not _swept(runs):
            warnings.append(
                "plot has no setting to draw against, as none splits these runs. Its measures are in runs.csv."
            )
        elif len(chosen) > MOST_DRAWN:
            warnings.append(f"plot names {len(chosen)} measures. The first {MOST_DRAWN} are drawn; runs.csv has all.")
        usual = [column for study in studies for column in study.swept_columns]
        usual = [column for column in usual if column in columns and table[column].notna().any()]
        titles = {column: str(study.measures[column]) for study in studies for column in study.run_columns}
        return cls(runs, table, chosen[:MOST_DRAWN] or usual, titles, warnings)

    def show(self) -> Iterator[Chart]:
        if not self.drawn:
            return
        for key in _swept(self.runs):
            figure, panels = charts.wrapped_grid(len(self.drawn))
            for column, axes in zip(self.drawn, panels, strict=True):
                self._draw(axes, key, column)
            yield Chart(
                f"against-{key}",
                f"Against {key}",
                "Each dot is one run, and a line joins the means of the seeds. There is no mean where a seed has no "
                "value, as when it never reached 90%. For any other measure, give plot=[STUDY/MEASURE].",
                "runs.csv",
                figure,
            )

    def _draw(self, axes: Axes, key: str, column: str) -> None:
        values = pd.Series([_cell(run.settings.get(key)) for run in self.runs], dtype=object)
        numeric = all(type(value) in (int, float) for value in values)
        names = list(dict.fromkeys(map(str, values)))
        places = values.astype(float) if numeric else values.map(str).map(names.index)
        series = [run.group_without(key) for run in self.runs]
        dots = pd.DataFrame({"group": series, key: places, "value": self.table[column].astype(float)})
        means = dots.groupby(["group", key], sort=False)["value"].agg(lambda seeds: seeds.mean(skipna=False))
        log = numeric and places.min() > 0 and places.max() >= WIDE_RANGE * places.min()
        share = dots["value"].dropna().between(0, 1).all()
        charts.lines(axes, means.reset_index().assign(low=None, high=None), key, share=share, log=log)
        charts.points(axes, dots, key)
        if not numeric:
            charts.name_categories(axes, names)
        charts.label(axes, self.titles.get(column, charts.words(column)), key, charts.words(column))


def _measures(studies: Sequence[Study], found: Mapping[str, Results]) -> dict[str, dict[str, float]]:
    """Each run's value of each measure, by its flat name."""
    measures: dict[str, dict[str, float]] = {}
    for study in studies:
        rows = found[study.name].estimates
        for name, run, value in zip(flat_names(rows, study.measures), rows["run"], rows["value"], strict=True):
            measures.setdefault(f"{study.name}/{name}", {})[run] = value
    return measures


def _chosen(asked: Sequence[str], known: Sequence[str]) -> tuple[list[str], list[str]]:
    """The measures that are named, or whose names begin so; and a warning for each name that finds none."""
    chosen = []
    warnings = []
    for name in asked:
        matches = [measure for measure in known if f"{measure}/".startswith(f"{name}/")]
        chosen += matches
        if not matches:
            warnings.append(f"plot names {name}, which was not measured here.{did_you_mean(name, known)}")
    return list(dict.fromkeys(chosen)), warnings


def _differing(runs: Sequence[RunFacts]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    return [key for key in keys if len({str(run.settings.get(key)) for run in runs}) > 1]


def _swept(runs: Sequence[RunFacts]) -> list[str]:
    """The settings that differ and that split the runs into groups."""
    return [
        key
        for key in _differing(runs)
        if key != "mode" and any(run.group_without(key) != run.label.group for run in runs)
    ]


def _are_counts(values: pd.Series) -> bool:
    """Whether they are whole numbers, as steps are, and are better written without a decimal point."""
    known = values.astype(float).dropna()
    return bool((known % 1 == 0).all() and known.between(2, 2**53).all())


def _cell(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, list | dict) else value
