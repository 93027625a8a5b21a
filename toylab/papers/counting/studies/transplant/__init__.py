"""Does a state copied from elsewhere take the count with it?"""

from collections.abc import Iterator
from typing import Any, ClassVar

import pandas as pd

from toylab.methods.intervals import NO_DATA, bootstrap_mean, paired_change, proportion
from toylab.papers.counting.studies.transplant import counter
from toylab.papers.counting.studies.transplant.answer import answer_estimates, answer_transplants
from toylab.papers.counting.studies.transplant.figures import PAIRS, show_transplants
from toylab.study import Block, Context, Results, Row, Study, Tables, measured, outcomes, wording
from toylab.tasks.spans import Span


class Transplant(Study):
    name = "transplant"
    title = "State transplants"
    spans = (Span.NEEDLE, Span.ANSWER_QUERY)
    counts_needles = True
    measures: ClassVar = {
        "follows_source": "how often the trace goes on from the source",
        "follows_source_by_direction": "how often the trace goes on from the source",
        "counter_effect": "how often the trace goes on from the source, transplant minus control",
        "counter_effect_by_direction": "how often the trace goes on from the source, transplant minus control",
        "keeps_following": "how often a step follows the source, given that all before it did",
        "logit_shift": "the shift of the next item's logits towards the source's, on the selection split",
        "agreement": "agreement with the source's answer",
        "source_count_match": "how often the answer is the source's count, where both were right",
        "match_apart": "how often the answer is the source's count, where both were right",
        "late_match_apart": "how often the answer is the source's count, patched at the last layer but one",
        "late_effect": "agreement with the source, patched at the last layer but one minus unpatched",
        "late_over_control": "agreement with the source, patched from it minus from the target's own count",
    }

    def measure(self, context: Context) -> Tables:
        tables = {}
        if context.has(Span.ITEM_CONTENT):
            with context.attempt("The counter-state transplant"):
                shifts = counter.logit_shifts(context)
                layer, qualified = counter.choose_layer(shifts)
                if not qualified:
                    context.notes.append(
                        f"No layer shifts the logits towards the source both ways. The best, L{layer}, is used."
                    )
                tables["transplant_selection.csv"] = shifts
                tables |= counter.continuations(context, layer)
        with context.attempt("The answer-state transplant"):
            tables |= answer_transplants(context)
            if tables["transplant_answer.csv"].empty:
                context.notes.append("The answer-state transplant was not measured. No source gives a valid answer.")
        return tables

    def estimate(self, tables: Tables) -> Iterator[Row]:
        if "transplant_selection.csv" in tables:
            shifts = tables["transplant_selection.csv"]
            for pairs, kept in zip(PAIRS, (shifts, shifts[shifts["same_character"]]), strict=True):
                for layer, part in kept.groupby("layer"):
                    shift = bootstrap_mean(part["shift"], part["input"], within_groups=True)
                    yield measured("logit_shift", shift, pairs=pairs, layer=layer)
        if "transplant_counter.csv" in tables:
            rows = tables["transplant_counter.csv"]
            clean = rows.query("condition == 'clean' and horizon == 1")
            informative = len(clean) > 0 and outcomes.beats_chance(clean.assign(correct=clean["follows_target"]))
            yield from _counter_estimates(rows, informative, pairs=PAIRS[0])
            yield from _counter_estimates(rows[rows["same_character"]], informative, pairs=PAIRS[1])
            for direction, part in rows[rows["horizon"] == 1].groupby("direction"):
                yield from _counter_estimates(part, informative, "_by_direction", direction=direction)
        if "transplant_steps.csv" in tables:
            steps = tables["transplant_steps.csv"].query("scope == 'item'")
            for (direction, step), part in steps.groupby(["direction", "step"]):
                share = proportion(part["follows_source"], part["input"])
                yield measured("keeps_following", share, direction=direction, step=step)
        if "transplant_answer.csv" in tables:
            yield from answer_estimates(tables)

    def findings(self, results: Results, group: str) -> Iterator[str]:
        keys: dict[str, Any] = {"group": group, "scope": "item", "horizon": 1, "condition": "self"}
        mixed, pure = (results.select("counter_effect", **keys, pairs=pairs) for pairs in PAIRS)
        if wording.has_value(mixed):
            layer = wording.detail(results, "follows_source", **keys, pairs=PAIRS[0])
            same = f", and by {wording.points(pure)} if both name the same character" if wording.has_value(pure) else ""
            yield (
                f"Copying one item's state in {layer} into its neighbour changes how often the trace goes on from the "
                f"copied item by {wording.points(mixed)}{same}."
            )
        elif wording.has_value(late := results.select("late_effect", group=group)):
            yield (
                "Copying the answer query's state from an input with one needle more or less, one layer from the end, "
                f"changes how often that input's answer is given by {wording.points(late)}."
                + _from_further(results.select("late_match_apart", group=group))
            )

    def show(self, results: Results) -> Iterator[Block]:
        return show_transplants(results, self.cited)


def _from_further(rows: pd.DataFrame) -> str:
    if not wording.has_value(rows):
        return ""
    return f" From counts that lie 3 or 5 apart, it gives the source's count in {wording.percent(rows)} of cases."


def _counter_estimates(rows: pd.DataFrame, informative: bool, suffix: str = "", **subset: str) -> Iterator[Row]:
    """Replicates are averaged within a pair, pairs within an input, and then inputs."""
    for (scope, horizon), trials in rows.groupby(["scope", "horizon"], sort=False):
        shares = trials.pivot_table("follows_source", ["input", "d", "k"], "condition", sort=False).astype(float)
        inputs, keys = shares.index.get_level_values("input"), {**subset, "scope": scope, "horizon": horizon}
        layer = f"L{trials['layer'].iloc[0]}"
        for condition in shares:
            share = proportion(shares[condition], inputs, within_groups=True)
            yield measured(f"follows_source{suffix}", share, **keys, condition=condition, detail=layer)
        for control in shares.columns.intersection(["self", "orthogonal"]):
            change = paired_change(shares["transplant"] - shares[control], inputs, within_groups=True)
            estimate, reason = (change, None) if informative else (NO_DATA, outcomes.AT_CHANCE)
            yield measured(f"counter_effect{suffix}", estimate, **keys, condition=control, detail=reason)
