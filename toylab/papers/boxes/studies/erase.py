"""Does the model use its tags? Section 4.2.3 and Appendix H.10: the whole cross of Figure 9, with controls.

In stories with one operation, that operation's tag is nulled on the object's token or the box's, a layer at a time.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import ClassVar

import pandas as pd

from toylab.methods.intervals import bootstrap_mean, paired_change, proportion
from toylab.papers.boxes.methods import nulling
from toylab.papers.boxes.methods.baselines import LEAST_EFFECT
from toylab.papers.boxes.methods.nulling import ERRORS, METHODS, OUTCOME_NAMES, Tagged
from toylab.papers.boxes.methods.tags import TOKEN_NAMES, TOKENS, Readers, Token, fit_readers
from toylab.papers.boxes.methods.trials import DesignedStudy
from toylab.papers.boxes.task.designs import OPERATIONS
from toylab.papers.boxes.task.world import EXISTS, REMOVED, Story
from toylab.study import (
    Block,
    Chart,
    Claim,
    Conditions,
    Context,
    Measure,
    NotMeasurable,
    Quantity,
    Results,
    Row,
    Rule,
    Table,
    Tables,
    charts,
    estimates,
    facets,
    matching,
    measured,
    stack,
    wording,
)
from toylab.tasks import SPLITS, Split

ROWS = "erase.csv"
EVERY_LAYER = "erase_every_layer.csv"
SUMMARY = "erase_summary.csv"
KEYS = ["operation", "token"]
TAG_OF = {"put": EXISTS, "move_in": EXISTS, "remove": REMOVED, "move_out": REMOVED}
OPERATION_NAMES = {"put": "PUT", "move_in": "MOVE-IN", "remove": "REMOVE", "move_out": "MOVE-OUT"}
ON_THE_OBJECT = {"operation": "remove", "token": "object"}
ON_THE_BOX = {"operation": "remove", "token": "box_id"}


def _undoes(text: str, operation: str, token: str, id: str) -> Claim:
    nulled = {"operation": operation, "token": token}
    # A moved object's token cannot know which box it leaves, so its probes are tried on a REMOVE.
    probed = {"operation": "remove" if operation == "move_out" else operation, "token": token}
    return Claim(
        text,
        Quantity("exact_effect", **nulled),
        above=LEAST_EFFECT,
        unless=partial(nulling.nothing_to_null, nulled, probed),
        mode="nonthinking",
        id=id,
        phrase="how much more often nulling the tag undoes the operation than a random push does",
        paper="Figure 9",
    )


def _box_matters_otherwise(results: Results, group: str) -> str:
    means = results.per_run("success", group=group, method="mean", **ON_THE_BOX)
    if not (means["low"] > 0.1).any():
        return ""
    return f"the box's token itself is not idle: its mean state undoes up to {means['value'].max():.0%} of REMOVEs"


class Erase(DesignedStudy):
    name = "erase"
    title = "Erasing a tag"
    spans = TOKENS
    measures: ClassVar = {
        **Measure.each(KEYS, **nulling.AT_THE_BEST_LAYER),
        **Measure.each([*KEYS, "layer", "method"], **nulling.OUTCOMES),
        "every_layer_effect": Measure(
            "success with the tag nulled in every layer minus with a random push in each", by=KEYS
        ),
        "error": Measure("share of one kind among the answers with a wrong object", by=[*KEYS, "layer", "kind"]),
        "neighbour_chance": Measure(
            "share of the story's other objects that are neighbours of the answer's", by=[*KEYS, "layer"]
        ),
    }
    claims = (
        _undoes(
            "Without the remove tag on its token, a removed object returns", "remove", "object", id="removed_returns"
        ),
        _undoes("So does an object that was moved out", "move_out", "object", id="moved_out_returns"),
        Claim(
            "The remove tag on the box's token is idle",
            Quantity("effect", **ON_THE_BOX),
            below=0.1,
            also=(
                Rule(
                    "Nulling it in every layer at once does as little",
                    Quantity("every_layer_effect", **ON_THE_BOX),
                    below=0.1,
                ),
            ),
            needs=(
                Rule("Nulling works on the object's token", Quantity("exact_effect", **ON_THE_OBJECT), above=0.1),
                Rule("The probes find a remove tag on the box's token", Quantity("found", **ON_THE_BOX), above=0.5),
            ),
            caveat=_box_matters_otherwise,
            mode="nonthinking",
            id="box_tag_idle",
            phrase="how much more often nulling the box's tag brings the object back than a random push does",
            paper="Figure 9",
        ),
        _undoes("Without the exist tag on the box's token, a put object is lost", "put", "box_id", id="put_is_lost"),
    )

    def measure(self, context: Context) -> Tables:
        layers = context.swept_layers(context.subject.reaching_layers)
        solved = single_operations(context, OPERATIONS, SPLITS)
        one_layer, every_layer = [], []
        for token in TOKENS:
            readers = fit_readers(context, token, layers)
            for (operation, split), candidates in solved.items():
                tagged = candidates.known_to(context, readers)
                if not tagged.cases:
                    continue
                methods = list(METHODS) if split == "evaluation" else ["tag"]
                rows = tagged.undone(context, tagged.in_each_layer(token, readers, methods))
                rows = rows.assign(operation=operation, split=split)
                chances = {case.trial: _neighbour_chance(case.example.story) for case in tagged.cases}
                rows["neighbour_chance"] = rows["trial"].map(chances)
                rows = rows.merge(tagged.found(context, token, readers), on=["trial", "layer"])
                context.publish(rows)
                one_layer.append(rows)
                if split == "evaluation":
                    rows = tagged.undone(context, _in_all_layers(tagged, token, readers))
                    every_layer.append(rows.assign(operation=operation))
        return {ROWS: nulling.stack_trials(one_layer), EVERY_LAYER: stack(every_layer)}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        for (operation, token), rows in tables[ROWS].groupby(KEYS, sort=False):
            keys = {"operation": operation, "token": token}
            tested = matching(rows, {"split": "evaluation"})
            yield from nulling.outcome_shares(tested, by=["layer", "method"], **keys)
            yield from nulling.at_the_best_layer(rows, "success", **keys)
            yield from nulling.found_at_best(rows, **keys)
            if operation == "put":
                yield from _errors(matching(tested, {"method": "tag", "intruded": True}))
        if EVERY_LAYER in tables:
            for (operation, token), rows in tables[EVERY_LAYER].groupby(KEYS):
                changes = nulling.over_random(rows, "success")
                effect = paired_change(changes, changes.index)
                yield measured("every_layer_effect", effect, operation=operation, token=token)

    def explanation(self, results: Results, group: str) -> Iterator[str]:
        on_object = results.select("exact_best", group=group, **ON_THE_OBJECT)
        on_box = results.select("exact_best", group=group, **ON_THE_BOX)
        if wording.has_value(on_object) and wording.has_value(on_box):
            otherwise = _box_matters_otherwise(results, group)
            but = f" But {otherwise}." if otherwise else ""
            yield (
                f"Nulling the probes' remove tag undoes {wording.percent(on_object)} of REMOVEs on the object's token, "
                f"and {wording.percent(on_box)} on the box's.{but}"
            )

    def show(self, results: Results) -> Iterator[Block]:
        for index, group in enumerate(results.groups_with("success"), start=1):
            yield _cross_chart(results, group, index)
        effects = pd.concat(map(results.select, ("effect", "exact_effect", "every_layer_effect", "found")))
        yield Table(
            "What nulling does, at the layer chosen on the selection split",
            charts.readable(effects, ["group", *KEYS, "detail"]),
            ROWS,
            "That nulling does nothing at one token means something only if it works at another.",
        )
        if len(errors := results.select("error", token="object")):
            chance = results.select("neighbour_chance", token="object").assign(measure="error", kind="chance")
            yield Chart(
                "erase_errors",
                "What takes a put object's place (the paper's Figure 35)",
                "With the exist tag nulled on the object's token. An enumeration has three objects that follow one "
                "another in the story, and a neighbour is named just before or after one of the box's. Chance is that "
                "of a neighbour.",
                SUMMARY,
                facets(
                    stack([errors, chance]),
                    "error",
                    x="layer",
                    hue="kind",
                    share=True,
                    ylabel="share of answers with a wrong object",
                ),
            )


def single_operations(
    context: Context, operations: Sequence[str], splits: Sequence[Split]
) -> Mapping[tuple[str, Split], Tagged]:
    """Stories with one operation that the model gets right. An operation with too few in some split is left out."""
    solved = {}
    for operation in operations:
        with context.attempt(OPERATION_NAMES[operation]):
            by_split = {split: nulling.solved_cases(context, operation, split) for split in splits}
            for split, cases in by_split.items():
                solved[operation, split] = Tagged(cases, TAG_OF[operation])
    if not solved:
        raise NotMeasurable("The model is too weak: it gets too few stories with one operation right.")
    return solved


def _in_all_layers(tagged: Tagged, token: Token, readers: Readers) -> Conditions:
    conditions: Conditions = []
    for method in ("tag", "random"):
        edits = [tagged.edit(token, layer, reader, method) for layer, reader in readers.items()]
        conditions.append(({"token": token, "method": method}, edits))
    return conditions


def _neighbour_chance(story: Story) -> float:
    """How often a wrong object, drawn from the story at random, would be a neighbour."""
    return len(nulling.neighbours(story)) / max(len(story.mentioned) - len(story.answer), 1)


def _errors(wrong: pd.DataFrame) -> Iterator[Row]:
    by = [*KEYS, "layer"]
    for kind in ERRORS:
        rows = wrong.assign(kind=kind, is_of_kind=wrong["error"] == kind)
        yield from estimates(rows, {"error": "is_of_kind"}, proportion, [*by, "kind"], blocks="trial")
    yield from estimates(wrong, "neighbour_chance", bootstrap_mean, by, blocks="trial")


def _cross_chart(results: Results, group: str, index: int) -> Chart:
    curves = [
        results.select(outcome, group=group, method="tag").assign(edit="tag nulled", curve=name)
        for outcome, name in OUTCOME_NAMES.items()
    ]
    curves += [
        results.select("success", group=group, method=method).assign(edit="controls", curve=name)
        for method, name in METHODS.items()
        if method != "tag"
    ]
    rows = stack(curves).drop(columns="group").assign(measure="success")
    rows = rows.replace({"operation": OPERATION_NAMES, "token": TOKEN_NAMES})
    return Chart(
        f"erase_{index}",
        f"Nulling a tag in one layer: {group} (the paper's Figure 9)",
        "Success for all objects is that the operation is undone for its object while the box's original ones stay. "
        "The lower two rows have that success for a random push as large, the other tag, the mean state, and keeping "
        "the tag alone.",
        SUMMARY,
        facets(rows, "success", x="layer", hue="curve", row=["edit", "token"], col="operation", share=True, height=2.1),
    )
