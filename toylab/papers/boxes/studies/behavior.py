"""Does the model know what is in a box? The common study of behaviour, with sets of objects and the first token."""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import pandas as pd

from toylab.methods.intervals import Estimate, bootstrap_mean, difference, paired_change, pooled_share, proportion
from toylab.papers.boxes.methods.answers import boxes_task, count_objects, generate_and_rate, stories_of
from toylab.papers.boxes.methods.baselines import COMPETENT, LEAST_EFFECT, OVER_GUESSING, over_guessing
from toylab.papers.boxes.task.example import BoxExample
from toylab.papers.boxes.task.world import Story
from toylab.studies.behavior import Behavior, scored_with_text
from toylab.study import (
    Block,
    Chart,
    Claim,
    Context,
    Measure,
    NotMeasurable,
    Results,
    Row,
    Table,
    Tables,
    charts,
    estimates,
    facets,
    measured,
    stack,
)

SCORES = {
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
        **SCORES,
        **{f"{name}_by_operations": Measure(text, by=["operations"]) for name, text in SCORES.items()},
        **{f"{name}_by_kind": Measure(text, by=["kind"]) for name, text in SCORES.items()},
        "accuracy_if_not_empty": "accuracy where the box is not empty",
        "accuracy_by_nouns": "accuracy by the paper's rule, which looks only at the nouns named",
        "cost_of_operations": "accuracy with no operation on the queried box minus with some",
        "matched_cost": "accuracy with no operation on the queried box minus with some, in matched stories",
        "first_token_lead": "first-token accuracy minus set accuracy, where the box is not empty",
    }
    claims = (
        Claim(
            "Operations on a box make it harder to track",
            "matched_cost",
            above=0,
            needs=(COMPETENT,),
            mode="nonthinking",
            id="operations_cost",
            phrase="accuracy lost when the queried box has operations",
            paper="Table 4",
        ),
        Claim(
            "The first token is right more often than the whole answer",
            "first_token_lead",
            above=LEAST_EFFECT,
            needs=(COMPETENT,),
            mode="nonthinking",
            id="first_token_leads",
            phrase="how much more often the first token is right than the whole answer",
            paper="0.72 (91% against 19%)",
        ),
    )

    def outputs(self, context: Context) -> pd.DataFrame:
        task = boxes_task(context)
        examples = stories_of(context, "evaluation") if context.brief else list(task.examples("evaluation"))
        if task.settings.path:  # Nothing is selected here, so both splits of a user's file are scored.
            examples += task.examples("selection")
        outputs, first_tokens = _generate(context, examples)
        answers = [task.reply(output).answer for output in outputs]

        rows = scored_with_text(task, examples, outputs)
        rows = rows.join(count_objects(examples, [answer.objects for answer in answers]))
        if len(first_tokens):
            first_tokens = first_tokens.drop(columns="block").astype({"first_token": float})
            rows = rows.merge(first_tokens, on="input", how="left")
        rows["only"] = [_kind_of_operations(example.story) for example in examples]
        rows["correct_by_nouns"] = [
            answer.characters is not None and answer.nouns == set(example.story.answer)
            for answer, example in zip(answers, examples, strict=True)
        ]
        return rows

    def share(self, rows: pd.DataFrame, column: str) -> Estimate:
        """The stories of one world are not independent trials."""
        return proportion(rows[column].astype(float), rows["block"])

    def estimate(self, tables: Tables) -> Iterator[Row]:
        yield from super().estimate(tables)
        rows = tables["behavior.csv"]
        yield from _scores(rows, "", by={})
        yield measured("accuracy_if_not_empty", self.share(rows[rows["size"] > 0], "correct"))
        yield measured("accuracy_by_nouns", self.share(rows, "correct_by_nouns"))
        yield from _scores(
            rows.sort_values("local_operations"), "_by_operations", by={"operations": "local_operations"}
        )
        yield from _scores(stack([rows[rows["only"] == kind] for kind in KINDS]), "_by_kind", by={"kind": "only"})
        yield measured("cost_of_operations", self._cost_of_operations(rows))
        yield measured("matched_cost", self._cost_of_operations(_matched(rows)))
        if "first_token" in rows:
            yield measured("first_token_lead", paired_change(rows["first_token"] - rows["correct"], rows["block"]))
            yield over_guessing(rows.dropna(subset="first_token"))

    def _cost_of_operations(self, rows: pd.DataFrame) -> Estimate:
        untouched = rows["local_operations"] == 0
        return difference(self.share(rows[untouched], "correct"), self.share(rows[~untouched], "correct"))

    def show(self, results: Results) -> Iterator[Block]:
        tabled = dict.fromkeys(["accuracy", "accuracy_if_not_empty", "accuracy_by_nouns", "exact_trace", *SCORES])
        yield Table(
            "Answers and first tokens",
            charts.readable(pd.concat(map(results.select, tabled)), ["group"]),
            "behavior.csv",
            "An answer is right if it is a list of just the box's objects. The first token is rated for boxes that "
            "are not empty, and after the gold trace if there is one.",
        )
        by_number = {f"{name}_by_operations": name for name in DRAWN}
        yield Chart(
            "behavior",
            "Tracking for each number of operations (the paper's Table 4)",
            "Only operations that name the queried box count, and a MOVE names two boxes.",
            "behavior_summary.csv",
            facets(results, by_number, x="operations", hue="measure", share=True, xlabel="operations on the box"),
        )
        by_kind = {f"{name}_by_kind": name for name in DRAWN}
        yield Chart(
            "behavior_kinds",
            "Tracking for each kind of operation (the paper's Table 4)",
            "A story is mixed if the operations that name its queried box are of several kinds.",
            "behavior_summary.csv",
            facets(results, by_kind, x="kind", hue="measure", kind="bars", share=True, xlabel="kind of operation"),
        )
        yield self.breakdown(results, "behavior_labels")


