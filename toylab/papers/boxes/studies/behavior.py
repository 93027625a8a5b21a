"""Does the model know what is in a box? The common study of behaviour, with sets of objects and the first token."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

import pandas as pd

from toylab.methods.intervals import Estimate, bootstrap_mean, difference, paired_change, pooled_share, proportion
from toylab.papers.boxes.studies.common import (
    COMPETENT,
    LEAST_EFFECT,
    OVER_GUESSING,
    answered,
    boxes_of,
    nonthinking,
    over_guessing,
    stories_of,
    tally,
)
from toylab.papers.boxes.task.example import BoxExample
from toylab.papers.boxes.task.world import Story
from toylab.studies.behavior import Behavior, scored_with_text
from toylab.study import (
    Block,
    Chart,
    Claim,
    Context,
    NotMeasurable,
    Results,
    Row,
    Table,
    Tables,
    charts,
    measured,
    stack,
)

OF_A_SET = {
    "accuracy": "free-running accuracy",
    "precision": "share of named objects that are right",
    "recall": "share of right objects that are named",
    "first_token": "share of inputs in which the likeliest first token is a right object",
    "top_k": "share of the k right objects that are among the k likeliest first tokens",
    "logit": "mean logit of the right objects as the first token",
    "rank": "mean rank of the right objects as the first token",
}
"""What is measured on all inputs, and again for each number and kind of operation."""
DRAWN = ("accuracy", "precision", "recall", "first_token")
KINDS = ("none", "put", "move in", "remove", "move out", "mixed")


class TrackingBehavior(Behavior):
    measures: ClassVar = {
        **Behavior.measures,
        **OVER_GUESSING,
        **{name + part: text for name, text in OF_A_SET.items() for part in ("", "_by_operations", "_by_kind")},
        "accuracy_if_not_empty": "accuracy where the box is not empty",
        "accuracy_by_nouns": "accuracy by the paper's rule, which looks only at the nouns named",
        "cost_of_operations": "accuracy with no operation on the queried box minus with some",
        "matched_cost": "accuracy with no operation on the queried box minus with some, in matched stories",
        "first_token_lead": "first-token accuracy minus set accuracy, where the box is not empty",
    }
    claims = (
        Claim(
            "Operations on a box make it harder to track",
            nonthinking("matched_cost"),
            paper="Table 4",
            above=0,
            needs=(COMPETENT,),
        ),
        Claim(
            "The first token is right more often than the whole answer",
            nonthinking("first_token_lead"),
            paper="0.72 (91% against 19%)",
            above=LEAST_EFFECT,
            needs=(COMPETENT,),
        ),
    )

    def outputs(self, context: Context) -> pd.DataFrame:
        task = boxes_of(context)
        examples = stories_of(context, "evaluation") if context.brief else list(task.examples("evaluation"))
        if task.settings.path:  # Nothing is selected here, so both splits of a user's file are scored.
            examples += task.examples("selection")
        outputs, first_tokens = _answers(context, examples)
        said = [task.reply(output).answer for output in outputs]
        rows = scored_with_text(task, examples, outputs).join(tally(examples, [each.objects for each in said]))
        if len(first_tokens):
            rows = rows.merge(first_tokens.drop(columns="block").astype({"first_token": float}), on="input", how="left")
        rows["only"] = [_only_kind(example.story) for example in examples]
        rows["correct_by_nouns"] = [
            each.characters is not None and each.nouns == set(example.story.answer)
            for each, example in zip(said, examples, strict=True)
        ]
        return rows

    def share(self, rows: pd.DataFrame, column: str) -> Estimate:
        """The stories of one world are not independent trials."""
        return proportion(rows[column].astype(float), rows["block"])

    def estimate(self, tables: Tables) -> Iterator[Row]:
        yield from super().estimate(tables)
        rows = tables["behavior.csv"]
        yield from (row for row in _of_a_set(rows, "") if row["measure"] != "accuracy")
        yield measured("accuracy_if_not_empty", self.share(rows[rows["size"] > 0], "correct"))
        yield measured("accuracy_by_nouns", self.share(rows, "correct_by_nouns"))
        for count, part in rows.groupby("local_operations"):
            yield from _of_a_set(part, "_by_operations", operations=count)
        for kind in KINDS:
            if len(part := rows[rows["only"] == kind]):
                yield from _of_a_set(part, "_by_kind", kind=kind)
        for measure, among in (("cost_of_operations", rows), ("matched_cost", _matched(rows))):
            untouched = among["local_operations"] == 0
            cost = difference(self.share(among[untouched], "correct"), self.share(among[~untouched], "correct"))
            yield measured(measure, cost)
        if "first_token" in rows:
            yield measured("first_token_lead", paired_change(rows["first_token"] - rows["correct"], rows["block"]))
            yield over_guessing(rows.dropna(subset="first_token"))

    def show(self, results: Results) -> Iterator[Block]:
        names = ("accuracy", "accuracy_if_not_empty", "accuracy_by_nouns", "exact_trace", *list(OF_A_SET)[1:])
        yield Table(
            "Answers and first tokens",
            charts.readable(pd.concat(map(results.select, names)), ["group"]),
            "behavior.csv",
            "An answer is right if it is a list of just the box's objects. The first token is rated for boxes that "
            "are not empty, and after the gold trace if there is one.",
        )
        groups = results.groups_with("accuracy")
        figure, panels = charts.grid(len(groups), 2, height=2.5)
        for group, (by_count, by_kind) in zip(groups, panels, strict=True):
            charts.lines(by_count, _drawn(results, group, "_by_operations"), "operations", "curve")
            charts.label(by_count, group, "operations on the queried box", "share")
            charts.bars(by_kind, _drawn(results, group, "_by_kind"), "kind", "curve")
            charts.label(by_kind, group, "kind of those operations", "share")
        yield Chart(
            "behavior",
            "Tracking for each number and kind of operation (the paper's Table 4)",
            "Only operations that name the queried box count, and a MOVE names two boxes.",
            "behavior_summary.csv",
            figure,
        )
        yield self.breakdown(results, "behavior_labels")


def _answers(context: Context, examples: Sequence[BoxExample]) -> tuple[list[tuple[int, ...]], pd.DataFrame]:
    task = boxes_of(context)
    if not context.brief:
        with context.attempt("The first token"):
            if not any(map(task.has_first_token, examples)):
                raise NotMeasurable("No queried box holds objects that are single tokens.")
            outputs, first_tokens = answered(context, examples)
            if long := sum(bool(example.story.answer) for example in examples) - len(first_tokens):
                context.notes.append(f"First-token measures leave out {long} answers with an object of several tokens.")
            return outputs, first_tokens
    return context.generator.generate([example.prompt() for example in examples], task.decoding), pd.DataFrame()


def _only_kind(story: Story) -> str:
    kinds = {
        phrase.kind if phrase.kind != "move" else "move in" if phrase.target == story.query else "move out"
        for phrase in story.local_operations
    }
    return "mixed" if len(kinds) > 1 else next(iter(kinds), "none")


def _matched(rows: pd.DataFrame) -> pd.DataFrame:
    """As many stories with operations on the box as without, for each size of answer and length of story.

    Otherwise a model that cannot say "nothing", or fails on long stories, would seem to be hurt by the operations.
    """
    kept = [rows.iloc[:0]]
    for _, alike in rows.groupby(["size", "operations"]):
        sides = [alike[alike["local_operations"] == 0], alike[alike["local_operations"] > 0]]
        kept += [side.sample(min(map(len, sides)), random_state=0) for side in sides]
    return stack(kept)


def _of_a_set(rows: pd.DataFrame, suffix: str, **keys: object) -> Iterator[Row]:
    blocks = rows["block"]
    estimates = {
        "accuracy": proportion(rows["correct"], blocks),
        "precision": pooled_share(rows["hits"], rows["claimed"], blocks),
        "recall": pooled_share(rows["hits"], rows["present"], blocks),
    }
    if "first_token" in rows:
        estimates |= {name: proportion(rows[name], blocks) for name in ("first_token", "top_k")}
        estimates |= {name: bootstrap_mean(rows[name], blocks) for name in ("logit", "rank")}
    return (measured(name + suffix, estimate, **keys) for name, estimate in estimates.items())


def _drawn(results: Results, group: str, suffix: str) -> pd.DataFrame:
    return pd.concat([results.select(name + suffix, group=group).assign(curve=charts.words(name)) for name in DRAWN])
