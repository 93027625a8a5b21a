"""A figure for a paper, from the tables of an analysis: any measure against any label.

1. Read each run's estimates of the measure.
2. Give each its place on the axis. That is one of the measure's keys, or a setting of the run. For a label of the
   examples, the study estimates again, on the rows that have each of its values.
3. Pool the seeds of each group, and draw them with chance and the trained range.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from toylab.errors import UserError, unknown_name
from toylab.report.palette import GREY, MODE_NAMES, shared_palette
from toylab.study import Quantity, Results, Study, Tables, charts, facets, matching, stack
from toylab.study.description import Description
from toylab.study.measures import ESTIMATE, NOT_KEYS, flat_names
from toylab.study.own_files import DESCRIPTION
from toylab.study.results import RunFacts, RunLabel, variant_part
from toylab.study.store import Store, estimates_file
from toylab.suite import Suite
from toylab.tasks import Task
from toylab.tasks.registry import known_tasks

MOST_VALUES = 200
"""A label with more is no axis: it names the inputs."""
Folder = str | PathLike[str]


def plot_measure(
    analysis: Folder | Sequence[Folder],
    measure: str,
    x: str,
    *,
    hue: str = "group",
    where: Mapping[str, Any] | None = None,
    seeds: bool = True,
    chance: float | Callable[[Any], float] | None = None,
    trained: tuple[float, float] | bool = True,
    names: Mapping[str, str] | None = None,
) -> Figure:
    """Draw any measure of an analysis against any label, with a line for each group of runs. No model is needed.

    A line is the mean of a group's seeds, and has a gap where one of them has no value. Its band is one run's 95%
    interval, or the range of the seeds' intervals.

    Args:
        analysis: The folder that `analyze` wrote, or its report. Or several, such as those of several `test_on`.
        measure: `STUDY/MEASURE`, which the values of its first keys may follow, as in `heads/top_score/T_h`.
        x: A key of the measure, such as `layer` or `step`; a label of the examples, such as `count`; or a setting that
            differs between the runs, such as `model.width` or `test_on.window`.
        hue: A key of the measure that tells the lines apart. Each group then has a panel of its own.
        where: The value of each of the measure's other keys.
        seeds: Whether each run has a dot of its own, in a group of several.
        chance: The level of a dotted line, or a function that gives it for each value of `x`.
        trained: The range of `x` that is shaded as trained on. By default it is the levels of a task that `grows`, or
            the task's settings `min_X` to `max_X`; a setting `X` alone is marked with a line. False for none.
        names: For some names in the legend, the ones to show in their place.

    Returns:
        A matplotlib figure. It shows itself in Jupyter, and `savefig` writes it.

    >>> report = toylab.analyze("reference/counting", ["study.windows=96"], study="behavior", out="analysis")
    >>> figure = toylab.plot_measure(report, "behavior/accuracy", x="count", chance=0.1)
    >>> [text.get_text() for text in figure.legends[0].texts]
    ['Thinking', 'Non-thinking', 'chance', 'trained']
    """
    quantity = Quantity(measure, **(where or {}))
    if quantity.study is None:
        raise UserError(f"Name the study of '{measure}' too, as in 'behavior/accuracy'.")
    folders = [analysis] if isinstance(analysis, str | PathLike) else list(analysis)
    if not folders:
        raise UserError("There is no analysis to draw. Give the folder that analyze wrote.")
    sources = [_Stored.open(Path(folder).expanduser(), quantity.study) for folder in folders]
    runs = [run for source in sources for run in source.description.runs]
    found = [pair for source in sources for pair in source.estimates_by_run(quantity, x, runs)]
    results = _as_results(found, names or {})

    rows = _without_partial_means(results)
    if rows["value"].isna().all():
        raise UserError(f"{measure} has no value that all the seeds of a group have, so there is nothing to draw.")
    is_number = pd.api.types.is_numeric_dtype(rows[x].infer_objects())
    ends = rows[["value", "low", "high"]].to_numpy(float)
    is_share = not ((ends < 0) | (ends > 1)).any()
    with shared_palette({run.group: run.mode for run in results.runs}):
        kind: Any = "lines" if is_number else "bars"
        ylabel = charts.words(", ".join([quantity.measure, *quantity.values]))
        figure = facets(rows, rows["measure"].iloc[0], x, hue, kind=kind, share=is_share, ylabel=ylabel)

    panels = [results.groups] if hue == "group" else [[group] for group in rows["group"].unique()]
    for groups, axes in zip(panels, figure.axes, strict=True):
        for line in axes.lines:  # The report sets lines a little apart, and a paper's should be where they belong.
            line.set_transform(axes.transData)
        if seeds:
            _draw_seeds(axes, results, groups, x, hue, rows)
        if chance is not None:
            _draw_chance(axes, chance, rows[x], is_number)
        if is_number and trained:
            _draw_trained(axes, _trained_range(runs, x) if trained is True else trained)
        charts.legend(axes)
    return figure


@dataclass(frozen=True)
class _Stored:
    """One study in one analysis folder. `study` is None if it is a user's, and its code is not at hand."""

    name: str
    study: Study | None
    description: Description
    results: Results

    @classmethod
    def open(cls, path: Path, name: str) -> "_Stored":
        store = Store(path.parent if path.is_file() else path)
        if not (store.folder / DESCRIPTION).is_file():
            raise UserError(f"There is no analysis in {store.folder}. Give the folder that analyze wrote.")
        description = Description.read(store.folder / DESCRIPTION)
        studies = [study for study, record in description.records.items() if estimates_file(study) in record["tables"]]
        if name not in studies:
            raise unknown_name(f"study with estimates in {store.folder}:", name, studies)
        if not store.is_intact(record := description.records[name]):
            raise UserError(f"The tables of {name} in {store.folder} have changed since they were made. Analyse again.")
        study = Suite(known_tasks().get(description.task, Task)).as_declared().get(name)
        return cls(name, study, description, store.results(record, name, description.labels))

    def estimates_by_run(
        self, quantity: Quantity, x: str, every_run: Sequence[RunFacts]
    ) -> Iterator[tuple[RunLabel, pd.DataFrame]]:
        """Each run's estimates of the quantity, with a column `x`. A setting on the axis leaves the group's name."""
        rows = self._of(quantity, self.results.estimates)
        if rows.empty:
            known = {name.partition("/")[0] for name in self._names(self.results.estimates)}
            if quantity.measure not in known:
                raise unknown_name(f"measure of {self.name}:", quantity.measure, known)
            some = self._names(matching(self.results.estimates, {"measure": quantity.measure}))[:3]
            raise UserError(f"No estimate of {quantity.measure} has those keys. It has, for one: {', '.join(some)}.")

        is_key = x not in NOT_KEYS and x in rows and rows[x].notna().all()
        is_setting = any(x in run.settings or (x.startswith("test_on.") and x in run.facts) for run in every_run)
        for run in self.description.runs:
            own = matching(rows, {"run": run.label.name})
            if own.empty:
                continue
            if is_key:
                yield run.label, own
            elif is_setting:
                on_the_axis = variant_part(x, "")
                variant = ", ".join(part for part in _parts(run.label) if not part.startswith(on_the_axis))
                yield replace(run.label, variant=variant), own.assign(**{x: [_setting(run, x)] * len(own)})
            else:
                yield run.label, self._by_label(quantity, x, run.label, own)

    def _by_label(self, quantity: Quantity, label: str, run: RunLabel, stored: pd.DataFrame) -> pd.DataFrame:
        if self.study is None:
            raise UserError(f"To split {self.name} by {label}, its code is needed. Import the file that registers it.")
        study = self.study
        files = [file for file in self.description.records[self.name]["tables"] if file != estimates_file(self.name)]
        tables = {file: self._table(file, run) for file in files}
        tables = {file: rows for file, rows in tables.items() if len(rows)}
        split = [file for file, rows in tables.items() if label in rows and file not in study.selection_tables]
        if not split:
            keys = [key for key in stored.dropna(axis="columns", how="all") if key not in NOT_KEYS]
            columns = [column for rows in tables.values() if "block" in rows for column in rows]
            raise unknown_name("key, label or setting to draw against:", label, {*keys, *columns})
        values = stack([tables[file][[label]] for file in split])[label].dropna().unique()
        if len(values) > MOST_VALUES:
            raise UserError(f"{label} has {len(values):,} values, and an axis takes {MOST_VALUES}. Choose another x.")

        def estimate(tables: Tables) -> pd.DataFrame:
            rows = pd.DataFrame(study.estimate({file: rows for file, rows in tables.items() if len(rows)}))
            return self._of(quantity, rows) if len(rows) else rows

        def part(rows: pd.DataFrame, value: object) -> pd.DataFrame:
            is_for_choosing = rows["split"] == "selection" if "split" in rows else False
            return rows[(rows[label] == value) | is_for_choosing]

        refusal = UserError(f"{self.name}/{quantity.measure} cannot be split by {label}. Draw it against another x.")
        try:
            whole = estimate(tables)
            parts = {value: estimate(tables | {file: part(tables[file], value) for file in split}) for value in values}
        except (LookupError, TypeError, ValueError) as error:  # A study may need all the label's values together.
            raise refusal from error
        # The stored tables must give the stored estimates, and the label's rows must be the ones that they rest on.
        ignores_label = len(values) > 1 and all(_are_same(rows, whole) for rows in parts.values())
        if not _are_same(whole, stored) or ignores_label or all(rows.empty for rows in parts.values()):
            raise refusal
        return stack([rows.assign(**{label: value}) for value, rows in parts.items() if len(rows)])

    def _table(self, file: str, run: RunLabel) -> pd.DataFrame:
        """One run's table as the study made it, without the columns that only other runs fill."""
        table = self.results.table(file)
        rows = matching(table, {"run": run.name}).reset_index(drop=True)
        of_others = [column for column in table if rows[column].isna().all() and table[column].notna().any()]
        return rows.drop(columns=["run", *of_others], errors="ignore").infer_objects()

    def _of(self, quantity: Quantity, estimates: pd.DataFrame) -> pd.DataFrame:
        return quantity.among(estimates, self.study.measures if self.study else {})

    def _names(self, estimates: pd.DataFrame) -> list[str]:
        return flat_names(estimates, self.study.measures if self.study else {})


