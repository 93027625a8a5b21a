"""Does the model use its tags? Section 4.2.3: the whole cross of Figure 9, with controls."""

import itertools
from collections.abc import Iterator

import numpy as np
import pandas as pd

from toylab.errors import NotMeasurable
from toylab.methods.intervals import proportion
from toylab.report import Block, Chart, Table
from toylab.studies import charts
from toylab.studies.boxes.common import DesignedStudy, answers, boxes_of, enough, nonthinking
from toylab.studies.boxes.nulling import METHODS, Tagged, at_the_best_layer
from toylab.studies.boxes.tags import TOKENS, fit_tags
from toylab.studies.claims import Claim
from toylab.studies.results import Results, Tables
from toylab.studies.study import Context, Row, measured, stack
from toylab.tasks.boxes.designs import OPERATIONS
from toylab.tasks.boxes.world import EXISTS, REMOVED
from toylab.tasks.task import SPLITS, Split

TAGS = dict(zip(OPERATIONS, (EXISTS, EXISTS, REMOVED, REMOVED), strict=True))
OUTCOMES = {"target": "target object", "others": "original objects", "success": "all objects"}


def _answered(context: Context, operation: str, split: Split) -> Tagged:
    task = boxes_of(context)
    trials = task.trials(operation, split, 2 * task.settings.trials)
    examples = trials.examples["original"]
    right = [said == set(e.story.answer) for e, said in zip(examples, answers(context, examples)[0], strict=True)]
    trials = enough(trials, np.array(right), task.settings.trials)
    examples = trials.examples["original"]
    pairs = [(example.story.query, name) for example, name in zip(examples, trials.objects["target"], strict=True)]
    return Tagged(examples, pairs, TAGS[operation], range(len(pairs)))


class Erase(DesignedStudy):
    name = "erase"
    title = "Erasing a tag"
    spans = TOKENS
    claims = (
        Claim(
            "Without the remove tag on its token, a removed object returns",
            "Figure 9",
            nonthinking("effect", operation="remove", token="object"),
            above=0,
        ),
        Claim(
            "So does an object that was moved out",
            "Figure 9",
            nonthinking("effect", operation="move_out", token="object"),
            above=0,
        ),
        Claim(
            "The remove tag on the box's token is idle",
            "Figure 9",
            nonthinking("effect", operation="remove", token="box_id"),
            below=0.1,
        ),
        Claim(
            "Without the exist tag on the box's token, a put object is lost",
            "Figure 9",
            nonthinking("effect", operation="put", token="box_id"),
            above=0,
        ),
    )

    def measure(self, context: Context) -> Tables:
        sets: dict[tuple[str, Split], Tagged] = {}
        for operation in OPERATIONS:
            with context.attempt(operation.upper().replace("_", "-")):
                sets |= {(operation, split): _answered(context, operation, split) for split in SPLITS}
        if not sets:
            raise NotMeasurable("The model is too weak: it gets too few stories with one operation right.")
        frames = []
        for token in TOKENS:
            for layer, probes in fit_tags(context, token, context.swept_layers(context.subject.reaching_layers)):
                for (operation, split), tagged in sets.items():
                    for rows in tagged.nulled(
                        context, token, layer, probes, METHODS if split == "evaluation" else ["tag"]
                    ):
                        target = rows["valid"] & (rows["named"] == (tagged.tag == REMOVED))
                        outcomes = {"target": target, "success": target & rows["others"]}
                        frames.append(rows.assign(operation=operation, split=split, **outcomes))
                        context.publish(frames[-1])
        return {"erase.csv": stack(frames)}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        for (operation, token), rows in (
            tables["erase.csv"].groupby(["operation", "token"], sort=False) if tables else ()
        ):
            keys, tested = {"operation": operation, "token": token}, rows[rows["split"] == "evaluation"]
            for (layer, method), part in tested.groupby(["layer", "method"], sort=False):
                for outcome in OUTCOMES:
                    yield measured(
                        outcome, proportion(part[outcome], part["trial"]), **keys, layer=layer, method=method
                    )
            yield from at_the_best_layer(rows, "success", **keys)

    def show(self, results: Results) -> Iterator[Block]:
        for index, group in enumerate(results.groups_with("success"), start=1):
            figure, panels = charts.grid(2 * len(TOKENS), len(OPERATIONS), height=2.1)
            for (row, token), (column, operation) in itertools.product(enumerate(TOKENS), enumerate(OPERATIONS)):
                keys = {"group": group, "operation": operation, "token": token}
                curves = [
                    results.select(key, **keys, method="tag").assign(curve=name) for key, name in OUTCOMES.items()
                ]
                charts.lines(panels[row, column], pd.concat(curves), "layer", "curve")
                charts.label(panels[row, column], f"{operation} at the {token}", "layer")
                charts.lines(panels[row + 2, column], results.select("success", **keys), "layer", "method")
                charts.label(panels[row + 2, column], f"{operation} at the {token}: controls", "layer")
            yield Chart(
                f"erase_{index}",
                f"Nulling a tag in one layer: {group} (the paper's Figure 9)",
                "Success is that the operation is undone for its object while the box's others stay. Below, that "
                "success beside a random push as large, the other tag, the mean state, and keeping the tag alone.",
                "erase_summary.csv",
                figure,
            )
        yield Table(
            "The tag less a random push, at the layer chosen on the selection split",
            charts.readable(results.select("effect"), ["group", "operation", "token", "detail"]),
            "erase.csv",
        )
