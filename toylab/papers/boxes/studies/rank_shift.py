"""Does an operation move its object's logit in its box alone, or everywhere? Section 4.2.1, Appendices H.2 to H.5."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import ClassVar

import numpy as np
import pandas as pd

from toylab.methods.intervals import bootstrap_mean, difference
from toylab.methods.readout import Readout, read_out
from toylab.methods.significance import same_distribution
from toylab.papers.boxes.studies.common import (
    DesignedStudy,
    asked,
    beside_guessing,
    boxes_of,
    nonthinking,
    object_tokens,
    weakness,
)
from toylab.papers.boxes.task.example import BoxExample, Trials
from toylab.papers.boxes.task.world import Contents, Story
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
from toylab.tasks.spans import Span

SCOPES = ("queried", "irrelevant")
SHIFTS = ("logit", "rank")
SOLVED_COLUMNS = ["trial", "scope", "role", "logit", "rank"]


def _first_token_right(examples: Sequence[BoxExample], names: Sequence[Contents], readout: Readout) -> np.ndarray:
    likeliest = [
        [name for name, rank in zip(own, ranks, strict=False) if rank == 1]
        for own, ranks in zip(names, readout.rank[0].tolist(), strict=True)
    ]
    return np.array([bool(set(first) & set(e.story.answer)) for first, e in zip(likeliest, examples, strict=True)])


def _places(story: Story) -> dict[str, int]:
    """Where each object's box stands in the description, from 1."""
    described = [phrase.target for phrase in story.phrases if phrase.kind == "description"]
    return {name: described.index(phrase.boxes[0]) + 1 for phrase in story.phrases for name in phrase.objects}


