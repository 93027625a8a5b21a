"""Does a push along the running index's direction, at the last needle, move the answer? Appendix D.2."""

from collections.abc import Iterator
from typing import ClassVar

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from toylab.methods.controls import orthogonal_noise
from toylab.methods.intervals import bootstrap_mean, greatest, proportion
from toylab.methods.probes import States, ridge_direction
from toylab.papers.counting.studies.geometry import collect
from toylab.papers.counting.studies.pathway.common import PathwayStudy, counts, expected_counts
from toylab.study import Block, Chart, Context, NotMeasurable, Results, Row, Tables, charts, measured, outcomes, stack
from toylab.subject import Add, Condition
from toylab.subject.interventions import Positions
from toylab.tasks.spans import Span

STEERED_COUNT = 3
POSITIVE_CONTROL = "count, at the answer query"
MEASURES = {
    "expected_shift": "shift of the expected count, the intended way",
    "moved": "share of answers moved the intended way",
}


class Steering(PathwayStudy):
    name = "steering"
    title = "Steering along the count"
    measures: ClassVar = {**MEASURES, "most_moved": "the share of answers moved the intended way, in the best layer"}

    def measure(self, context: Context) -> Tables:
        asked, known, layers = self.asked(context), counts(context), context.swept_layers()
        if len(known) < 3:
            raise NotMeasurable("It needs a count with others on both sides.")
        context.note_reach(layers)
        count = min(known[1:-1], key=lambda inner: abs(inner - STEERED_COUNT))
        asked = [example for example in asked if example.labels["count"] == count]
        fullest = [example for example in context.examples("selection") if example.labels["count"] == known[-1]]
        last_needles = [example.spans[Span.NEEDLE][-1] for example in asked]
        indices = collect(context.subject, fullest, Span.NEEDLE, layers)["running index"].layers
        totals = collect(context.subject, context.examples("selection"), Span.NEEDLE, layers)["final count"].layers

        labels: list[Row] = [{"direction": "none", "sign": 0}]
        conditions: list[Condition] = [[]]
        generator = torch.Generator().manual_seed(0)
        for layer in layers:
            push = _push(indices[layer])
            pushes: dict[str, tuple[Positions, Tensor]] = {
                "count": (last_needles, push),
                "orthogonal": (last_needles, orthogonal_noise(push, F.normalize(push[None]), generator)),
                POSITIVE_CONTROL: (Span.ANSWER_QUERY, _push(totals[layer])),
            }
            for direction, (where, vector) in pushes.items():
                labels += [{"direction": direction, "sign": sign, "layer": layer} for sign in (1, -1)]
                conditions += [[Add("resid_post", where, layer, sign * vector)] for sign in (1, -1)]

        given, expected = outcomes.answers(context, asked, conditions), expected_counts(context, asked, conditions)
        clean, frames = given[0], []
        for label, answer, mean in zip(labels, given, expected, strict=True):
            moved = (label["sign"] * (answer["prediction"] - clean["prediction"]) > 0).to_numpy(float, na_value=0)
            shift = label["sign"] * (mean["expected"] - expected[0]["expected"])
            outcome = {"expected_shift": shift, "moved": pd.Series(moved).where(clean["valid"])}
            frames.append(answer.assign(**label, expected=mean["expected"], clean_correct=clean["correct"], **outcome))
        return {"steering.csv": stack(frames)}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        rows = tables["steering.csv"]
        for inputs, kept in (("all", rows), ("correct", rows[rows["clean_correct"]])):
            for (direction, layer), part in kept.groupby(["direction", "layer"], sort=False):
                keys = {"inputs": inputs, "direction": direction, "layer": layer}
                yield measured("expected_shift", bootstrap_mean(part["expected_shift"], part["block"]), **keys)
                yield measured("moved", proportion(part["moved"], part["block"]), **keys)
        for direction, pushed in rows.dropna(subset="layer").groupby("direction", sort=False):
            by_layer = [proportion(part["moved"], part["block"]) for _, part in pushed.groupby("layer")]
            yield measured("most_moved", greatest(by_layer), direction=direction)

    def show(self, results: Results) -> Iterator[Block]:
        groups = results.groups_with("moved")
        figure, panels = charts.grid(len(groups), len(MEASURES))
        for group, row in zip(groups, panels, strict=True):
            for (measure, title), axes in zip(MEASURES.items(), row, strict=True):
                rows = results.select(measure, group=group, inputs="all")
                charts.lines(axes, rows, "layer", "direction", share=measure == "moved")
                charts.label(axes, group, "layer", title)
        yield Chart(
            "steering",
            "Linear steering (the paper's Appendix D.2)",
            "The last needle is pushed one standard deviation up and down the ridge probe's direction, or as far "
            "in a random orthogonal one. A direction that the model uses moves the answer its way. The same "
            "method at the answer query shows whether such a push can move it at all.",
            "steering_summary.csv",
            figure,
        )


def _push(states: States) -> Tensor:
    """One standard deviation along the ridge probe's direction."""
    unit = torch.tensor(ridge_direction(states), dtype=torch.float32)
    return unit * (torch.tensor(states.features) @ unit).std()
