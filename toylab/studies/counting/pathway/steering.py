"""Does a push along the running index's direction, at the last needle, move the answer? Appendix D.2."""

from collections.abc import Iterator

import torch

from toylab.errors import NotMeasurable
from toylab.methods.controls import orthogonal_noise
from toylab.methods.intervals import bootstrap_mean, proportion
from toylab.methods.probes import ridge_direction
from toylab.report import Block, Chart
from toylab.studies import charts, outcomes
from toylab.studies.counting.geometry import collect
from toylab.studies.counting.pathway.common import PathwayStudy, counts, expected_counts
from toylab.studies.results import Results, Tables
from toylab.studies.study import Context, Row, measured, stack
from toylab.subject import Add, Condition

STEERED_COUNT = 3
MEASURES = {"expected_shift": "shift of E, the intended way", "moved": "answers moved the intended way"}


class Steering(PathwayStudy):
    name = "steering"
    title = "Steering along the count"

    def measure(self, context: Context) -> Tables:
        asked, known, layers = self.asked(context), counts(context), context.swept_layers()
        if len(known) < 3:
            raise NotMeasurable("It needs a count with others on both sides.")
        context.note_reach(layers)
        count = min(known[1:-1], key=lambda inner: abs(inner - STEERED_COUNT))
        asked = [example for example in asked if example.labels["count"] == count]
        fullest = [example for example in context.examples("selection") if example.labels["count"] == known[-1]]
        where, generator = [example.spans["needle"][-1] for example in asked], torch.Generator().manual_seed(0)

        labels: list[Row] = [{"direction": "none", "sign": 0}]
        conditions: list[Condition] = [[]]
        for layer, states in collect(context.subject, fullest, "needle", layers)["running index"].layers.items():
            unit = torch.tensor(ridge_direction(states), dtype=torch.float32)
            push = unit * (torch.tensor(states.features) @ unit).std()
            for direction, vector in (("count", push), ("orthogonal", orthogonal_noise(push, unit[None], generator))):
                labels += [{"direction": direction, "sign": sign, "layer": layer} for sign in (1, -1)]
                conditions += [[Add("resid_post", where, layer, sign * vector)] for sign in (1, -1)]

        given, expected = outcomes.answers(context, asked, conditions), expected_counts(context, asked, conditions)
        frames = [
            answer.assign(
                **label,
                expected=mean["expected"],
                clean_correct=given[0]["correct"],
                expected_shift=label["sign"] * (mean["expected"] - expected[0]["expected"]),
                moved=(label["sign"] * (answer["prediction"] - given[0]["prediction"]) > 0)
                .fillna(False)
                .astype(float)
                .where(given[0]["valid"]),
            )
            for label, answer, mean in zip(labels, given, expected, strict=True)
        ]
        return {"steering.csv": stack(frames)}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        rows = tables["steering.csv"]
        for inputs, kept in (("all", rows), ("correct", rows[rows["clean_correct"]])):
            for (direction, layer), part in kept.groupby(["direction", "layer"], sort=False):
                keys = {"inputs": inputs, "direction": direction, "layer": layer}
                yield measured("expected_shift", bootstrap_mean(part["expected_shift"], part["block"]), **keys)
                yield measured("moved", proportion(part["moved"], part["block"]), **keys)

    def show(self, results: Results) -> Iterator[Block]:
        groups = results.groups_with("moved")
        figure, panels = charts.grid(len(groups), len(MEASURES))
        for group, row in zip(groups, panels, strict=True):
            for (measure, title), axes in zip(MEASURES.items(), row, strict=True):
                rows = results.select(measure, group=group, inputs="all")
                charts.lines(axes, rows, "layer", "direction", share=measure == "moved")
                charts.label(axes, f"{title}: {group}", "layer")
        yield Chart(
            "steering",
            "Linear steering (the paper's Appendix D.2)",
            "The last needle is pushed one standard deviation up and down the ridge probe's direction, or as far "
            "in a random orthogonal one. A direction that the model uses moves the answer its way. The table also "
            "has the inputs that were answered correctly alone.",
            "steering_summary.csv",
            figure,
        )