class OperationShift(DesignedStudy):
    """The logits and ranks of a story's objects, with a last phrase less without it."""

    spans = (Span.ANSWER_QUERY,)
    teacher_forced = True
    measures: ClassVar[Mapping[str, str]] = {
        "shift": "mean change, in stories that the model gets right",
        "excess": "the operation's object's change minus the others', in stories that the model gets right",
        "excess_in_all": "the operation's object's change minus the others', in all stories",
        "shift_by_outcome": "mean change, by whether the first token is right",
        "outcome_gap": "the operation's object's change where the first token is right minus where it is wrong",
    }
    operation: ClassVar[str]
    design: ClassVar[str]
    role: ClassVar[str]
    """Of the operation's object, in the design and in the tables."""
    phrases: ClassVar[tuple[str, ...]] = ("after",)
    largest_shift: ClassVar[int]
    figures: ClassVar[str]

    def measure(self, context: Context) -> Tables:
        task, frames = boxes_of(context), list[pd.DataFrame]()
        trials = task.trials(self.design, "evaluation", 5 * task.settings.trials)
        for scope in SCOPES:
            with context.attempt(f"{self.operation} on the {scope} box"):
                frames += self._shifts(context, trials, scope)
        if not frames:
            raise NotMeasurable("The model is too weak: before the operation, it does no better than a guess.")
        rows = stack(frames)
        solved = matching(rows, {"phrase": "after", "correct": True})
        return {f"{self.name}.csv": solved[SOLVED_COLUMNS], f"{self.name}_stories.csv": rows}

    def _shifts(self, context: Context, trials: Trials, scope: str) -> Iterator[pd.DataFrame]:
        names = [example.story.mentioned for example in trials.examples[f"{scope} after"]]
        tokens, plain = object_tokens(boxes_of(context), names), trials.examples[f"{scope} before"]
        before = read_out(context.subject, asked(plain), tokens)
        if reason := weakness(beside_guessing(plain, _first_token_right(plain, names, before))):
            raise NotMeasurable(reason)
        for phrase in self.phrases:
            examples = trials.examples[f"{scope} {phrase}"]
            after = read_out(context.subject, asked(examples), tokens)
            right = _first_token_right(examples, names, after)
            logits, ranks = (after.logit - before.logit)[0].tolist(), (after.rank - before.rank)[0].tolist()
            rows = []
            for trial, (example, own) in enumerate(zip(examples, trials.objects[self.role], strict=True)):
                story, places = example.story, _places(example.story)
                query_place = _places(plain[trial].story)[plain[trial].story.answer[0]]
                keys = {
                    "trial": trial,
                    "scope": scope,
                    "phrase": phrase,
                    "correct": right[trial],
                    "query_place": query_place,
                }
                for name, logit, rank in zip(names[trial], logits[trial], ranks[trial], strict=False):
                    role = self.role if name == own else "target" if name in story.answer else "rest"
                    rows.append(keys | {"place": places[name], "role": role, "logit": logit, "rank": rank})
            yield pd.DataFrame(rows)

    def estimate(self, tables: Tables) -> Iterator[Row]:
        for scope, rows in self._clipped(tables).groupby("scope", sort=False):
            after = rows[rows["phrase"] == "after"]
            solved = after[after["correct"]]
            for of in SHIFTS:
                keys = {"scope": scope, "of": of}
                for role, part in self._by_role(solved).items():
                    yield measured("shift", bootstrap_mean(part[of], part["trial"]), **keys, role=role)
                yield self._excess_row("excess", solved, of, scope)
                yield self._excess_row("excess_in_all", after, of, scope)
                yield from self._by_outcome(after, of, scope)

    def _clipped(self, tables: Tables) -> pd.DataFrame:
        rows = tables[f"{self.name}_stories.csv"]
        return rows.assign(rank=rows["rank"].clip(-self.largest_shift, self.largest_shift))

    def _by_role(self, rows: pd.DataFrame) -> dict[str, pd.DataFrame]:
        own = rows["role"] == self.role
        return {self.role: rows[own], "target": rows[rows["role"] == "target"], "all other": rows[~own]}

    def _excess(self, rows: pd.DataFrame, of: str) -> pd.Series:
        roles = self._by_role(rows)
        return roles[self.role].set_index("trial")[of] - roles["all other"].groupby("trial")[of].mean()

    def _excess_row(self, measure: str, rows: pd.DataFrame, of: str, scope: str) -> Row:
        roles, excess = self._by_role(rows), self._excess(rows, of)
        detail = f"p = {same_distribution(roles[self.role][of], roles['all other'][of]):.1g}" if len(rows) else None
        return measured(measure, bootstrap_mean(excess, excess.index), scope=scope, of=of, detail=detail)

    def _by_outcome(self, rows: pd.DataFrame, of: str, scope: str) -> Iterator[Row]:
        own = {}
        for outcome, side in (("right", rows[rows["correct"]]), ("wrong", rows[~rows["correct"]])):
            shifts = {role: bootstrap_mean(part[of], part["trial"]) for role, part in self._by_role(side).items()}
            own[outcome] = shifts[self.role]
            for role, shift in shifts.items():
                yield measured("shift_by_outcome", shift, scope=scope, of=of, role=role, outcome=outcome)
        yield measured("outcome_gap", difference(own["right"], own["wrong"]), scope=scope, of=of)

    def show(self, results: Results) -> Iterator[Block]:
        groups = results.groups_with("shift")
        figure, panels = charts.grid(len(groups), len(SHIFTS))
        for group, row in zip(groups, panels, strict=True):
            for of, axes in zip(SHIFTS, row, strict=True):
                rows = results.select("shift_by_outcome", group=group, of=of).dropna(subset="value")
                sizes = rows.groupby(["scope", "outcome"])["n"].transform("min").map("{:,.0f}".format)
                stories = rows["scope"] + " box, " + rows["outcome"] + " (" + sizes + ")"
                charts.bars(
                    axes, rows.assign(stories=stories, role=rows["role"] + " objects"), "stories", "role", False
                )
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
        shown = ("excess", "excess_in_all", "over_mention", "outcome_gap", "nearness")
        rows = pd.concat([results.select(measure) for measure in shown]).dropna(subset="value")
        yield Table(
            f"The {self.role} object beside the others",
            charts.readable(rows, ["group", "scope", "of", "detail"]),
            f"{self.name}_stories.csv",
            "Paired within each story. Each run's p is Mann and Whitney's, as in the paper; it takes a story's objects "
            "as independent, which the interval does not.",
        )


