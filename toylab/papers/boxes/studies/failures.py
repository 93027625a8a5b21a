"""Does a global REMOVE lose objects that should stay, and does nulling its tag bring them back? Section 4.4."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import ClassVar

import pandas as pd

from toylab.methods.intervals import NO_DATA, paired_change, pooled_share, proportion
from toylab.papers.boxes.studies import nulling
from toylab.papers.boxes.studies.common import (
    FEWEST_TRIALS,
    LEAST_EFFECT,
    DesignedStudy,
    answers,
    boxes_of,
    nonthinking,
    tally,
)
from toylab.papers.boxes.studies.nulling import Case, Tagged
from toylab.papers.boxes.studies.tags import Pair, TagProbes, fit_tags
from toylab.papers.boxes.task.designs import SCENARIOS
from toylab.papers.boxes.task.example import BoxSpan
from toylab.papers.boxes.task.world import REMOVED, Story
from toylab.study import (
    Block,
    Chart,
    Claim,
    Context,
    NotMeasurable,
    Results,
    Row,
    Rule,
    Table,
    Tables,
    charts,
    matching,
    measured,
    stack,
    wording,
)
from toylab.tasks.task import SPLITS, Split

PROMPTS = {"original": "with REMOVE", "without": "without REMOVE", "other object": "with another object's REMOVE"}
NAMES = dict(zip(SCENARIOS, ("no-op", "shared label", "reintroduction"), strict=True))


def _play(context: Context, scenario: str, split: Split) -> tuple[pd.DataFrame, Tagged]:
    """The answers to a scenario and to its controls, and the trials in which the former leave out the object."""
    task, frames, failed = boxes_of(context), [], []
    trials = task.trials(scenario, split, 3 * task.settings.trials)
    targets = trials.objects["target"]
    for role, prompt in PROMPTS.items():
        if split == "selection" and role != "original":  # Only failures are of use in choosing a layer.
            continue
        examples = trials.examples[role]
        (said,) = answers(context, examples)
        rows = tally(examples, said).reset_index(names="trial")
        rows["valid"] = [names is not None for names in said]
        rows["correct"] = [names == set(e.story.answer) for e, names in zip(examples, said, strict=True)]
        rows["omitted"] = [name not in (names or ()) for name, names in zip(targets, said, strict=True)]
        frames.append(rows.assign(scenario=scenario, split=split, prompt=prompt))
        if role == "original":
            failed = [
                Case(i, examples[i], _removed(examples[i].story), said[i]) for i in rows.query("omitted")["trial"]
            ]
    return stack(frames), Tagged(failed, REMOVED)


def _removed(story: Story) -> Pair:
    remove = next(phrase for phrase in story.phrases if phrase.kind == "remove")
    return remove.boxes[0], remove.objects[0]


def _loses(text: str, scenario: str, rate: float) -> Claim:
    """A model that any such REMOVE throws off also omits the object, with no global removal."""
    specific = Rule(
        "A REMOVE of another object loses it less often", nonthinking("specific", scenario=scenario), above=0
    )
    excess = nonthinking("excess", scenario=scenario)
    return Claim(text, excess, paper=f"degeneration {rate}", above=LEAST_EFFECT, beyond=(specific,))


def _repairs(text: str, failure: Claim, rate: float) -> Claim:
    effect = nonthinking("exact_effect", **failure.quantity.keys)
    blind = partial(nulling.nothing_to_null, effect.keys, effect.keys)
    return Claim(text, effect, paper=str(rate), above=LEAST_EFFECT, needs=(failure,), unless=blind)


NO_OP = _loses("A REMOVE from the wrong box loses the object", "no_op", 0.84)
SHARED_LABEL = _loses("Removing one of two namesakes loses the other", "shared_label", 0.56)


class Failures(DesignedStudy):
    name = "failures"
    title = "Failures of a global REMOVE"
    draws: ClassVar = dict.fromkeys(SCENARIOS, 4)
    fits_tags = True
    spans = (BoxSpan.OBJECT,)
    measures: ClassVar = {
        **nulling.MEASURES,
        "degeneration": "share of answers that omit the object",
        "excess": "degeneration with the REMOVE minus without",
        "specific": "degeneration with the REMOVE minus with that of another object",
        "accuracy": "share of answers with just the right objects",
        "precision": "share of named objects that are right",
        "recall": "share of right objects that are named",
    }
    claims = (
        NO_OP,
        SHARED_LABEL,
        _loses("An object that is removed and put back is lost", "reintroduction", 0.62),
        _repairs("Nulling the remove tag repairs the first", NO_OP, 0.66),
        _repairs("Nulling the remove tag repairs the second", SHARED_LABEL, 0.73),
    )

    def measure(self, context: Context) -> Tables:
        played = {(scenario, split): _play(context, scenario, split) for scenario in SCENARIOS for split in SPLITS}
        rows = stack([answered for answered, _ in played.values()])
        if not rows["valid"].any():
            raise NotMeasurable("The model is too weak: none of its answers names an object.")
        if (lost := rows.loc[rows["prompt"] == PROMPTS["without"], "omitted"].mean()) > 0.5:
            context.notes.append(f"The model is weak: even with no REMOVE, {lost:.0%} of its answers omit the object.")
        failing = [s for s in SCENARIOS if min(len(played[s, split][1].cases) for split in SPLITS) >= FEWEST_TRIALS]
        repairs: list[pd.DataFrame] = []
        if failing and not context.brief:
            with context.attempt("The repair"):
                repairs += _repair(context, {key: tagged for key, (_, tagged) in played.items() if key[0] in failing})
        return {"failures.csv": rows, "failures_repair.csv": stack(repairs)}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        for scenario, rows in tables["failures.csv"].query("split == 'evaluation'").groupby("scenario", sort=False):
            for prompt, part in rows.groupby("prompt", sort=False):
                trials, keys = part["trial"], {"scenario": scenario, "prompt": prompt}
                yield measured("degeneration", proportion(part["omitted"], trials), **keys)
                yield measured("accuracy", proportion(part["correct"], trials), **keys)
                yield measured("precision", pooled_share(part["hits"], part["claimed"], trials), **keys)
                yield measured("recall", pooled_share(part["hits"], part["present"], trials), **keys)
            omitted = rows.pivot_table("omitted", "trial", "prompt").astype(float)
            for measure, control in (("excess", "without"), ("specific", "other object")):
                changes = omitted[PROMPTS["original"]] - omitted[PROMPTS[control]]
                yield measured(measure, paired_change(changes, changes.index), scenario=scenario)
            repairs = matching(tables.get("failures_repair.csv", pd.DataFrame()), {"scenario": scenario})
            yield from _repaired(rows[rows["prompt"] == PROMPTS["original"]], repairs, scenario)

    def findings(self, results: Results, group: str) -> Iterator[str]:
        rates = [
            results.select("degeneration", group=group, scenario="no_op", prompt=each) for each in PROMPTS.values()
        ]
        if all(map(wording.has_value, rates)):
            yield (
                f"After a REMOVE from a box that does not hold the object, {wording.percent(rates[0])} of answers "
                f"leave it out of the box that does; without that REMOVE, {wording.percent(rates[1])} do."
            )

    def show(self, results: Results) -> Iterator[Block]:
        def named(rows: pd.DataFrame) -> pd.DataFrame:
            return rows.assign(scenario=rows["scenario"].map(NAMES))

        groups = results.groups_with("degeneration")
        kinds = {"best": "repaired", "exact_best": "repaired, with no further object"}
        repairs = pd.concat([results.select(measure).assign(kind=kind) for measure, kind in kinds.items()])
        figure, panels = charts.grid(len(groups), 2 if len(repairs) else 1, height=2.6)
        for group, (failing, *repaired) in zip(groups, panels, strict=True):
            charts.bars(failing, named(results.select("degeneration", group=group)), "scenario", "prompt")
            charts.label(failing, group, "scenario", "degeneration rate")
            for axes in repaired:
                charts.bars(axes, named(matching(repairs, {"group": group})), "scenario", "kind")
                charts.label(axes, group, "scenario", "share of the failures")
        yield Chart(
            "failures",
            "Three scenarios that tell a global REMOVE from a local one (the paper's Table 1)",
            "Degeneration is the share of answers that omit the object which should be in the queried box. Only its "
            "excess over the two controls is due to that object's REMOVE. The repair nulls the tag on the object's "
            "token, in the layer that did best on other stories, and must keep the box's other objects.",
            "failures_summary.csv",
            figure,
        )
        shown = ("excess", "specific", "effect", "exact_effect", "found", "accuracy", "precision", "recall")
        yield Table(
            "Excess degeneration, the repair's effect over a random push, and the answers",
            charts.readable(pd.concat(map(results.select, shown)), ["group", "scenario", "prompt", "detail"]),
            "failures.csv",
            folded=True,
        )


def _repair(context: Context, failed: Mapping[tuple[str, Split], Tagged]) -> Iterator[pd.DataFrame]:
    """Every layer is tried on the selection split, and only the best on the evaluation split."""
    probes = fit_tags(context, "object", context.swept_layers(context.subject.reaching_layers))
    for scenario in dict.fromkeys(scenario for scenario, _ in failed):
        known, held_out = (failed[scenario, split].known_to(context, probes) for split in SPLITS)
        if not (known.cases and held_out.cases):
            continue
        tried = _nulled(context, known, probes, ["tag"]).assign(split="selection")
        best = [nulling.best_layer(_judged(tried), outcome) for outcome in ("repaired", "exact_repaired", "found")]
        chosen = {layer: own for layer, own in probes.items() if layer in best}
        tested = _nulled(context, held_out, chosen, ["tag", "random"])
        yield stack([tried, tested.assign(split="evaluation")]).assign(scenario=scenario)


def _nulled(context: Context, failed: Tagged, probes: Mapping[int, TagProbes], methods: Sequence[str]) -> pd.DataFrame:
    outcomes = failed.outcomes(context, failed.nullings("object", probes, methods))
    return outcomes.merge(failed.found(context, "object", probes), on=["trial", "layer"])


def _judged(repairs: pd.DataFrame) -> pd.DataFrame:
    repaired = repairs["named"] & repairs["others"]
    return repairs.assign(repaired=repaired, exact_repaired=repaired & ~repairs["intruded"])


def _repaired(played: pd.DataFrame, repairs: pd.DataFrame, scenario: str) -> Iterator[Row]:
    if repairs.empty:
        few = played["omitted"].sum() < 2 * FEWEST_TRIALS
        reason = "too few failures to repair" if few else "no repair could be tried"
        yield from (measured(name, NO_DATA, scenario=scenario, detail=reason) for name in ("effect", "exact_effect"))
        return
    repairs = _judged(repairs)
    yield from nulling.at_the_best_layer(repairs, "repaired", scenario=scenario)
    yield from nulling.found_at_best(repairs, scenario=scenario)
    if len(tested := nulling.in_the_best_layer(repairs, "repaired")):
        fixed = tested.loc[(tested["method"] == "tag") & tested["correct"], "trial"]
        after = proportion(played["correct"] | played["trial"].isin(fixed), played["trial"])
        yield measured("accuracy", after, scenario=scenario, prompt="with REMOVE, failures nulled")
