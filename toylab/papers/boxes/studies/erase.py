"""Does the model use its tags? Section 4.2.3 and Appendix H.10: the whole cross of Figure 9, with controls."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import ClassVar

import pandas as pd

from toylab.methods.intervals import bootstrap_mean, paired_change, proportion
from toylab.papers.boxes.studies import nulling
from toylab.papers.boxes.studies.common import LEAST_EFFECT, DesignedStudy, nonthinking
from toylab.papers.boxes.studies.nulling import ERRORS, METHODS, Tagged
from toylab.papers.boxes.studies.tags import TOKEN_NAMES, TOKENS, TagProbes, Token, fit_tags
from toylab.papers.boxes.task.designs import OPERATIONS
from toylab.papers.boxes.task.world import EXISTS, REMOVED, Story
from toylab.study import (
    Block,
    Chart,
    Claim,
    Context,
    NotMeasurable,
    Quantity,
    Results,
    Row,
    Rule,
    Table,
    Tables,
    charts,
    measured,
    stack,
    wording,
)
from toylab.tasks.task import SPLITS, Split

TAGS = dict(zip(OPERATIONS, (EXISTS, EXISTS, REMOVED, REMOVED), strict=True))
NAMES = {operation: operation.upper().replace("_", "-") for operation in OPERATIONS}
OUTCOMES = {"target": "target object", "others": "original objects", "success": "all objects"}
CONTROLS = dict(zip(METHODS, ("tag nulled", "random push", "other tag nulled", "mean state", "tag alone"), strict=True))
Sets = Mapping[tuple[str, Split], Tagged]


def single_operations(context: Context, operations: Sequence[str], splits: Sequence[Split]) -> Sets:
    """Stories with one operation that the model gets right."""
    sets: dict[tuple[str, Split], Tagged] = {}
    for operation in operations:
        with context.attempt(NAMES[operation]):
            cases = {split: nulling.answered_cases(context, operation, split) for split in splits}
            sets |= {(operation, split): Tagged(cases[split], TAGS[operation]) for split in splits}
    if not sets:
        raise NotMeasurable("The model is too weak: it gets too few stories with one operation right.")
    return sets


def _undoes(text: str, operation: str, token: str) -> Claim:
    effect = nonthinking("exact_effect", operation=operation, token=token)
    # A moved object's token cannot know which box it leaves, so its probes are tried on a REMOVE.
    probed = {"operation": operation.replace("move_out", "remove"), "token": token}
    return Claim(
        text, effect, paper="Figure 9", above=LEAST_EFFECT, unless=partial(nulling.nothing_to_null, effect.keys, probed)
    )


def _matters_otherwise(results: Results, group: str) -> str:
    means = results.per_run("success", group=group, operation="remove", token="box_id", method="mean")
    if means.empty or not means["low"].max() > 0.1:
        return ""
    return f"the box's token itself is not idle: its mean state undoes up to {means['value'].max():.0%} of REMOVEs"


def _at_the_box(measure: str) -> Quantity:
    return nonthinking(measure, operation="remove", token="box_id")


IDLE = Claim(
    "The remove tag on the box's token is idle",
    _at_the_box("effect"),
    paper="Figure 9",
    below=0.1,
    also=(Rule("Nulling it in every layer at once does as little", _at_the_box("every_layer_effect"), below=0.1),),
    needs=(
        Rule(
            "Nulling works on the object's token",
            nonthinking("exact_effect", operation="remove", token="object"),
            above=0.1,
        ),
        Rule("The probes find a remove tag on the box's token", _at_the_box("found"), above=0.5),
    ),
    caveat=_matters_otherwise,
)


class Erase(DesignedStudy):
    name = "erase"
    title = "Erasing a tag"
    draws: ClassVar = dict.fromkeys(OPERATIONS, 4)
    fits_tags = True
    spans = TOKENS
    measures: ClassVar = {
        **nulling.MEASURES,
        "target": "share of trials in which the operation is undone for its object",
        "others": "share of trials in which the box's other objects stay",
        "success": "share of trials with both",
        "every_layer_effect": "success with the tag nulled in every layer minus with a random push in each",
        "error": "share of one kind among the answers with a wrong object",
        "neighbour_chance": "share of the story's other objects that are neighbours of the answer's",
    }
    claims = (
        _undoes("Without the remove tag on its token, a removed object returns", "remove", "object"),
        _undoes("So does an object that was moved out", "move_out", "object"),
        IDLE,
        _undoes("Without the exist tag on the box's token, a put object is lost", "put", "box_id"),
    )

    def measure(self, context: Context) -> Tables:
        layers = context.swept_layers(context.subject.reaching_layers)
        sets = single_operations(context, OPERATIONS, SPLITS)
        single, together = zip(*(_erase(context, sets, token, layers) for token in TOKENS), strict=True)
        return {"erase.csv": nulling.some_trials(single), "erase_every_layer.csv": stack(together)}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        for (operation, token), rows in tables["erase.csv"].groupby(["operation", "token"], sort=False):
            keys, tested = {"operation": operation, "token": token}, rows[rows["split"] == "evaluation"]
            for (layer, method), part in tested.groupby(["layer", "method"], sort=False):
                for outcome in OUTCOMES:
                    share = proportion(part[outcome], part["trial"])
                    yield measured(outcome, share, **keys, layer=layer, method=method)
            yield from nulling.at_the_best_layer(rows, "success", **keys)
            yield from nulling.found_at_best(rows, **keys)
            if operation == "put":
                yield from _errors(tested[(tested["method"] == "tag") & tested["intruded"]], **keys)
        every_layer = tables.get("erase_every_layer.csv")
        for (operation, token), rows in () if every_layer is None else every_layer.groupby(["operation", "token"]):
            changes = nulling.over_random(rows, "success")
            yield measured(
                "every_layer_effect", paired_change(changes, changes.index), operation=operation, token=token
            )

    def findings(self, results: Results, group: str) -> Iterator[str]:
        nulled = [results.select("exact_best", group=group, operation="remove", token=token) for token in TOKENS]
        if all(map(wording.has_value, nulled)):
            otherwise = _matters_otherwise(results, group)
            yield (
                f"Nulling the probes' remove tag undoes {wording.percent(nulled[0])} of REMOVEs on the object's token, "
                f"and {wording.percent(nulled[1])} on the box's.{f' But {otherwise}.' if otherwise else ''}"
            )

    def show(self, results: Results) -> Iterator[Block]:
        for index, group in enumerate(results.groups_with("success"), start=1):
            yield _cross_chart(results, group, index)
        effects = pd.concat(
            [results.select(name) for name in ("effect", "exact_effect", "every_layer_effect", "found")]
        )
        yield Table(
            "What nulling does, at the layer chosen on the selection split",
            charts.readable(effects, ["group", "operation", "token", "detail"]),
            "erase.csv",
            "That nulling does nothing at one token means something only if it works at another.",
        )
        if groups := results.groups_with("error", token="object"):
            yield _error_chart(results, groups)


def _erase(context: Context, sets: Sets, token: Token, layers: Sequence[int]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The outcomes at one token: in each layer, and in all layers at once."""
    probes, single, together = fit_tags(context, token, layers), [], []
    for (operation, split), every in sets.items():
        if not (tagged := every.known_to(context, probes)).cases:
            continue
        conditions = tagged.nullings(token, probes, METHODS if split == "evaluation" else ["tag"])
        rows = tagged.judged(tagged.outcomes(context, conditions)).assign(operation=operation, split=split)
        single.append(rows.merge(_facts(context, tagged, token, probes), on=["trial", "layer"]))
        context.publish(single[-1])
        if split == "evaluation":
            at_once = [
                ({"token": token, "method": method}, [tagged.edit(token, *each, method) for each in probes.items()])
                for method in ("tag", "random")
            ]
            together.append(tagged.judged(tagged.outcomes(context, at_once)).assign(operation=operation))
    return stack(single), stack(together)