def _only_its_logit_falls(scope: str, results: Results, group: str) -> str:
    """An object that led by far can lose many logits and few places, while the tail is reshuffled."""
    rank, logit = (results.per_run("excess_in_all", group=group, scope=scope, of=of) for of in ("rank", "logit"))
    if (rank["low"] > 0).all() or not (logit["high"] < 0).any():
        return ""
    return f"this is about its rank: its logit does fall, by {-logit['value'].item():.2g} more than the others'"


def _suppresses(text: str, scope: str) -> Claim:
    """On all stories: among those that it gets right, even a model that ignores REMOVE has the object lower."""
    specific = Rule("A mention that removes nothing lowers it less", nonthinking("over_mention", scope=scope), above=0)
    excess = nonthinking("excess_in_all", scope=scope, of="rank")
    return Claim(
        text, excess, paper="Figure 6", above=0, beyond=(specific,), caveat=partial(_only_its_logit_falls, scope)
    )


class RankShift(OperationShift):
    name = "rank_shift"
    title = "Rank shifts after REMOVE"
    draws: ClassVar = {"removal_pairs": 5}
    operation, design, role = "REMOVE", "removal_pairs", "removed"
    largest_shift, figures = 20, "Figures 6 and 17"
    phrases = ("after", "mentioned")
    measures: ClassVar = {
        **OperationShift.measures,
        "over_mention": "the removed object's excess change of rank minus that after a PUT that changes nothing",
        "shift_by_place": "mean change of rank, by the places of the queried box and of the object's",
        "nearness": "change of rank in a box that is described next to the queried one minus in a farther one",
    }
    claims = (
        _suppresses("REMOVE suppresses its object in the queried box", "queried"),
        _suppresses("It does so when another box is queried", "irrelevant"),
    )
    # Whose rank the figures by place follow: the bystanders of a REMOVE from the queried box, or another box's object.
    FOLLOWED: ClassVar = {"queried": "rest", "irrelevant": "removed"}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        yield from super().estimate(tables)
        for scope, rows in self._clipped(tables).groupby("scope", sort=False):
            after, mentioned = (self._excess(rows[rows["phrase"] == phrase], "rank") for phrase in self.phrases)
            yield measured("over_mention", bootstrap_mean(after - mentioned, after.index), scope=scope, of="rank")
            followed = matching(rows, {"phrase": "after", "correct": True, "role": self.FOLLOWED[scope]})
            for (query_place, place), part in followed.groupby(["query_place", "place"]):
                shift = bootstrap_mean(part["rank"], part["trial"])
                yield measured("shift_by_place", shift, scope=scope, query_place=query_place, place=place)
            near = (followed["place"] - followed["query_place"]).abs() == 1
            shifts = (bootstrap_mean(part["rank"], part["trial"]) for part in (followed[near], followed[~near]))
            yield measured("nearness", difference(*shifts), scope=scope, of="rank")

    def findings(self, results: Results, group: str) -> Iterator[str]:
        here, there = (results.select("excess_in_all", group=group, scope=scope, of="rank") for scope in SCOPES)
        # A gold trace has already said what is left.
        at_once = any(run.group == group and run.mode == "nonthinking" for run in results.runs)
        if at_once and wording.has_value(here) and wording.has_value(there):
            yield (
                f"After a REMOVE, its object sinks {wording.number(here, 1)} places further among the next tokens than "
                f"the story's other objects if its box is queried, and {wording.number(there, 1)} if another box is."
            )

    def show(self, results: Results) -> Iterator[Block]:
        yield from super().show(results)
        if not (groups := results.groups_with("shift_by_place")):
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
