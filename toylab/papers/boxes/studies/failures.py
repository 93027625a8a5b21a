"""Does a global REMOVE lose objects that should stay, and does nulling its tag bring them back? Section 4.4.

1. In each of three scenarios, a REMOVE names an object that the queried box still holds at the end.
2. Degeneration is the share of answers that omit it. The controls have no REMOVE, or another object's.
3. Where it is omitted, the repair nulls the remove tag on its token.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import ClassVar

import pandas as pd

from toylab.methods.intervals import NO_DATA, paired_change, pooled_share, proportion
from toylab.papers.boxes.methods import nulling
from toylab.papers.boxes.methods.answers import boxes_task, count_objects, named_objects
from toylab.papers.boxes.methods.baselines import LEAST_EFFECT
from toylab.papers.boxes.methods.nulling import Case, Tagged
from toylab.papers.boxes.methods.tags import Pair, Readers, fit_readers
from toylab.papers.boxes.methods.trials import FEWEST_TRIALS, DesignedStudy
from toylab.papers.boxes.task.designs import SCENARIOS
from toylab.papers.boxes.task.example import BoxSpan
from toylab.papers.boxes.task.world import REMOVED, Story
from toylab.study import (
    Block,
    Chart,
    Claim,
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
    sweep,
    wording,
)
from toylab.tasks import SPLITS, Split

ROWS = "failures.csv"
REPAIRS = "failures_repair.csv"
SUMMARY = "failures_summary.csv"
KEYS = ["scenario", "prompt"]
PROMPTS = {"original": "with REMOVE", "without": "without REMOVE", "other object": "with another object's REMOVE"}
"""By their role in the design."""
SCENARIO_NAMES = {"no_op": "no-op", "shared_label": "shared label", "reintroduction": "reintroduction"}


def _loses(text: str, scenario: str, paper: str) -> Claim:
    """A model that any such REMOVE throws off also omits the object, with no global removal."""
    specific = Rule("A REMOVE of another object loses it less often", Quantity("specific", scenario=scenario), above=0)
    return Claim(
        text,
        Quantity("excess", scenario=scenario),
        above=LEAST_EFFECT,
        beyond=(specific,),
        mode="nonthinking",
        id=f"{scenario}_fails",
        phrase="how much more often the answer leaves the object out with the REMOVE than without",
        main=scenario == "no_op",
        paper=paper,
    )


def _repairs(text: str, scenario: str, paper: str) -> Claim:
    keys = {"scenario": scenario}
    return Claim(
        text,
        Quantity("exact_effect", **keys),
        above=LEAST_EFFECT,
        needs=(f"{scenario}_fails",),
        unless=partial(nulling.nothing_to_null, keys, keys),
        mode="nonthinking",
        id=f"{scenario}_repaired",
        phrase="how much more often nulling the tag repairs the answer than a random push does",
        main=scenario == "no_op",
        paper=paper,
    )


class Failures(DesignedStudy):
    name = "failures"
    title = "Failures of a global REMOVE"
    spans = (BoxSpan.OBJECT,)
    measures: ClassVar = {
        **Measure.each(
            ["scenario"],
            **nulling.AT_THE_BEST_LAYER,
            excess="degeneration with the REMOVE minus without",
            specific="degeneration with the REMOVE minus with that of another object",
        ),
        **Measure.each(
            KEYS,
            degeneration="share of answers that omit the object",
            accuracy="share of answers with just the right objects",
            precision="share of named objects that are right",
            recall="share of right objects that are named",
        ),
    }
    claims = (
        _loses("A REMOVE from the wrong box loses the object", "no_op", paper="degeneration 0.84"),
        _loses("Removing one of two namesakes loses the other", "shared_label", paper="degeneration 0.56"),
        _loses("An object that is removed and put back is lost", "reintroduction", paper="degeneration 0.62"),
        _repairs("Nulling the remove tag repairs the first", "no_op", paper="0.66"),
        _repairs("Nulling the remove tag repairs the second", "shared_label", paper="0.73"),
    )

    def measure(self, context: Context) -> Tables:
        frames = []
        repairable: dict[str, dict[Split, Tagged]] = {}
        for scenario in SCENARIOS:
            failed = {}
            for split in SPLITS:
                rows, failed[split] = _ask(context, scenario, split)
                frames.append(rows)
            if all(len(tagged.cases) >= FEWEST_TRIALS for tagged in failed.values()):
                repairable[scenario] = failed
        rows = stack(frames)
        if not rows["valid"].any():
            raise NotMeasurable("The model is too weak: none of its answers names an object.")
        lost = matching(rows, {"prompt": PROMPTS["without"]})["omitted"].mean()
        if lost > 0.5:
            context.notes.append(f"The model is weak: even with no REMOVE, {lost:.0%} of its answers omit the object.")

        repairs: list[pd.DataFrame] = []
        if repairable and not context.brief:
            with context.attempt("The repair"):
                repairs += _repair(context, repairable)
        return {ROWS: rows, REPAIRS: stack(repairs)}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        tested = matching(tables[ROWS], {"split": "evaluation"})
        shares = {"degeneration": "omitted", "accuracy": "correct"}
        yield from estimates(tested, shares, proportion, KEYS, blocks="trial")
        pooled = {"precision": ("hits", "claimed"), "recall": ("hits", "present")}
        yield from estimates(tested, pooled, pooled_share, KEYS, blocks="trial")
        for scenario, rows in tested.groupby("scenario", sort=False):
            omitted = rows.pivot_table("omitted", "trial", "prompt").astype(float)
            for measure, control in (("excess", "without"), ("specific", "other object")):
                changes = omitted[PROMPTS["original"]] - omitted[PROMPTS[control]]
                yield measured(measure, paired_change(changes, changes.index), scenario=scenario)
            repairs = matching(tables.get(REPAIRS, pd.DataFrame()), {"scenario": scenario})
            yield from _effects_of_repair(matching(rows, {"prompt": PROMPTS["original"]}), repairs, scenario)

    def findings(self, results: Results, group: str) -> Iterator[str]:
        with_remove = results.select("degeneration", group=group, scenario="no_op", prompt=PROMPTS["original"])
        without = results.select("degeneration", group=group, scenario="no_op", prompt=PROMPTS["without"])
        if wording.has_value(with_remove) and wording.has_value(without):
            yield (
                f"After a REMOVE from a box that does not hold the object, {wording.percent(with_remove)} of answers "
                f"leave it out of the box that does; without that REMOVE, {wording.percent(without)} do."
            )

    def show(self, results: Results) -> Iterator[Block]:
        named = results.pooled.replace({"scenario": SCENARIO_NAMES})
        yield Chart(
            "failures",
            "Three scenarios that tell a global REMOVE from a local one (the paper's Table 1)",
            "Degeneration is the share of answers that omit the object which should be in the queried box. Only its "
            "excess over the two controls is due to that object's REMOVE.",
            SUMMARY,
            facets(named, "degeneration", x="scenario", hue="prompt", kind="bars", share=True),
        )
        if results.groups_with("best"):
            repaired = {"best": "repaired", "exact_best": "repaired, with no further object"}
            yield Chart(
                "failures_repair",
                "The share of those failures that nulling repairs (the paper's Table 1)",
                "The repair nulls the tag on the object's token, in the layer that did best on other stories, and must "
                "keep the box's other objects.",
                SUMMARY,
                facets(named, repaired, x="scenario", hue="measure", kind="bars", share=True),
            )
        tabled = ("excess", "specific", "effect", "exact_effect", "found", "accuracy", "precision", "recall")
        yield Table(
            "Excess degeneration, the repair's effect over a random push, and the answers",
            charts.readable(pd.concat(map(results.select, tabled)), ["group", *KEYS, "detail"]),
            ROWS,
            folded=True,
        )


def _ask(context: Context, scenario: str, split: Split) -> tuple[pd.DataFrame, Tagged]:
    """The answers to a scenario and to its controls, and the trials in which the former omit the object."""
    task = boxes_task(context)
    trials = task.trials(scenario, split, 3 * task.settings.trials)
    roles = list(PROMPTS) if split == "evaluation" else ["original"]  # Only failures are of use in choosing a layer.
    frames, failed = [], []
    for role in roles:
        examples = trials.examples[role]
        (answers,) = named_objects(context, examples)
        judged = []
        for trial, (example, answer) in enumerate(zip(examples, answers, strict=True)):
            omitted = trials.objects["target"][trial] not in (answer or ())
            correct = answer == set(example.story.answer)
            judged.append({"valid": answer is not None, "correct": correct, "omitted": omitted})
            if omitted and role == "original":
                failed.append(Case(trial, example, _removed_pair(example.story), answer))
        rows = count_objects(examples, answers).join(pd.DataFrame(judged)).reset_index(names="trial")
        frames.append(rows.assign(scenario=scenario, split=split, prompt=PROMPTS[role]))
    return stack(frames), Tagged(failed, REMOVED)


def _removed_pair(story: Story) -> Pair:
    remove = next(phrase for phrase in story.phrases if phrase.kind == "remove")
    return remove.boxes[0], remove.objects[0]


def _repair(context: Context, failed: Mapping[str, Mapping[Split, Tagged]]) -> Iterator[pd.DataFrame]:
    """Every layer is tried on the selection split, and only the best on the evaluation split."""
    readers = fit_readers(context, "object", context.swept_layers(context.subject.reaching_layers))
    for scenario, by_split in failed.items():
        selection = by_split["selection"].known_to(context, readers)
        evaluation = by_split["evaluation"].known_to(context, readers)
        if not (selection.cases and evaluation.cases):
            continue
        tried = _null(context, selection, readers, ["tag"]).assign(split="selection")
        best = [nulling.best_layer(_judged(tried), outcome) for outcome in ("repaired", "exact_repaired", "found")]
        best_readers = {layer: reader for layer, reader in readers.items() if layer in best}
        tested = _null(context, evaluation, best_readers, ["tag", "random"]).assign(split="evaluation")
        yield stack([tried, tested]).assign(scenario=scenario)


def _null(context: Context, failed: Tagged, readers: Readers, methods: Sequence[str]) -> pd.DataFrame:
    conditions = failed.in_each_layer("object", readers, methods)
    rows = sweep(context, failed.cases, conditions, outcome=nulling.case_outcomes)
    return rows.merge(failed.found(context, "object", readers), on=["trial", "layer"])


def _judged(repairs: pd.DataFrame) -> pd.DataFrame:
    repaired = repairs["named"] & repairs["others"]
    return repairs.assign(repaired=repaired, exact_repaired=repaired & ~repairs["intruded"])


def _effects_of_repair(unedited: pd.DataFrame, repairs: pd.DataFrame, scenario: str) -> Iterator[Row]:
    if repairs.empty:
        are_few = unedited["omitted"].sum() < 2 * FEWEST_TRIALS
        reason = "too few failures to repair" if are_few else "no repair could be tried"
        yield measured("effect", NO_DATA, scenario=scenario, detail=reason)
        yield measured("exact_effect", NO_DATA, scenario=scenario, detail=reason)
        return
    repairs = _judged(repairs)
    yield from nulling.at_the_best_layer(repairs, "repaired", scenario=scenario)
    yield from nulling.found_at_best(repairs, scenario=scenario)
    if len(tested := nulling.tested_in_best_layer(repairs, "repaired")):
        now_right = matching(tested, {"method": "tag", "correct": True})["trial"]
        accuracy = proportion(unedited["correct"] | unedited["trial"].isin(now_right), unedited["trial"])
        yield measured("accuracy", accuracy, scenario=scenario, prompt="with REMOVE, failures nulled")