def _are_same(first: pd.DataFrame, second: pd.DataFrame) -> bool:
    ours, theirs = (rows.reindex(columns=["value", "n"]).dropna().to_numpy(float) for rows in (first, second))
    return ours.shape == theirs.shape and np.allclose(ours, theirs)


def _parts(run: RunLabel) -> list[str]:
    """The `key=value` parts of its variant. A value may have commas of its own."""
    return re.split(r", (?=[\w.]+=)", run.variant) if run.variant else []


def _setting(run: RunFacts, key: str) -> Any:
    """A run that was not tested on other settings was tested on those of its training."""
    if key in run.settings:
        value = run.settings[key]
    elif key in run.facts:
        value = yaml.safe_load(run.facts[key])
    else:
        value = run.settings.get(key.replace("test_on.", "task.", 1))
    return value if isinstance(value, Real) and not isinstance(value, bool) else str(value)


def _as_results(found: Sequence[tuple[RunLabel, pd.DataFrame]], names: Mapping[str, str]) -> Results:
    """All the runs together, in groups with short names."""
    short = _short_names([label for label, _ in found], names)
    labels = [_Named(str(index), label.mode, label.seed, short[label.group]) for index, (label, _) in enumerate(found)]
    rows = stack([rows.assign(run=label.name) for label, (_, rows) in zip(labels, found, strict=True)])
    rows = rows.drop(columns=[key for key in rows if key not in ESTIMATE and rows[key].isna().all()])
    results = Results(labels, rows, lambda name: pd.DataFrame())

    keys = [key for key in rows if key not in NOT_KEYS]
    models = results.by_run.assign(model=lambda rows: [found[int(run)][0].name for run in rows["run"]])
    if models.duplicated(["model", "group", "seed", *keys]).any():
        raise UserError("Two of these analyses have the same run, which would count as two seeds. Give only one.")
    if "head" in rows and len(results.groups) < len(results.runs):
        raise UserError("A head's number means nothing across seeds. Give the analysis of one seed.")
    return results