def _facts(context: Context, tagged: Tagged, token: Token, probes: Mapping[int, TagProbes]) -> pd.DataFrame:
    trials = pd.DataFrame(
        {"trial": case.trial, "neighbour_chance": _neighbour_chance(case.example.story)} for case in tagged.cases
    )
    return trials.merge(tagged.found(context, token, probes), on="trial")


def _neighbour_chance(story: Story) -> float:
    return len(nulling.neighbours(story)) / max(len(story.mentioned) - len(story.answer), 1)


def _errors(wrong: pd.DataFrame, **keys: object) -> Iterator[Row]:
    for layer, rows in wrong.groupby("layer"):
        for kind in ERRORS:
            yield measured("error", proportion(rows["error"] == kind, rows["trial"]), **keys, layer=layer, kind=kind)
        yield measured("neighbour_chance", bootstrap_mean(rows["neighbour_chance"], rows["trial"]), **keys, layer=layer)


def _cross_chart(results: Results, group: str, index: int) -> Chart:
    operations = [
        operation for operation in OPERATIONS if len(results.select("success", group=group, operation=operation))
    ]
    figure, panels = charts.grid(2 * len(TOKENS), len(operations), height=2.1)
    for token, outcomes, controls in zip(TOKENS, panels[:2], panels[2:], strict=True):
        for operation, above, below in zip(operations, outcomes, controls, strict=True):
            keys = {"group": group, "operation": operation, "token": token}
            title = f"{NAMES[operation]}, {TOKEN_NAMES[token]}"
            curves = [results.select(key, **keys, method="tag").assign(curve=name) for key, name in OUTCOMES.items()]
            charts.lines(above, pd.concat(curves), "layer", "curve")
            charts.label(above, title, "layer", "success, tag nulled")
            others = results.select("success", **keys)
            others = others[others["method"] != "tag"]
            charts.lines(below, others.assign(method=others["method"].map(CONTROLS)), "layer", "method")
            charts.label(below, title, "layer", "success of the controls")
    return Chart(
        f"erase_{index}",
        f"Nulling a tag in one layer: {group} (the paper's Figure 9)",
        "Success for all objects is that the operation is undone for its object while the box's original ones stay. "
        "The lower two rows have that success for a random push as large, the other tag, the mean state, and keeping "
        "the tag alone.",
        "erase_summary.csv",
        figure,
    )


def _error_chart(results: Results, groups: Sequence[str]) -> Chart:
    figure, (panels,) = charts.grid(1, len(groups))
    for group, axes in zip(groups, panels, strict=True):
        chance = results.select("neighbour_chance", group=group, token="object").assign(kind="chance")
        charts.lines(axes, pd.concat([results.select("error", group=group, token="object"), chance]), "layer", "kind")
        charts.label(axes, group, "layer", "share of answers with a wrong object")
    return Chart(
        "erase_errors",
        "What takes a put object's place (the paper's Figure 35)",
        "With the exist tag nulled on the object's token. An enumeration has three objects that follow one another "
        "in the story, and a neighbour is named just before or after one of the box's. Chance is that of a neighbour.",
        "erase_summary.csv",
        figure,
    )
