"""A study of one's own: a function gives numbers for each example, and the intervals and the figure follow."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from toylab.errors import UserError
from toylab.methods.intervals import bootstrap_mean
from toylab.report import Block, Chart, Table
from toylab.studies import charts
from toylab.studies.results import Results, Tables
from toylab.studies.study import Context, Row, Study, identify, measured, stack
from toylab.subject import Subject
from toylab.tasks.example import Example
from toylab.tasks.task import Task

Measure = Callable[[Subject, Task, Sequence[Example]], Mapping[str, ArrayLike]]
"""Gives, for each name, an array `[example]` or `[example, layer]`. NaN is no data."""


class CustomStudy(Study):
    def __init__(self, function: Measure) -> None:
        self._function, self._reading = function, " ".join((inspect.getdoc(function) or "").split())
        self.name = function.__name__
        self.title = self.name.replace("_", " ").capitalize()

    def measure(self, context: Context) -> Tables:
        subject, examples, frames = context.subject, context.examples("evaluation"), []
        who, results = identify(examples), self._function(subject, context.task, examples)
        if not isinstance(results, Mapping):
            raise UserError(f"{self.name} gave a {type(results).__name__}. Return a dictionary of arrays by name.")
        for name, given in results.items():
            values = np.asarray(given, dtype=float)
            if values.shape == (len(examples),):
                frames.append(who.assign(measure=name, layer=np.nan, value=values))
            elif values.shape == (len(examples), len(subject.layers)):
                frames += [
                    who.assign(measure=name, layer=layer, value=values[:, layer - 1]) for layer in subject.layers
                ]
            else:
                raise UserError(
                    f"'{name}' of {self.name} has the shape {values.shape}. Give one number for each of the "
                    f"{len(examples)} examples, or one for each of those and of the {len(subject.layers)} layers."
                )
        return {f"{self.name}.csv": stack(frames)}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        for table in tables.values():
            for (name, layer), rows in table.groupby(["measure", "layer"], sort=False, dropna=False):
                yield measured(name, bootstrap_mean(rows["value"], rows["block"]), layer=layer)

    def show(self, results: Results) -> Iterator[Block]:
        file, layered = f"{self.name}_summary.csv", results.pooled["layer"].notna()
        if not layered.all():
            yield Table(
                self.title, charts.readable(results.pooled[~layered], ["group", "measure"]), file, self._reading
            )
        if curves := list(results.pooled[layered].groupby("measure", sort=False)):
            figure, (panels,) = charts.grid(1, len(curves))
            for (name, rows), axes in zip(curves, panels, strict=True):
                charts.lines(axes, rows, "layer", share=False)
                charts.label(axes, name, "layer")
            yield Chart(self.name, self.title, self._reading, file, figure)