class _Named(RunLabel):
    """A run whose `variant` is the whole name of its group."""

    @property
    def group(self) -> str:
        return self.variant


def _short_names(labels: Sequence[RunLabel], chosen: Mapping[str, str]) -> dict[str, str]:
    """For each group, only what tells it from the others: `Thinking, width=64`."""
    parts = {label.group: [MODE_NAMES.get(label.mode, label.mode), *_parts(label)] for label in labels}
    shared = set.intersection(*map(set, parts.values()))
    keys = {part.partition("=")[0] for own in parts.values() for part in own if "=" in part}
    last_words = [key.rpartition(".")[2] for key in keys]

    def shortened(part: str) -> str:
        key, equals, value = part.partition("=")
        word = key.rpartition(".")[2]
        is_clear = last_words.count(word) == 1 and not key.startswith("test_on.")
        return f"{word if is_clear else key}{equals}{value}"

    short = {
        group: ", ".join(shortened(part) for part in own if part not in shared) or own[0]
        for group, own in parts.items()
    }
    for name in chosen:
        if name not in short.values():
            raise unknown_name("name in the legend:", name, short.values())
    renamed = {group: chosen.get(name, name) for group, name in short.items()}
    if len(set(renamed.values())) < len(renamed):
        raise UserError("Two groups would have one name in the legend. Give each its own.")
    return renamed


