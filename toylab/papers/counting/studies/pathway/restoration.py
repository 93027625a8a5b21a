"""Form: do the needles' states, put back into a prompt without needles, bring the count back? Eq. 5."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

import pandas as pd

from toylab.methods.intervals import bootstrap_mean
from toylab.methods.patching import read_layers
from toylab.papers.counting.studies.pathway.common import PathwayStudy, corrupted, expected_counts, in_parts
from toylab.study import Block, Chart, Context, Results, Row, Tables, charts, measured, stack
from toylab.study.results import without_copy
from toylab.subject import Replace
from toylab.tasks.example import Example
from toylab.tasks.spans import Span

REVERSE = "needles, reversed"
TRIAL = ["block", "input"]


class Restoration(PathwayStudy):
    name = "restoration"
    title = "Restoring the needles"
    measures: ClassVar = {
        "error": "the expected count's error, |E - N| / N",
        "effect": "the error that a patch removes, or adds if it is reversed",
        "damage": "the error without the needles minus with them",
        "early_effect": "the error removed by restoring the needles after the first layer",
        "early_over_ordinary": "the error removed by restoring the needles minus by restoring ordinary text",
        "fading": "the error removed after the first layer minus after the last that later tokens can read",
    }

    def measure(self, context: Context) -> Tables:
        asked, layers = self.asked(context), context.swept_layers()
        context.note_reach(layers)
        parts = in_parts(context, asked, len(layers))
        rows = stack([rows for part in parts for rows in _patched(context, part, layers)])
        return {"restoration.csv": rows.assign(reaches=rows["layer"].isin(context.subject.reaching_layers))}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        rows = tables["restoration.csv"]
        for patch, part in rows[rows["layer"].isna()].groupby("patch", sort=False):
            yield measured("error", bootstrap_mean(part["error"], part["block"]), patch=patch)
        for (patch, layer), part in rows.groupby(["patch", "layer"], sort=False):
            yield measured("effect", bootstrap_mean(part["effect"], part["block"]), patch=patch, layer=layer)
        errors = rows[rows["layer"].isna()].pivot(index=TRIAL, columns="patch", values="error")
        contrasts = {"damage": errors["corrupted"] - errors["clean"]}
        if len(reaching := rows[rows["reaches"]]):
            effects = reaching.pivot(index=TRIAL, columns=["patch", "layer"], values="effect")
            first, last = reaching["layer"].min(), reaching["layer"].max()
            contrasts["early_effect"] = effects["needles", first]
            contrasts["early_over_ordinary"] = effects["needles", first] - effects["ordinary text", first]
            if last > first:
                contrasts["fading"] = effects["needles", first] - effects["needles", last]
        for measure, values in contrasts.items():
            yield measured(measure, bootstrap_mean(values, values.index.get_level_values("block")))

    def show(self, results: Results) -> Iterator[Block]:
        groups = results.groups_with("effect")
        figure, panels = charts.grid(len(groups), 2, width_ratios=[2, 1])
        for group, (effects, errors) in zip(groups, panels, strict=True):
            rows = without_copy(results.select("effect", group=group), "patch", "needle ends", of="needles")
            charts.lines(effects, rows, "layer", "patch", share=False)
            charts.label(effects, group, "layer", "error removed, or added")
            charts.bars(errors, results.select("error", group=group), "patch", share=False)
            charts.label(errors, "unpatched", "prompt", "error, |E - N| / N")
        yield Chart(
            "restoration",
            "Needle span patching (the paper's Figure 3B)",
            "How much error goes when clean states enter the corrupted prompt, or comes when it is reversed. The "
            "controls are ordinary text, and the needles' ends if a needle has several tokens. If the bars on the "
            "right are alike, the model was not counting, and there is nothing to restore.",
            "restoration_summary.csv",
            figure,
        )


def _patched(context: Context, clean: Sequence[Example], layers: Sequence[int]) -> Iterator[pd.DataFrame]:
    spoilt = [corrupted(example) for example in clean]
    places = {
        "needles": [example.positions(Span.NEEDLE) for example in spoilt],
        "needle ends": [example.ends(Span.NEEDLE) for example in spoilt],
        "ordinary text": [example.positions("ordinary") for example in spoilt],
    }
    for unpatched, source, target, sign, patches in (
        ("corrupted", clean, spoilt, -1, places),
        ("clean", spoilt, clean, 1, {REVERSE: places["needles"]}),
    ):
        labels, conditions = [], []
        for patch, where in patches.items():
            for layer, states in read_layers(context.subject, source, "resid_post", where, layers).items():
                labels.append({"patch": patch, "layer": layer})
                conditions.append([Replace("resid_post", where, layer, states)])
        base, *frames = expected_counts(context, target, [[], *conditions])
        yield base.assign(patch=unpatched)
        for frame, label in zip(frames, labels, strict=True):
            yield frame.assign(**label, effect=sign * (frame["error"] - base["error"]))
