"""Does nulling a tag work wherever in the story its operation stands? Appendix H.12."""

import itertools
from collections.abc import Iterator
from typing import ClassVar

import pandas as pd

from toylab.methods.intervals import proportion
from toylab.papers.boxes.studies import nulling
from toylab.papers.boxes.studies.common import DesignedStudy, boxes_of
from toylab.papers.boxes.studies.erase import OUTCOMES, Erase
from toylab.papers.boxes.studies.nulling import Case, Tagged
from toylab.papers.boxes.studies.tags import TOKEN_NAMES, TOKENS, fit_tags
from toylab.papers.boxes.task.world import EXISTS, REMOVED
from toylab.study import Block, Chart, Context, NotMeasurable, Results, Row, Tables, charts, measured
from toylab.tasks.task import SPLITS

TAG_NAMES = {EXISTS: "exist tag", REMOVED: "remove tag"}
KINDS = ("all", "no MOVE")


def _place(case: Case) -> Row:
    story = case.example.story
    (operation,) = story.local_operations
    tag = TAG_NAMES[operation.tags()[case.pair]]
    return {"trial": case.trial, "tag": tag, "kind": operation.kind, "phrase": story.phrases.index(operation) + 1}


class EraseAlong(DesignedStudy):
    name = "erase_along"
    title = "Erasing a tag along the story"
    draws: ClassVar = {"lone_operation": 12}
    fits_tags = True
    spans = TOKENS
    measures: ClassVar = {outcome: Erase.measures[outcome] for outcome in OUTCOMES}

    def check(self, context: Context) -> None:
        super().check(context)
        if not boxes_of(context).settings.operations:
            raise NotMeasurable("It needs stories with operations. Raise task.operations.")

    def measure(self, context: Context) -> Tables:
        layers = context.swept_layers(context.subject.reaching_layers)
        # The trials are shared out among the places, so evaluation needs more of them.
        cases = {
            split: nulling.answered_cases(context, "lone_operation", split, n)
            for split, n in zip(SPLITS, (1, 5), strict=True)
        }
        places = {split: pd.DataFrame(map(_place, cases[split])) for split in SPLITS}
        frames = []
        for token in TOKENS:
            probes = fit_tags(context, token, layers)
            for split, (tag, name) in itertools.product(SPLITS, TAG_NAMES.items()):
                own = list(itertools.compress(cases[split], places[split]["tag"] == name))
                if (tagged := Tagged(own, tag).known_to(context, probes)).cases:
                    methods = ["tag", "random"] if split == "evaluation" else ["tag"]
                    rows = tagged.judged(tagged.outcomes(context, tagged.nullings(token, probes, methods)))
                    frames.append(rows.assign(split=split).merge(places[split], on="trial"))
                    context.publish(frames[-1])
        rows = nulling.some_trials(frames)
        # A layer is chosen on one split and tested on the other.
        if rows.groupby(["token", "tag"])["split"].nunique().max() < len(SPLITS):
            raise NotMeasurable(nulling.UNSEEN)
        return {"erase_along.csv": rows}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        for (token, tag), rows in tables["erase_along.csv"].groupby(["token", "tag"]):
            best = nulling.in_the_best_layer(rows, "success")
            for kinds, kept in zip(KINDS, (best, best[best["kind"] != "move"]), strict=True):
                for (method, phrase, layer), part in kept.groupby(["method", "phrase", "layer"]):
                    keys = {"token": token, "tag": tag, "kinds": kinds, "method": method, "phrase": phrase}
                    for outcome in OUTCOMES:
                        yield measured(outcome, proportion(part[outcome], part["trial"]), **keys, detail=f"L{layer}")

    def show(self, results: Results) -> Iterator[Block]:
        columns = list(itertools.product(KINDS, TAG_NAMES.values()))
        for index, group in enumerate(results.groups_with("success"), start=1):
            figure, panels = charts.grid(len(TOKENS), len(columns), height=2.4)
            for token, row in zip(TOKENS, panels, strict=True):
                for (kinds, tag), axes in zip(columns, row, strict=True):
                    keys = {"group": group, "token": token, "tag": tag, "kinds": kinds}
                    curves = [
                        results.select(key, **keys, method="tag").assign(curve=name) for key, name in OUTCOMES.items()
                    ]
                    curves.append(results.select("success", **keys, method="random").assign(curve="random push"))
                    charts.lines(axes, pd.concat(curves), "phrase", "curve")
                    title = tag if kinds == "all" else f"{tag}, {kinds}"
                    charts.label(axes, f"{title}\n{TOKEN_NAMES[token]}", "number of the phrase", "success")
            yield Chart(
                f"erase_along_{index}",
                f"Nulling by the place of the operation: {group} (the paper's Figure 38)",
                "In whole stories that the model gets right, and in which one operation names the queried box. The "
                "layer is the one that did best on other stories. The random push is judged on all objects.",
                "erase_along_summary.csv",
                figure,
            )