def _without_partial_means(results: Results) -> pd.DataFrame:
    """The pooled rows. Where a seed has no value, as when it never learnt, the mean of the others would flatter."""
    if "head" in results.by_run:
        return results.by_run.drop(columns=["run", "seed"])
    keys = ["group", *(key for key in results.estimates if key not in NOT_KEYS)]
    seeds = results.by_run.groupby(keys, dropna=False).size().rename("seeds").reset_index()
    rows = results.pooled.astype(seeds[keys].dtypes.to_dict()).merge(seeds, on=keys, how="left")
    rows.loc[rows["runs"] < rows.pop("seeds"), ["value", "low", "high"]] = np.nan
    return rows


def _draw_seeds(axes: Axes, results: Results, groups: Sequence[str], x: str, hue: str, pooled: pd.DataFrame) -> None:
    rows = results.by_run[results.by_run["group"].isin(groups)]
    rows = rows[rows.duplicated(["group", hue, x], keep=False)]
    if rows.empty:
        return
    if pd.api.types.is_numeric_dtype(pooled[x].infer_objects()):
        charts.points(axes, rows, x, hue)
    else:
        charts.points_on_bars(axes, rows, pooled[pooled["group"].isin(groups)], x, hue)


def _draw_chance(axes: Axes, chance: float | Callable[[Any], float], xs: pd.Series, is_number: bool) -> None:
    style: dict[str, Any] = {"color": GREY, "ls": ":", "lw": 1, "label": "chance"}
    if not callable(chance):
        axes.axhline(chance, **style)
        return
    values = sorted(xs.unique()) if is_number else list(xs.unique())
    axes.plot(values if is_number else range(len(values)), [chance(value) for value in values], **style)


def _trained_range(runs: Sequence[RunFacts], x: str) -> tuple[float, float] | None:
    """What the task's settings say of `x`, if it is the same for all runs. An open start is minus infinity."""
    name = x.removeprefix("test_on.").removeprefix("max_")
    ranges = set()
    for run in runs:
        settings = {key.removeprefix("task."): value for key, value in run.settings.items() if key.startswith("task.")}
        if name == run.settings.get("grows"):
            ranges.add((settings["grows_from"], settings[name]))
        elif f"max_{name}" in settings:
            ranges.add((settings.get(f"min_{name}", -np.inf), settings[f"max_{name}"]))
        elif isinstance(value := settings.get(name), Real):
            ranges.add((value, value))
        else:
            return None
    return ranges.pop() if len(ranges) == 1 else None


def _draw_trained(axes: Axes, trained: tuple[float, float] | None) -> None:
    if trained is None:
        return
    left, right = axes.get_xlim()
    first, last = trained
    if first == last:
        axes.axvline(last, color=GREY, ls="--", lw=0.8, zorder=0, label="trained")
        return
    axes.axvspan(max(first, left), last, color=GREY, alpha=0.12, lw=0, zorder=0, label="trained")
    axes.set_xlim(left, right)
