"""Does an operation move its object's logit in its box alone, or everywhere? Section 4.2.1, Appendices H.2 to H.5.

A story is read with and without a last operation, on the queried box or on an irrelevant one. An object's shift is
the change of its logit, or of its rank, as the answer's first token. The excess is the shift of the operation's own
object less the mean of the others'.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Bool

from toylab.methods import Readout, read_out, same_distribution
from toylab.methods.intervals import Estimate, bootstrap_mean, difference
from toylab.papers.boxes.methods.answers import beside_guessing, boxes_task, object_tokens
from toylab.papers.boxes.methods.baselines import weakness
from toylab.papers.boxes.methods.trials import DesignedStudy
from toylab.papers.boxes.task.example import BoxExample, Trials
from toylab.papers.boxes.task.world import Contents, Story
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
    matching,
    measured,
    outcomes,
    wording,
)
from toylab.tasks import Span

SCOPES = ("queried", "irrelevant")
"""The box that the operation names."""
SHIFTS = ("logit", "rank")
KEYS = ["scope", "of"]
FOLLOWED = {"queried": "rest", "irrelevant": "removed"}
"""Whose rank the figures by place follow: the bystanders of a REMOVE from the queried box, or another box's object."""


class OperationShift(DesignedStudy):
    """The experiment for any operation. `RankShift` is that for REMOVE, and `PutShift` that for PUT."""

    spans = (Span.ANSWER_QUERY,)
    teacher_forced = True
    measures: ClassVar[Mapping[str, Measure]] = {
        "shift": Measure("mean change, in stories that the model gets right", by=[*KEYS, "role"]),
        "shift_by_outcome": Measure("mean change, by whether the first token is right", by=[*KEYS, "role", "outcome"]),
        **Measure.each(
            KEYS,
            excess="the operation's object's change minus the others', in stories that the model gets right",
            excess_in_all="the operation's object's change minus the others', in all stories",
            outcome_gap="the operation's object's change where the first token is right minus where it is wrong",
        ),
    }
    operation: ClassVar[str]
    design: ClassVar[str]
    role: ClassVar[str]
    """What the design and the tables call the operation's object."""
    phrases: ClassVar[tuple[str, ...]] = ("after",)
    """The design's stories with a last phrase, each of which is held against the story without."""
    largest_shift: ClassVar[int]
    """Changes of rank are clipped at so many places."""
    figures: ClassVar[str]

    def measure(self, context: Context) -> Tables:
        task = boxes_task(context)
        trials = task.trials(self.design, "evaluation", 5 * task.settings.trials)
        shifts: list[Row] = []
        for scope in SCOPES:
            with context.attempt(f"{self.operation} on the {scope} box"):
                shifts += self._shifts(context, trials, scope)
        if not shifts:
            raise NotMeasurable("The model is too weak: before the operation, it does no better than a guess.")
        rows = pd.DataFrame(shifts)
        solved = matching(rows, {"phrase": "after", "correct": True})[["trial", "scope", "role", *SHIFTS]]
        return {f"{self.name}.csv": solved, f"{self.name}_stories.csv": rows}

    def _shifts(self, context: Context, trials: Trials, scope: str) -> Iterator[Row]:
        """A row for each last phrase, trial and object of the story."""
        objects = [example.story.mentioned for example in trials.examples[f"{scope} after"]]
        tokens = object_tokens(boxes_task(context), objects)
        without = trials.examples[f"{scope} before"]
        before = read_out(context.subject, outcomes.through_answer_query(without), tokens)
        if reason := weakness(beside_guessing(without, _first_token_right(without, objects, before))):
            raise NotMeasurable(reason)
        query_places = [_places(example.story)[example.story.answer[0]] for example in without]

        for phrase in self.phrases:
            examples = trials.examples[f"{scope} {phrase}"]
            after = read_out(context.subject, outcomes.through_answer_query(examples), tokens)
            right = _first_token_right(examples, objects, after)
            logit_shifts = (after.logit - before.logit)[0].tolist()
            rank_shifts = (after.rank - before.rank)[0].tolist()
            for trial, example in enumerate(examples):
                places = _places(example.story)
                roles = dict.fromkeys(example.story.answer, "target") | {trials.objects[self.role][trial]: self.role}
                for index, name in enumerate(objects[trial]):
                    yield {
                        "trial": trial,
                        "scope": scope,
                        "phrase": phrase,
                        "correct": right[trial],
                        "query_place": query_places[trial],
                        "place": places[name],
                        "role": roles.get(name, "rest"),
                        "logit": logit_shifts[trial][index],
                        "rank": rank_shifts[trial][index],
                    }

    def estimate(self, tables: Tables) -> Iterator[Row]:
        for scope, rows in self._clipped(tables).groupby("scope", sort=False):
            after = matching(rows, {"phrase": "after"})
            by_outcome = {"right": after[after["correct"]], "wrong": after[~after["correct"]]}
            for of in SHIFTS:
                keys = {"scope": scope, "of": of}
                shifts = {outcome: self._mean_shifts(part, of) for outcome, part in by_outcome.items()}
                for role, shift in shifts["right"].items():
                    yield measured("shift", shift, **keys, role=role)
                yield self._mean_excess("excess", by_outcome["right"], **keys)
                yield self._mean_excess("excess_in_all", after, **keys)
                for outcome, by_role in shifts.items():
                    for role, shift in by_role.items():
                        yield measured("shift_by_outcome", shift, **keys, role=role, outcome=outcome)
                yield measured(
                    "outcome_gap", difference(shifts["right"][self.role], shifts["wrong"][self.role]), **keys
                )

    def _clipped(self, tables: Tables) -> pd.DataFrame:
        rows = tables[f"{self.name}_stories.csv"]
        return rows.assign(rank=rows["rank"].clip(-self.largest_shift, self.largest_shift))

    def _by_role(self, rows: pd.DataFrame) -> dict[str, pd.DataFrame]:
        is_own = rows["role"] == self.role
        return {self.role: rows[is_own], "target": rows[rows["role"] == "target"], "all other": rows[~is_own]}

    def _mean_shifts(self, rows: pd.DataFrame, of: str) -> dict[str, Estimate]:
        return {role: bootstrap_mean(part[of], part["trial"]) for role, part in self._by_role(rows).items()}

    def _excess(self, rows: pd.DataFrame, of: str) -> pd.Series:
        """For each trial."""
        roles = self._by_role(rows)
        return roles[self.role].set_index("trial")[of] - roles["all other"].groupby("trial")[of].mean()

    def _mean_excess(self, measure: str, rows: pd.DataFrame, scope: str, of: str) -> Row:
        """With the paper's test as its detail."""
        roles = self._by_role(rows)
        detail = f"p = {same_distribution(roles[self.role][of], roles['all other'][of]):.1g}" if len(rows) else None
        excess = self._excess(rows, of)
        return measured(measure, bootstrap_mean(excess, excess.index), scope=scope, of=of, detail=detail)

    def show(self, results: Results) -> Iterator[Block]:
        # Each panel names its bars after its own numbers of stories.
        groups = results.groups_with("shift")
        figure, panels = charts.grid(len(groups), len(SHIFTS))
        for group, row in zip(groups, panels, strict=True):
            for of, axes in zip(SHIFTS, row, strict=True):
                rows = results.select("shift_by_outcome", group=group, of=of).dropna(subset="value")
                sizes = rows.groupby(["scope", "outcome"])["n"].transform("min").map("{:,.0f}".format)
                stories = rows["scope"] + " box, " + rows["outcome"] + " (" + sizes + ")"
                rows = rows.assign(stories=stories, role=rows["role"] + " objects")
                charts.bars(axes, rows, "stories", "role", share=False)
                charts.label(axes, group, f"box of the {self.operation}, first token (stories)", f"change of {of}")
        yield Chart(
            self.name,
            f"Logits and ranks, with a {self.operation} less without it (the paper's {self.figures})",
            f"A rank that grows is a token that sinks; its change is clipped at {self.largest_shift}. Target objects "
            "are the others that the queried box holds. An object that moves though another box is queried is moved "
            "globally. With Thinking, the gold trace is given.",
            f"{self.name}_summary.csv",
            figure,
        )
        tabled = ("excess", "excess_in_all", "over_mention", "outcome_gap", "nearness")
        rows = pd.concat(map(results.select, tabled)).dropna(subset="value")
        yield Table(
            f"The {self.role} object beside the others",
            charts.readable(rows, ["group", *KEYS, "detail"]),
            f"{self.name}_stories.csv",
            "Paired within each story. Each run's p is Mann and Whitney's, as in the paper; it takes a story's objects "
            "as independent, which the interval does not.",
        )


