"""Does a remove tag give way to more force? Appendix H.11: several layers at once, and pushes past the boundary."""

import math
from collections.abc import Iterator, Mapping
from typing import ClassVar

from toylab.methods.intervals import proportion
from toylab.papers.boxes.studies.common import DesignedStudy, layer_ranges
from toylab.papers.boxes.studies.erase import NAMES, OUTCOMES, Erase, single_operations
from toylab.papers.boxes.studies.nulling import Conditions, Tagged, some_trials
from toylab.papers.boxes.studies.tags import TOKEN_NAMES, TOKENS, TagProbes, Token, fit_tags
from toylab.study import Block, Chart, Context, Results, Row, Tables, charts, measured

OPERATIONS = ("remove", "move_out")
STRENGTHS = (1.0, 1.5, 2.0, 3.0)
PUSHES = {
    "remove tag negated": ("tag", -1),
    "random push as large": ("random", -1),
    "exist tag boosted": ("other tag", 1),
}


class EraseVariants(DesignedStudy):
    name = "erase_variants"
    title = "Erasing a remove tag with more force"
    draws: ClassVar = dict.fromkeys(OPERATIONS, 2)
    fits_tags = True
    spans = TOKENS
    measures: ClassVar = {outcome: Erase.measures[outcome] for outcome in OUTCOMES}

    def measure(self, context: Context) -> Tables:
        layers = context.swept_layers(context.subject.reaching_layers)
        sets, frames = single_operations(context, OPERATIONS, ["evaluation"]), []
        for token in TOKENS:
            probes = fit_tags(context, token, layers)
            for (operation, _), every in sets.items():
                if not (tagged := every.known_to(context, probes)).cases:
                    continue
                pushes = _pushes(tagged, token, probes) if operation == "remove" else []
                rows = tagged.outcomes(context, [*_ranges(tagged, token, probes), *pushes])
                frames.append(tagged.judged(rows).assign(operation=operation))
                context.publish(frames[-1])
        return {"erase_variants.csv": some_trials(frames)}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        columns = ["operation", "token", "method", "strength", "layer"]
        for values, rows in tables["erase_variants.csv"].groupby(columns, sort=False, dropna=False):
            keys = dict(zip(columns, values, strict=True))
            yield from (measured(outcome, proportion(rows[outcome], rows["trial"]), **keys) for outcome in OUTCOMES)

    def show(self, results: Results) -> Iterator[Block]:
        for index, group in enumerate(results.groups_with("success"), start=1):
            rows = results.select("success", group=group)
            ranges, pushes = rows[rows["strength"].isna()], rows[rows["strength"].notna()]
            operations, methods = list(ranges["operation"].unique()), list(pushes["method"].unique())
            figure, panels = charts.grid(len(TOKENS), len(operations) + len(methods), height=2.4)
            for token, row in zip(TOKENS, panels, strict=True):
                for operation, axes in zip(operations, row, strict=False):
                    part = ranges[(ranges["token"] == token) & (ranges["operation"] == operation)]
                    charts.lines(axes, part, "layer", "method")
                    charts.label(axes, f"{NAMES[operation]}, nulled\n{TOKEN_NAMES[token]}", "layer", "success")
                for method, axes in zip(methods, row[len(operations) :], strict=True):
                    part = pushes[(pushes["token"] == token) & (pushes["method"] == method)]
                    charts.lines(axes, part.astype({"strength": float}), "layer", "strength")
                    charts.label(axes, f"{method}\n{TOKEN_NAMES[token]}", "layer", "success")
            yield Chart(
                f"erase_variants_{index}",
                f"Several layers, and pushes: {group} (the paper's Figures 36 and 37)",
                "Success is that the removed object returns while the box's others stay. A push puts the state so "
                "many times as far from the direction's null space as it was, after a REMOVE. Each token is "
                "the other's positive control. The table has the two parts of success apart.",
                "erase_variants_summary.csv",
                figure,
            )


def _ranges(tagged: Tagged, token: Token, probes: Mapping[int, TagProbes]) -> Conditions:
    edits = {layer: tagged.edit(token, layer, own, "tag") for layer, own in probes.items()}
    return [
        ({"token": token, "layer": layer, "method": method, "strength": math.nan}, [edits[each] for each in among])
        for method, layer, among in layer_ranges(list(probes))
    ]


def _pushes(tagged: Tagged, token: Token, probes: Mapping[int, TagProbes]) -> Conditions:
    return [
        (
            {"token": token, "layer": layer, "method": name, "strength": strength},
            [tagged.edit(token, layer, own, method, sign * strength)],
        )
        for layer, own in probes.items()
        for name, (method, sign) in PUSHES.items()
        for strength in STRENGTHS
    ]
