"""Does a global REMOVE lose objects that should stay, and does nulling its tag bring them back? Section 4.4."""

from collections.abc import Iterator

import pandas as pd

from toylab.errors import NotMeasurable
from toylab.methods.intervals import NO_DATA, paired_change, pooled_share, proportion
from toylab.report import Block, Chart, Table
from toylab.studies import charts
from toylab.studies.boxes.common import FEWEST_TRIALS, DesignedStudy, answers, boxes_of, nonthinking, tally
from toylab.studies.boxes.nulling import Tagged, at_the_best_layer, in_the_best_layer
from toylab.studies.boxes.tags import fit_tags
from toylab.studies.claims import Claim
from toylab.studies.results import Results, Tables, matching
from toylab.studies.study import Context, Row, measured, stack
from toylab.tasks.boxes.designs import SCENARIOS
from toylab.tasks.boxes.world import REMOVED
from toylab.tasks.task import SPLITS, Split

PROMPTS = {"original": "with REMOVE", "without": "without REMOVE"}


def _play(context: Context, scenario: str, split: Split) -> tuple[pd.DataFrame, Tagged]:
    """The answers with and without the REMOVE, and the trials in which the former leave out the object."""
    task, frames = boxes_of(context), []
    trials = task.trials(scenario, split, 3 * task.settings.trials)
    for role, prompt in PROMPTS.items():
        examples = trials.examples[role]
        (said,) = answers(context, examples)
        rows = tally(examples, said).reset_index(names="trial")
        rows["valid"] = [names is not None for names in said]
        rows["correct"] = [names == set(e.story.answer) for e, names in zip(examples, said, strict=True)]
        rows["omitted"] = [
            name not in (names or ()) for name, names in zip(trials.objects["target"], said, strict=True)
        ]
        frames.append(rows.assign(scenario=scenario, split=split, prompt=prompt))
    numbers = frames[0].query("omitted")["trial"].tolist()
    failed = trials.only(numbers)
    removals = [next(p for p in example.story.phrases if p.kind == "remove") for example in failed.examples["original"]]
    pairs = [(phrase.boxes[0], phrase.objects[0]) for phrase in removals]
    return stack(frames), Tagged(failed.examples["original"], pairs, REMOVED, numbers)


class Failures(DesignedStudy):
    name = "failures"
    title = "Failures of a global REMOVE"
    spans = ("object",)
    claims = (
        Claim(
            "A REMOVE from the wrong box loses the object",
            "degeneration 0.84",
            nonthinking("excess", scenario="no_op"),
            above=0,
        ),
        Claim(
            "Removing one of two namesakes loses the other",
            "degeneration 0.56",
            nonthinking("excess", scenario="shared_label"),
            above=0,
        ),
        Claim(
            "An object that is removed and put back is lost",
            "degeneration 0.62",
            nonthinking("excess", scenario="reintroduction"),
            above=0,
        ),
        Claim("Nulling the remove tag repairs the first", "0.66", nonthinking("effect", scenario="no_op"), above=0),
        Claim(
            "Nulling the remove tag repairs the second", "0.73", nonthinking("effect", scenario="shared_label"), above=0
        ),
    )

    def measure(self, context: Context) -> Tables:
        played = {(scenario, split): _play(context, scenario, split) for scenario in SCENARIOS for split in SPLITS}
        rows = stack([answered for answered, _ in played.values()])
        if not rows["valid"].any():
            raise NotMeasurable("The model is too weak: none of its answers names an object.")
        if (lost := rows.loc[rows["prompt"] == PROMPTS["without"], "omitted"].mean()) > 0.5:
            context.notes.append(f"The model is weak: even with no REMOVE, {lost:.0%} of its answers omit the object.")
        failing = [s for s in SCENARIOS if min(len(played[s, split][1].pairs) for split in SPLITS) >= FEWEST_TRIALS]
        frames = []
        if failing and not context.brief:
            with context.attempt("The repair"):
                for layer, probes in fit_tags(context, "object", context.swept_layers(context.subject.reaching_layers)):
                    for (scenario, split), (_, tagged) in played.items():
                        if scenario in failing:
                            repairs = tagged.nulled(context, "object", layer, probes, ["tag", "random"])
                            frames += [repair.assign(scenario=scenario, split=split) for repair in repairs]
        return {"failures.csv": rows, "failures_repair.csv": stack(frames)}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        for scenario, rows in tables["failures.csv"].query("split == 'evaluation'").groupby("scenario", sort=False):
            omitted = []
            for prompt, part in rows.groupby("prompt", sort=False):
                trials, keys = part["trial"], {"scenario": scenario, "prompt": prompt}
                omitted.append(part["omitted"].to_numpy(float))
                yield measured("degeneration", proportion(part["omitted"], trials), **keys)
                yield measured("accuracy", proportion(part["correct"], trials), **keys)
                yield measured("precision", pooled_share(part["hits"], part["claimed"], trials), **keys)
                yield measured("recall", pooled_share(part["hits"], part["present"], trials), **keys)
            yield measured("excess", paired_change(omitted[0] - omitted[1], trials), scenario=scenario)
            repairs = matching(tables.get("failures_repair.csv", pd.DataFrame()), {"scenario": scenario})
            if repairs.empty:
                reason = (
                    "too few failures to repair" if omitted[0].sum() < 2 * FEWEST_TRIALS else "no repair could be tried"
                )
                yield measured("effect", NO_DATA, scenario=scenario, detail=reason)
                continue
            repairs = repairs.assign(repaired=repairs["named"] & repairs["others"])
            yield from at_the_best_layer(repairs, "repaired", scenario=scenario)
            if (tested := in_the_best_layer(repairs, "repaired")).size:
                fixed = tested.loc[(tested["method"] == "tag") & tested["correct"], "trial"]
                played = rows[rows["prompt"] == PROMPTS["original"]]
                after = proportion(played["correct"] | played["trial"].isin(fixed), played["trial"])
                yield measured("accuracy", after, scenario=scenario, prompt="with REMOVE, failures nulled")

    def show(self, results: Results) -> Iterator[Block]:
        groups = results.groups_with("degeneration")
        figure, panels = charts.grid(len(groups), 2, height=2.4)
        for group, (failing, repaired) in zip(groups, panels, strict=True):
            charts.bars(failing, results.select("degeneration", group=group), "scenario", "prompt")
            charts.label(failing, group, y="degeneration rate")
            charts.bars(repaired, results.select("best", group=group), "scenario")
            charts.label(repaired, "Of those failures, repaired")
        yield Chart(
            "failures",
            "Three scenarios that tell a global REMOVE from a local one (the paper's Table 1)",
            "Degeneration is the share of answers that omit the object which should be in the queried box. Only its "
            "excess over the same story without the REMOVE is due to the REMOVE. The repair nulls the tag on the "
            "object's token, in the layer that did best on other stories, and must keep the box's other objects.",
            "failures_summary.csv",
            figure,
        )
        shown = pd.concat([results.select(name) for name in ("excess", "effect", "accuracy", "precision", "recall")])
        yield Table(
            "Excess degeneration, the repair's effect over a random push, and the answers",
            charts.readable(shown, ["group", "measure", "scenario", "prompt", "detail"]),
            "failures.csv",
            folded=True,
        )