def _generate(context: Context, examples: Sequence[BoxExample]) -> tuple[list[tuple[int, ...]], pd.DataFrame]:
    """The model's outputs, and the ratings of its first tokens if those can be had."""
    task = boxes_task(context)
    if not context.brief:
        with context.attempt("The first token"):
            if not any(map(task.has_first_token, examples)):
                raise NotMeasurable("No queried box holds objects that are single tokens.")
            outputs, first_tokens = generate_and_rate(context, examples)
            not_empty = sum(bool(example.story.answer) for example in examples)
            if left_out := not_empty - len(first_tokens):
                context.notes.append(
                    f"First-token measures leave out {left_out} answers with an object of several tokens."
                )
            return outputs, first_tokens
    return context.generator.generate([example.prompt() for example in examples], task.decoding), pd.DataFrame()


def _kind_of_operations(story: Story) -> str:
    """One of `KINDS`, for the operations that name the queried box."""
    kinds = set[str]()
    for phrase in story.local_operations:
        if phrase.kind == "move":
            kinds.add("move in" if phrase.target == story.query else "move out")
        else:
            kinds.add(phrase.kind)
    if not kinds:
        return "none"
    return kinds.pop() if len(kinds) == 1 else "mixed"


def _matched(rows: pd.DataFrame) -> pd.DataFrame:
    """As many stories with operations on the box as without, for each size of answer and length of story.

    Otherwise a model that cannot say "nothing", or fails on long stories, would seem to be hurt by the operations.
    """
    kept = [rows.iloc[:0]]
    for _, alike in rows.groupby(["size", "operations"]):
        untouched = alike[alike["local_operations"] == 0]
        touched = alike[alike["local_operations"] > 0]
        pairs = min(len(untouched), len(touched))
        kept += [untouched.sample(pairs, random_state=0), touched.sample(pairs, random_state=0)]
    return stack(kept)


def _scores(rows: pd.DataFrame, suffix: str, by: Mapping[str, str]) -> Iterator[Row]:
    """The estimates of the `SCORES`, with a suffix to their names."""
    if by:  # The common study has the accuracy on all inputs.
        yield from estimates(rows, {f"accuracy{suffix}": "correct"}, proportion, by)
    yield from estimates(rows, {f"precision{suffix}": ("hits", "claimed")}, pooled_share, by)
    yield from estimates(rows, {f"recall{suffix}": ("hits", "present")}, pooled_share, by)
    if "first_token" in rows:
        yield from estimates(rows, {f"first_token{suffix}": "first_token", f"top_k{suffix}": "top_k"}, proportion, by)
        yield from estimates(rows, {f"logit{suffix}": "logit", f"rank{suffix}": "rank"}, bootstrap_mean, by)
