"""When does each mechanism appear? Other studies, over all checkpoints or live during training.

Each study leaves out its baselines and side experiments, and chooses its top head anew at each step. Every checkpoint
is tested on the full task, so under a curriculum an onset also marks when the model first saw such inputs.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Self

import pandas as pd

from toylab.errors import unknown_name
from toylab.study import Block, Chart, Context, NotMeasurable, Results, Row, Study, Tables, charts, stack
from toylab.study.measures import flat_names
from toylab.study.study import Part

__all__ = ["Dynamics", "other_studies"]

MOST_CURVES = 6


def snapshot(studies: Sequence[Study], context: Context) -> Iterator[tuple[Study, pd.DataFrame]]:
    """Each study's estimates for one model, in brief."""
    for study in studies:
        with context.attempt(study.title):
            yield study, study.run(replace(context, brief=True))[1]


def live_metrics(studies: Sequence[Study], context: Context) -> dict[str, float]:
    """A snapshot under flat names, such as `accuracy_by_count/3` or `teacher_forced/heads/top_score/T_h`."""
    metrics = {}
    for study, estimates in snapshot(studies, context):
        for name, row in zip(flat_names(estimates, study.measures), estimates.itertuples(), strict=True):
            if pd.notna(row.value):
                metrics[study.metric_prefix + name] = float(row.value)
            if name == "accuracy":
                metrics["evaluated"] = int(row.n)
    return metrics


class Dynamics(Study):
    """Runs other studies, in brief, at each checkpoint. Their estimates are its own, with a `study` and a `step`."""

    name = "dynamics"
    title = "Learning dynamics"
    of_training = True
    declares_all_measures = False
    _studies: Mapping[str, Study]
    _usual: Sequence[str]

    def following(self, studies: Mapping[str, Study], usual: Sequence[str]) -> Self:
        """Takes the studies that it can run at each checkpoint, and the names of those that it runs by default."""
        self._studies, self._usual = studies, usual
        return self

    def select(self, names: Sequence[str]) -> list[Study]:
        """Studies that can be run at each step, by name."""
        for name in names:
            if name not in self._studies:
                raise unknown_name("study to follow over training", name, self._studies)
        return [self._studies[name] for name in dict.fromkeys(names)]

    def check(self, context: Context) -> None:
        if len(context.checkpoints) < 2:
            raise NotMeasurable("It needs at least two checkpoints.")

    def with_fewer_blocks(self, context: Context) -> Context:
        """The context with as many evaluation blocks as each checkpoint gets."""
        return replace(context, settings=replace(context.settings, blocks=context.settings.dynamics_blocks))

    def parts(self, context: Context) -> Mapping[str, Callable[[], Part]]:
        studies = self.select(context.settings.over or self._usual)

        def measure_step(step: int) -> Part:
            own = replace(self.with_fewer_blocks(context), notes=[])
            tables = []
            with own.attempt(f"Step {step}"):
                at_step = replace(own, generator=context.checkpoints[step]())
                tables = [rows.assign(study=study.name, step=step) for study, rows in snapshot(studies, at_step)]
            return {"rows": stack(tables).to_dict("records"), "notes": own.notes}

        return {str(step): partial(measure_step, step) for step in context.checkpoints}

    def measure(self, context: Context) -> Tables:
        parts = [context.keep(name, measure) for name, measure in self.parts(context).items()]
        context.notes.extend(note for part in parts for note in part["notes"])
        return {"dynamics.csv": pd.DataFrame([row for part in parts for row in part["rows"]])}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        yield from tables.get("dynamics.csv", pd.DataFrame()).to_dict("records")

    def show(self, results: Results) -> Iterator[Block]:
        return other_studies(results, drawn=())


def other_studies(results: Results, drawn: Sequence[str]) -> Iterator[Chart]:
    """The first few measures of each study, in the order in which it gives them."""
    every = results.by_run
    if "head" in every:
        every = every[every["head"].isna()]
    for study, rows in every.groupby("study", sort=False):
        if study in drawn:
            continue
        names = flat_names(rows.drop(columns=["group", "seed", "study", "step"]), {})
        curves = list(rows.groupby(pd.Series(names, index=rows.index), sort=False))[:MOST_CURVES]
        figure, panels = charts.wrapped_grid(len(curves), height=2.3)
        for (name, curve), axes in zip(curves, panels, strict=True):
            charts.seeds(axes, curve, "step", share=curve["value"].dropna().between(0, 1).all())
            charts.label(axes, charts.words(name.replace("/", ", ")), "step")
        reading = f"Up to {MOST_CURVES} of the study's measures at each checkpoint, for each run. The table has all."
        yield Chart(f"dynamics_{study}", f"During training: {study}", reading, "dynamics_by_run.csv", figure)
