"""One study's estimates over many runs, pooled across seeds."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd

from toylab.methods.intervals import NO_DATA, Estimate, across_runs
from toylab.study.measures import ESTIMATE
from toylab.study.tables import matching


@dataclass(frozen=True)
class RunLabel:
    """`variant` spells out the compared settings other than the mode: empty if there are none."""

    name: str
    mode: str
    seed: int
    variant: str = ""

    @property
    def group(self) -> str:
        return f"{self.mode}, {self.variant}" if self.variant else self.mode


@dataclass(frozen=True)
class RunFacts:
    label: RunLabel
    facts: dict[str, str]
    """What the report says of the run, in words."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Its settings by their dotted keys, if it was trained here."""
    is_repeat: bool = False
    """Whether an earlier run of a joined report is the same model, in the same mode."""

    def group_without(self, key: str) -> str:
        """The name of its group, but for one setting."""
        return self.label.group.replace(f", {variant_part(key, self.settings.get(key))}", "", 1)


def variant_part(key: str, value: object) -> str:
    """One setting, as the name of a group has it."""
    return f"{key.removesuffix('.name')}={value}"


@dataclass(frozen=True)
class Results:
    """What a study found in several runs. A group is the seeds of one recipe, in one mode."""

    runs: Sequence[RunLabel]
    estimates: pd.DataFrame
    """A row for each run and estimate, with its interval within that run."""
    table: Callable[[str], pd.DataFrame]
    """One of the study's tables for all runs, by file name; empty if no run has it."""
    facts: Sequence[RunFacts] = ()
    """What else is known of each run, such as its settings."""

    @classmethod
    def empty(cls, runs: Sequence[RunLabel]) -> "Results":
        return cls(runs, pd.DataFrame(columns=["run", "measure", *ESTIMATE]), lambda name: pd.DataFrame())

    def only(self, runs: Sequence[RunLabel]) -> "Results":
        """The results of some of the runs."""

        def theirs(rows: pd.DataFrame) -> pd.DataFrame:
            return rows[rows["run"].isin([run.name for run in runs])] if "run" in rows else rows

        facts = [each for each in self.facts if each.label in runs]
        return Results(runs, theirs(self.estimates), lambda name: theirs(self.table(name)), facts)

    @cached_property
    def groups(self) -> list[str]:
        return list(dict.fromkeys(run.group for run in self.runs))

    @cached_property
    def by_run(self) -> pd.DataFrame:
        """The estimates, with each run's `group` and `seed`."""
        labels = pd.DataFrame([(run.name, run.group, run.seed) for run in self.runs], columns=["run", "group", "seed"])
        return labels.merge(self.estimates, on="run")

    @cached_property
    def pooled(self) -> pd.DataFrame:
        """A row for each group and estimate: the mean and the range of its runs, or a lone run's own interval."""
        rows = self.by_run
        if "head" in rows:  # A head's number means nothing across seeds.
            rows = rows[rows["head"].isna()].drop(columns="head")
        columns = list(rows)
        keys = [column for column in columns if column not in ("run", "seed", "detail", *ESTIMATE)]
        together = defaultdict(list)
        for cells in rows.to_numpy(object, na_value=None):
            row = dict(zip(columns, cells, strict=True))
            together[tuple(row[key] for key in keys)].append(row)
        pooled = pd.DataFrame([dict(zip(keys, key, strict=True)) | _pool(runs) for key, runs in together.items()])
        return pooled.reindex(columns=[*keys, *ESTIMATE, "runs", "detail"])

    def select(self, measure: str, **keys: Any) -> pd.DataFrame:
        """The pooled rows of a measure that have these keys. `group` is one."""
        return matching(self.pooled, {"measure": measure, **keys})

    def per_run(self, measure: str, **keys: Any) -> pd.DataFrame:
        """The same, with a row for each run."""
        return matching(self.by_run, {"measure": measure, **keys})

    def groups_with(self, measure: str, **keys: Any) -> list[str]:
        """The groups that have such rows."""
        return list(self.select(measure, **keys)["group"].unique())

    def first_runs(self) -> list[RunLabel]:
        """One run for each group, for figures that cannot be pooled: always the first, never the best."""
        return [next(run for run in self.runs if run.group == group) for group in self.groups]


def as_estimate(rows: pd.DataFrame) -> Estimate:
    """The estimate in a selection of at most one row."""
    if rows.empty:
        return NO_DATA
    ((value, low, high, n),) = rows[ESTIMATE].to_numpy(float)
    return Estimate(value, low, high, int(n))


def _number(value: float | None) -> float:
    return math.nan if value is None else value


def _pool(runs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    found = [
        Estimate(run["value"], _number(run["low"]), _number(run["high"]), run["n"])
        for run in runs
        if run["value"] is not None
    ]
    estimate = vars(across_runs(found))
    details = dict.fromkeys(str(run["detail"]) for run in runs if run.get("detail"))
    return estimate | {"runs": len(found), "detail": "; ".join(details) or None}
