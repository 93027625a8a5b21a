"""A study that is just a function: it gives numbers for each example, and the intervals and the figure follow."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike

from toylab.errors import UserError
from toylab.methods.intervals import bootstrap_mean
from toylab.report import Block, Chart, Table, charts
from toylab.study.results import Results
from toylab.study.study import Context, Study
from toylab.study.tables import Row, Tables, identify, measured, stack
from toylab.subject import Head, Subject
from toylab.tasks.example import Example
from toylab.tasks.task import Task

Function = Callable[[Subject, Task, Sequence[Example]], Mapping[str, ArrayLike]]
"""Gives, for each name, `[example]`, `[example, layer]`, `[example, layer, head]` or `[example, layer, position]`.

NaN is no data. The layers may begin with the embedding, as layer 0. A last axis that is as long as a layer has heads
is taken for the heads, unless the name has the word "position" or the layers begin with the embedding.
"""


class FunctionStudy(Study):
    declares_all_measures = False

    def __init__(self, function: Function) -> None:
        self._function = function
        self.reading = " ".join((inspect.getdoc(function) or "").split())
        self.name = getattr(function, "__name__", repr(function))
        self.title = self.name.replace("_", " ").capitalize()

    def measure(self, context: Context) -> Tables:
        examples = context.examples("evaluation")
        results = self._function(context.subject, context.task, examples)
        if not isinstance(results, Mapping):
            raise UserError(f"{self.name} gave a {type(results).__name__}. Return a dictionary of arrays by name.")
        cells = stack([self._cells(str(name), given, examples, context) for name, given in results.items()])
        if cells.empty:
            raise UserError(f"{self.name} gave no numbers. Return a dictionary of arrays by name.")
        labels = identify(examples).rename(columns=lambda label: f"label_{label}" if label in cells else label)
        of_each_cell = labels.iloc[cells.pop("example")].reset_index(drop=True)
        return {f"{self.name}.csv": of_each_cell.join(cells)}

    def _cells(self, name: str, given: ArrayLike, examples: Sequence[Example], context: Context) -> pd.DataFrame:
        """A row for each number, with its example's index and its place in the model."""
        try:
            values = np.asarray(given.detach().double().cpu() if isinstance(given, torch.Tensor) else given, float)
        except (ValueError, TypeError, RuntimeError) as error:
            raise UserError(f"'{name}' of {self.name} is no array of numbers ({error}). Pad it with NaN.") from None
        layers = len(context.subject.layers)
        count = len(examples)
        fits = values.ndim == 1 or (values.ndim in (2, 3) and values.shape[1] in (layers, layers + 1))
        if not fits or len(values) != count:
            raise UserError(
                f"'{name}' of {self.name} has the shape {values.shape}. Give [example], [example, layer], "
                f"[example, layer, head] or [example, layer, position], for {count} examples and {layers} layers."
            )
        axes: dict[str, Sequence[float]] = {"layer": [np.nan]}
        if values.ndim > 1:
            first_layer = 1 if values.shape[1] == layers else 0
            axes["layer"] = range(first_layer, layers + 1)
        if values.ndim == 3:
            last = values.shape[2]
            per_head = values.shape[1:] == (layers, context.subject.heads_per_layer) and "position" not in name
            axes |= {"head": range(1, last + 1)} if per_head else {"position": range(last)}
            if per_head and "head" not in name and last in _numbers_of_positions(examples):
                context.notes.append(
                    f"The last axis of '{name}' was taken for the {last} heads. If it is {last} positions, put the "
                    "word position in that name. The word head there silences this note."
                )
        places = pd.MultiIndex.from_product([*axes.values(), range(count)], names=[*axes, "example"])
        cells = places.to_frame(index=False).assign(value=np.moveaxis(values, 0, -1).ravel())
        cells.insert(0, "measure", name)
        return cells

    def estimate(self, tables: Tables) -> Iterator[Row]:
        for table in tables.values():
            # The examples' labels come first. From `measure` on, the columns say where a number is from.
            keys = [column for column in table.loc[:, "measure":] if column != "value"]
            for place, rows in table.groupby(keys, sort=False, dropna=False):
                at = dict(zip(keys, place, strict=True))
                if pd.notna(head := at.pop("head", None)):
                    at["head"] = str(Head(int(at["layer"]), int(head)))
                yield measured(at.pop("measure"), bootstrap_mean(rows["value"], rows["block"]), **at)

    def show(self, results: Results) -> Iterator[Block]:
        pooled = results.pooled
        file = f"{self.name}_summary.csv"
        by_position = pooled["position"].notna() if "position" in pooled else pd.Series(False, pooled.index)
        if len(single := pooled[pooled["layer"].isna()]):
            yield Table(self.title, charts.readable(single, ["group", "measure"]), file, self.reading)
        if curves := list(pooled[pooled["layer"].notna() & ~by_position].groupby("measure", sort=False)):
            figure, (panels,) = charts.grid(1, len(curves))
            for (name, rows), axes in zip(curves, panels, strict=True):
                charts.lines(axes, rows, "layer", share=False)
                charts.label(axes, name, "layer")
            yield Chart(self.name, self.title, self.reading, file, figure)
        if by_position.any():
            yield self._maps(pooled[by_position], "position", "group", self.reading, file)
        if "head" in results.by_run:
            first = results.by_run["run"].isin([run.name for run in results.first_runs()])
            rows = results.by_run[first].dropna(subset="head")
            rows = rows.assign(head=rows["head"].str.partition("H")[2].astype(int))
            reading = f"{self.reading} Heads differ between seeds, so each group's first run is shown."
            yield self._maps(rows, "head", "run", reading.strip(), f"{self.name}_by_run.csv")

    def _maps(self, rows: pd.DataFrame, across: str, of: str, reading: str, file: str) -> Chart:
        """A heat map for each measure and each group or run."""
        measures = rows["measure"].unique()
        models = rows[of].unique()
        figure, panels = charts.grid(len(measures), len(models))
        for measure, line in zip(measures, panels, strict=True):
            own = rows[rows["measure"] == measure].astype({"layer": int, across: int})
            for model, axes in zip(models, line, strict=True):
                cells = own[own[of] == model].pivot(index="layer", columns=across, values="value")
                if cells.empty:
                    axes.remove()
                    continue
                charts.heatmap(axes, cells, numbers=True, quantity=measure, signed=bool((own["value"] < 0).any()))
                charts.label(axes, f"{measure}\n{model}")
        return Chart(f"{self.name}_{across}s", f"{self.title}, by layer and {across}", reading, file, figure)


def _numbers_of_positions(examples: Sequence[Example]) -> set[int]:
    """How many positions a read gives: of whole examples, of their prompts, or of any one span."""
    names = {name for example in examples for name in example.spans}
    of_spans = {max(len(example.positions(name)) for example in examples) for name in names}
    return {max(len(example.tokens) for example in examples), max(e.prompt_length for e in examples), *of_spans}
