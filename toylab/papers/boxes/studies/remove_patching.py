"""Does a REMOVE say which object goes by its place in the description? Appendix H.14.

The states of the story's last phrase, a REMOVE, are replaced by a donor's, and we ask if the removed object returns.
"""

from collections.abc import Iterator, Sequence
from typing import ClassVar

from toylab.methods import read_layers, read_out
from toylab.methods.intervals import proportion
from toylab.papers.boxes.methods.answers import boxes_task, object_tokens
from toylab.papers.boxes.methods.trials import DesignedStudy, layer_ranges, solved_trials
from toylab.papers.boxes.task.example import BoxExample, BoxSpan
from toylab.study import Block, Chart, Context, Measure, Results, Row, Tables, estimates, facets, outcomes, stack, sweep
from toylab.subject import Condition, Replace
from toylab.tasks import Span

ROWS = "remove_patching.csv"
KEYS = ("donor", "part", "method", "layer")
PARTS = {"object": BoxSpan.OBJECT, "box": BoxSpan.BOX_ID, "full stop": BoxSpan.PUNCTUATION, "phrase": BoxSpan.PHRASE}
DONORS = {"reordered": "same object, other place", "counterfactual": "other object"}
"""By their role in the design."""


class RemovePatching(DesignedStudy):
    name = "remove_patching"
    title = "Patching a REMOVE"
    spans = (Span.ANSWER_QUERY,)
    teacher_forced = True
    measures: ClassVar = {
        "returned": Measure("share of trials in which the removed object is the likeliest token", by=KEYS)
    }

    def measure(self, context: Context) -> Tables:
        subject = context.subject
        layers = context.swept_layers(subject.reaching_layers)
        trials = solved_trials(context, "other_removal", "evaluation", ["original", *DONORS], times=2)
        examples = outcomes.through_answer_query(trials.examples["original"])
        removed = object_tokens(boxes_task(context), [(name,) for name in trials.objects["removed"]])

        def returned(context: Context, examples: Sequence[BoxExample], edits: Sequence[Condition]) -> Iterator[Row]:
            for ranks in read_out(context.subject, examples, removed, edits).rank:
                yield {"trial": range(len(examples)), "returned": (ranks[:, 0] == 1).numpy()}

        frames = []
        for role, donor in DONORS.items():
            donors = [example.prompt() for example in trials.examples[role]]
            for part, span in PARTS.items():
                states = read_layers(subject, donors, "resid_post", _in_last_phrase(donors, span), layers)
                where = _in_last_phrase(examples, span)
                patches = {layer: Replace("resid_post", where, layer, states[layer]) for layer in layers}
                conditions = [
                    ({"donor": donor, "part": part, **labels}, [patches[layer] for layer in edited])
                    for labels, edited in layer_ranges(layers)
                ]
                frames.append(sweep(context, examples, conditions, outcome=returned))
        return {ROWS: stack(frames)[["trial", *KEYS, "returned"]]}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        return estimates(tables[ROWS], "returned", proportion, by=KEYS, blocks="trial")

    def show(self, results: Results) -> Iterator[Block]:
        for index, group in enumerate(results.groups_with("returned"), start=1):
            rows = results.select("returned", group=group).drop(columns="group")
            yield Chart(
                f"remove_patching_{index}",
                f"Patching the tokens of a REMOVE: {group} (the paper's Figure 40)",
                "Above, the donor removes the same object from another place in the box's description. If a REMOVE "
                "names a place, the other object goes, and the removed one returns. Below is the positive control, "
                "whose donor does remove the other object. With Thinking, the original's gold trace is given.",
                "remove_patching_summary.csv",
                facets(rows, "returned", x="layer", hue="part", row="donor", col="method", share=True),
            )


def _in_last_phrase(examples: Sequence[BoxExample], span: str) -> list[list[int]]:
    return [list(example.spans[span][-1]) for example in examples]
