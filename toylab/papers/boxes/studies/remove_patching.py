"""Does a REMOVE say which object goes by its place in the description? Appendix H.14."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

import pandas as pd

from toylab.methods.intervals import proportion
from toylab.methods.patching import read_layers
from toylab.methods.readout import read_out
from toylab.papers.boxes.studies.common import (
    DesignedStudy,
    asked,
    boxes_of,
    layer_ranges,
    object_tokens,
    solved_trials,
)
from toylab.papers.boxes.task.example import BoxExample, BoxSpan
from toylab.study import Block, Chart, Context, Results, Row, Tables, charts, measured, stack
from toylab.subject import Replace
from toylab.tasks.spans import Span

PARTS = {"object": BoxSpan.OBJECT, "box": BoxSpan.BOX_ID, "full stop": BoxSpan.PUNCTUATION, "phrase": BoxSpan.PHRASE}
DONORS = {"reordered": "same object, other place", "counterfactual": "other object"}


def _last(examples: Sequence[BoxExample], span: str) -> list[list[int]]:
    """The REMOVE is the story's last phrase."""
    return [list(example.spans[span][-1]) for example in examples]


class RemovePatching(DesignedStudy):
    name = "remove_patching"
    title = "Patching a REMOVE"
    draws: ClassVar = {"other_removal": 4}
    spans = (Span.ANSWER_QUERY,)
    teacher_forced = True
    measures: ClassVar = {"returned": "share of trials in which the removed object is the likeliest token"}

    def measure(self, context: Context) -> Tables:
        subject = context.subject
        layers = context.swept_layers(subject.reaching_layers)
        trials = solved_trials(context, "other_removal", "evaluation", ["original", *DONORS], times=2)
        examples = asked(trials.examples["original"])
        removed = object_tokens(boxes_of(context), [(name,) for name in trials.objects["removed"]])
        ranges, frames = layer_ranges(layers), []
        for donor in DONORS:
            donors = [example.prompt() for example in trials.examples[donor]]
            for part, span in PARTS.items():
                where = _last(examples, span)
                states = read_layers(subject, donors, "resid_post", _last(donors, span), layers)
                patches = {layer: Replace("resid_post", where, layer, states[layer]) for layer in layers}
                conditions = [[patches[layer] for layer in among] for _, _, among in ranges]
                ranks = read_out(subject, examples, removed, conditions).rank[:, :, 0]
                for (method, layer, _), rank in zip(ranges, ranks, strict=True):
                    keys = {"donor": DONORS[donor], "part": part, "method": method, "layer": layer}
                    frames.append(pd.DataFrame({"trial": range(len(rank)), **keys, "returned": (rank == 1).numpy()}))
        return {"remove_patching.csv": stack(frames)}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        columns = ["donor", "part", "method", "layer"]
        for values, rows in tables["remove_patching.csv"].groupby(columns, sort=False):
            keys = dict(zip(columns, values, strict=True))
            yield measured("returned", proportion(rows["returned"], rows["trial"]), **keys)

    def show(self, results: Results) -> Iterator[Block]:
        for index, group in enumerate(results.groups_with("returned"), start=1):
            methods = results.select("returned", group=group)["method"].unique()
            figure, panels = charts.grid(len(DONORS), len(methods), height=2.4)
            for donor, row in zip(DONORS.values(), panels, strict=True):
                for method, axes in zip(methods, row, strict=True):
                    charts.lines(
                        axes, results.select("returned", group=group, donor=donor, method=method), "layer", "part"
                    )
                    charts.label(axes, f"{method}\ndonor: {donor}", "layer", "share that return")
            yield Chart(
                f"remove_patching_{index}",
                f"Patching the tokens of a REMOVE: {group} (the paper's Figure 40)",
                "Above, the donor removes the same object from another place in the box's description. If a REMOVE "
                "names a place, the other object goes, and the removed one returns. Below is the positive control, "
                "whose donor does remove the other object. With Thinking, the original's gold trace is given.",
                "remove_patching_summary.csv",
                figure,
            )