def _only_its_logit_falls(scope: str, results: Results, group: str) -> str:
    """A caveat: an object that led by far can lose many logits and few places, while the tail is reshuffled."""
    rank = results.per_run("excess_in_all", group=group, scope=scope, of="rank")
    logit = results.per_run("excess_in_all", group=group, scope=scope, of="logit")
    if (rank["low"] > 0).all() or not (logit["high"] < 0).any():
        return ""
    return f"this is about its rank: its logit does fall, by {-logit['value'].item():.2g} more than the others'"


def _suppresses(text: str, scope: str, id: str) -> Claim:
    """On all stories: among those that it gets right, even a model that ignores REMOVE has the object lower."""
    specific = Rule("A mention that removes nothing lowers it less", Quantity("over_mention", scope=scope), above=0)
    return Claim(
        text,
        Quantity("excess_in_all", scope=scope, of="rank"),
        above=0,
        beyond=(specific,),
        caveat=partial(_only_its_logit_falls, scope),
        mode="nonthinking",
        id=id,
        phrase="how many places further the removed object sinks among the next tokens than the others",
        main=scope != "queried",
        paper="Figure 6",
    )


class RankShift(OperationShift):
    name = "rank_shift"
    title = "Rank shifts after REMOVE"
    operation = "REMOVE"
    design = "removal_pairs"
    role = "removed"
    phrases = ("after", "mentioned")
    largest_shift = 20
    figures = "Figures 6 and 17"
    measures: ClassVar = {
        **OperationShift.measures,
        **Measure.each(
            KEYS,
            over_mention="the removed object's excess change of rank minus that after a PUT that changes nothing",
            nearness="change of rank in a box that is described next to the queried one minus in a farther one",
        ),
        "shift_by_place": Measure(
            "mean change of rank, by the places of the queried box and of the object's",
            by=["scope", "query_place", "place"],
        ),
    }
    claims = (
        _suppresses("REMOVE suppresses its object in the queried box", "queried", id="remove_suppresses"),
        _suppresses("It does so when another box is queried", "irrelevant", id="remove_is_global"),
    )

    def estimate(self, tables: Tables) -> Iterator[Row]:
        yield from super().estimate(tables)
        for scope, rows in self._clipped(tables).groupby("scope", sort=False):
            after_remove = self._excess(matching(rows, {"phrase": "after"}), "rank")
            after_mention = self._excess(matching(rows, {"phrase": "mentioned"}), "rank")
            over_mention = bootstrap_mean(after_remove - after_mention, after_remove.index)
            yield measured("over_mention", over_mention, scope=scope, of="rank")

            followed = matching(rows, {"phrase": "after", "correct": True, "role": FOLLOWED[scope]})
            by = ["scope", "query_place", "place"]
            yield from estimates(followed, {"shift_by_place": "rank"}, bootstrap_mean, by, blocks="trial", sort=True)
            is_near = (followed["place"] - followed["query_place"]).abs() == 1
            near, far = followed[is_near], followed[~is_near]
            nearness = difference(
                bootstrap_mean(near["rank"], near["trial"]), bootstrap_mean(far["rank"], far["trial"])
            )
            yield measured("nearness", nearness, scope=scope, of="rank")

    def findings(self, results: Results, group: str) -> Iterator[str]:
        here = results.select("excess_in_all", group=group, scope="queried", of="rank")
        there = results.select("excess_in_all", group=group, scope="irrelevant", of="rank")
        # A gold trace has already said what is left.
        answers_at_once = any(run.group == group and run.mode == "nonthinking" for run in results.runs)
        if answers_at_once and wording.has_value(here) and wording.has_value(there):
            yield (
                f"After a REMOVE, its object sinks {wording.number(here, 1)} places further among the next tokens than "
                f"the story's other objects if its box is queried, and {wording.number(there, 1)} if another box is."
            )

    def show(self, results: Results) -> Iterator[Block]:
        yield from super().show(results)
        groups = results.groups_with("shift_by_place")
        if not groups:
            return
        titles = {
            "queried": "other objects, REMOVE from the queried box",
            "irrelevant": "the object removed from another box",
        }
        figure, panels = charts.grid(len(groups), len(SCOPES))
        for group, row in zip(groups, panels, strict=True):
            for scope, axes in zip(SCOPES, row, strict=True):
                if len(rows := results.select("shift_by_place", group=group, scope=scope)):
                    cells = rows.astype({"query_place": int, "place": int}).pivot_table("value", "query_place", "place")
                    charts.heatmap(axes, cells, quantity="change of rank", signed=True, numbers=len(cells) < 6)
                charts.label(axes, f"{group}\n{titles[scope]}", "place of the object's box", "place of the queried box")
        yield Chart(
            "rank_shift_places",
            "Rank shifts by place in the description (the paper's Figures 22 to 24)",
            "In stories that the model gets right. If a REMOVE finds its box by place, and blurs it, the shift is "
            "largest beside the diagonal.",
            "rank_shift_summary.csv",
            figure,
        )


def _first_token_right(
    examples: Sequence[BoxExample], objects: Sequence[Contents], readout: Readout
) -> Bool[np.ndarray, " example"]:
    """From a readout of each story's objects, whether the likeliest token is one of the answer's."""
    right = []
    for example, names, ranks in zip(examples, objects, readout.rank[0].tolist(), strict=True):
        right.append(any(ranks[index] == 1 and name in example.story.answer for index, name in enumerate(names)))
    return np.array(right)


def _places(story: Story) -> dict[str, int]:
    """Where each object's box stands in the description, from 1."""
    described = [phrase.target for phrase in story.phrases if phrase.kind == "description"]
    return {name: described.index(phrase.boxes[0]) + 1 for phrase in story.phrases for name in phrase.objects}
