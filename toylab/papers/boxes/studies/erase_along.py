"""Does nulling a tag work wherever in the story its operation stands? Appendix H.12.

The stories are whole ones, in which just one operation names the queried box.
"""

import itertools
from collections.abc import Iterator
from typing import ClassVar

import pandas as pd

from toylab.papers.boxes.methods import nulling
from toylab.papers.boxes.methods.answers import boxes_task
from toylab.papers.boxes.methods.nulling import OUTCOME_NAMES, Case, Tagged
from toylab.papers.boxes.methods.tags import TOKEN_NAMES, TOKENS, fit_readers
from toylab.papers.boxes.methods.trials import DesignedStudy
from toylab.papers.boxes.task.world import EXISTS, REMOVED
from toylab.study import Block, Chart, Context, Measure, NotMeasurable, Results, Row, Tables, facets, stack
from toylab.tasks import SPLITS, Split

ROWS = "erase_along.csv"
TAG_NAMES = {EXISTS: "exist tag", REMOVED: "remove tag"}
TIMES: dict[Split, int] = {"selection": 1, "evaluation": 5}
"""As multiples of `task.trials`. The trials are shared out among the places, so evaluation needs more of them."""


class EraseAlong(DesignedStudy):
    name = "erase_along"
    title = "Erasing a tag along the story"
    spans = TOKENS
    measures: ClassVar = Measure.each(["token", "tag", "kinds", "method", "phrase"], **nulling.OUTCOMES)

    def check(self, context: Context) -> None:
        super().check(context)
        if not boxes_task(context).settings.operations:
            raise NotMeasurable("It needs stories with operations. Raise task.operations.")

    def measure(self, context: Context) -> Tables:
        layers = context.swept_layers(context.subject.reaching_layers)
        solved = {split: nulling.solved_cases(context, "lone_operation", split, TIMES[split]) for split in SPLITS}
        frames = []
        for token in TOKENS:
            readers = fit_readers(context, token, layers)
            for split, tag in itertools.product(SPLITS, TAG_NAMES):
                cases = [case for case in solved[split] if _tag_of(case) == tag]
                tagged = Tagged(cases, tag).known_to(context, readers)
                if not tagged.cases:
                    continue
                methods = ["tag", "random"] if split == "evaluation" else ["tag"]
                rows = tagged.undone(context, tagged.in_each_layer(token, readers, methods)).assign(split=split)
                rows = rows.merge(pd.DataFrame(map(_about_its_operation, tagged.cases)), on="trial")
                context.publish(rows)
                frames.append(rows)
        rows = nulling.stack_trials(frames)
        # A layer is chosen on one split and tested on the other.
        if rows.groupby(["token", "tag"])["split"].nunique().max() < len(SPLITS):
            raise NotMeasurable(nulling.UNSEEN)
        return {ROWS: rows}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        for (token, tag), rows in tables[ROWS].groupby(["token", "tag"]):
            tested = nulling.tested_in_best_layer(rows, "success")
            detail = f"L{nulling.best_layer(rows, 'success')}"
            for kinds, kept in (("all", tested), ("no MOVE", tested[tested["kind"] != "move"])):
                keys = {"token": token, "tag": tag, "kinds": kinds}
                yield from nulling.outcome_shares(kept, by=["method", "phrase"], sort=True, **keys, detail=detail)

    def show(self, results: Results) -> Iterator[Block]:
        for index, group in enumerate(results.groups_with("success"), start=1):
            curves = [
                results.select(outcome, group=group, method="tag").assign(curve=name)
                for outcome, name in OUTCOME_NAMES.items()
            ]
            curves.append(results.select("success", group=group, method="random").assign(curve="random push"))
            rows = stack(curves).drop(columns="group").assign(measure="success").replace({"token": TOKEN_NAMES})
            yield Chart(
                f"erase_along_{index}",
                f"Nulling by the place of the operation: {group} (the paper's Figure 38)",
                "In whole stories that the model gets right, and in which one operation names the queried box. The "
                "layer is the one that did best on other stories. The random push is judged on all objects.",
                "erase_along_summary.csv",
                facets(rows, "success", x="phrase", hue="curve", row="token", col=["tag", "kinds"], share=True),
            )


def _tag_of(case: Case) -> int:
    (operation,) = case.example.story.local_operations
    return operation.tags()[case.pair]


def _about_its_operation(case: Case) -> Row:
    story = case.example.story
    (operation,) = story.local_operations
    place = story.phrases.index(operation) + 1
    return {"trial": case.trial, "tag": TAG_NAMES[_tag_of(case)], "kind": operation.kind, "phrase": place}
