"""Takes a tag out of one token, and lets the model answer."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from toylab.methods.erasure import Erasure
from toylab.methods.intervals import paired_change, proportion
from toylab.methods.patching import read_layers
from toylab.papers.boxes.studies.common import LEAST_EFFECT, Said, answers, boxes_of, enough
from toylab.papers.boxes.studies.tags import Pair, TagProbes, Token, tagged_token
from toylab.papers.boxes.task.example import BoxExample
from toylab.papers.boxes.task.world import EXISTS, REMOVED, Story
from toylab.study import Context, NotMeasurable, Results, Row, matching, measured, stack
from toylab.subject import Condition, Edit, Replace
from toylab.tasks.task import Split

METHODS = ("tag", "random", "other tag", "mean", "tag alone")
MEASURES = {
    "best": "success with the tag nulled",
    "effect": "success with the tag nulled minus with a random push",
    "exact_best": "success that brings in no further object, with the tag nulled",
    "exact_effect": "success that brings in no further object, with the tag nulled minus with a random push",
    "found": "share of trials in which the probe finds the tag, in the layer where it most often does",
}
UNSEEN = "The probes saw no trial's box and object with both tags. Raise task.examples."
ERRORS = ("enumeration", "neighbour", "other")
Conditions = Sequence[tuple[Mapping[str, Any], Condition]]
"""Edits, each with the keys of its rows."""


@dataclass(frozen=True)
class Case:
    """A trial in which the story gives a pair a tag, and what the model says when nothing is done to it."""

    trial: int
    example: BoxExample
    pair: Pair
    said: Said

    def outcome(self, said: Said) -> Row:
        """Whether the pair's object is named, whether the box's other objects all are, and what else came in."""
        story, target, names = self.example.story, self.pair[1], said or frozenset()
        intruders = names - {target, *story.answer, *(self.said or ())}
        return {
            "trial": self.trial,
            "valid": said is not None,
            "correct": said == set(story.answer),
            "named": target in names,
            "others": set(story.answer) - {target} <= names,
            "intruded": bool(intruders),
            "error": error_kind(story, names, intruders),
        }


def neighbours(story: Story) -> set[str]:
    """The objects that the story first names just before or after one of the answer's."""
    order = story.mentioned
    places = [order.index(name) for name in story.answer]
    return {name for index, name in enumerate(order) if {index - 1, index + 1} & set(places)} - set(story.answer)


def error_kind(story: Story, said: frozenset[str], intruders: frozenset[str]) -> str | None:
    """Appendix H.10: an answer with wrong objects recites the story, slips by one place, or does neither."""
    order = story.mentioned
    runs = [set(order[start : start + 3]) for start in range(len(order) - 2)]
    if any(run <= said and len(run & intruders) > 1 for run in runs):
        return "enumeration"
    if intruders:
        return "neighbour" if intruders <= neighbours(story) else "other"
    return None


@dataclass(frozen=True)
class Tagged:
    """Cases whose pairs all get one `tag`."""

    cases: Sequence[Case]
    tag: int

    @property
    def pairs(self) -> list[Pair]:
        return [case.pair for case in self.cases]

    def known_to(self, context: Context, probes: Mapping[int, TagProbes]) -> "Tagged":
        """The cases whose probe has a direction for both tags. That is the same in every layer."""
        first = next(iter(probes.values()))
        both = first.directions(self.pairs, EXISTS) + first.directions(self.pairs, REMOVED)
        kept = [case for case, known in zip(self.cases, both.isfinite().all(dim=1), strict=True) if known]
        if len(kept) < len(self.cases):
            context.notes.append(
                "Trials whose pair the probes never saw with both tags are left out. Raise task.examples."
            )
        return Tagged(kept, self.tag)

    def places(self, token: Token) -> list[list[int]]:
        return [[tagged_token(case.example, token, case.pair, self.tag)] for case in self.cases]

    def states(self, context: Context, token: Token, layers: Sequence[int]) -> dict[int, Tensor]:
        prompts = [case.example.prompt() for case in self.cases]
        read = read_layers(context.subject, prompts, "resid_post", self.places(token), layers)
        return {layer: states[:, 0] for layer, states in read.items()}

    def found(self, context: Context, token: Token, probes: Mapping[int, TagProbes]) -> pd.DataFrame:
        """For each trial and layer, whether the probe finds the tag that is to be nulled."""
        trials = pd.DataFrame({"trial": [case.trial for case in self.cases]})
        return stack(
            [
                trials.assign(layer=layer, found=(probes[layer].read(self.pairs, states) == self.tag).numpy())
                for layer, states in self.states(context, token, list(probes)).items()
            ]
        )

    def edit(self, token: Token, layer: int, probes: TagProbes, method: str, strength: float = 0.0) -> Edit:
        """One of `METHODS`. With a `strength`, a tag is not only nulled but pushed that way."""
        where = self.places(token)
        if method == "mean":
            return Replace("resid_post", where, layer, probes.mean)
        tag = EXISTS + REMOVED - self.tag if method == "other tag" else self.tag
        seed = layer if method == "random" else None
        directions = probes.directions(self.pairs, tag)
        return Erasure("resid_post", where, layer, directions, strength, seed, alone=method == "tag alone")

    def outcomes(self, context: Context, conditions: Conditions) -> pd.DataFrame:
        """A row for each case under each condition, with the condition's keys."""
        said = answers(context, [case.example for case in self.cases], [edits for _, edits in conditions])
        return pd.DataFrame(
            {"trial": case.trial, **keys, **case.outcome(names)}
            for (keys, _), row in zip(conditions, said, strict=True)
            for case, names in zip(self.cases, row, strict=True)
        )

    def nullings(self, token: Token, probes: Mapping[int, TagProbes], methods: Sequence[str]) -> Conditions:
        """Each method in each layer that has probes."""
        return [
            ({"token": token, "layer": layer, "method": method}, [self.edit(token, layer, own, method)])
            for layer, own in probes.items()
            for method in methods
        ]

    def judged(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Outcomes with whether the operation is undone: for its object, with the others kept, and with no more."""
        target = rows["valid"] & (rows["named"] == (self.tag == REMOVED))
        success = target & rows["others"]
        return rows.assign(target=target, success=success, exact_success=success & ~rows["intruded"])


def answered_cases(context: Context, design: str, split: Split, times: int = 1) -> list[Case]:
    """Trials that the model gets wholly right. Their pair is the queried box and the design's `target`."""
    task = boxes_of(context)
    wanted = times * task.settings.trials
    trials = task.trials(design, split, 2 * wanted)
    examples = trials.examples["original"]
    (said,) = answers(context, examples)
    right = [names == set(example.story.answer) for example, names in zip(examples, said, strict=True)]
    trials = enough(trials, np.array(right), wanted)
    return [
        Case(trial, example, (example.story.query, name), frozenset(example.story.answer))
        for trial, (example, name) in enumerate(zip(trials.examples["original"], trials.objects["target"], strict=True))
    ]


def some_trials(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    if (rows := stack(frames)).empty:
        raise NotMeasurable(UNSEEN)
    return rows


def best_layer(rows: pd.DataFrame, outcome: str) -> int | None:
    """The layer in which nulling most often gives an outcome on the selection split."""
    selecting = (rows["split"] == "selection") & (rows["method"] == "tag")
    by_layer = rows[outcome][selecting].groupby(rows["layer"][selecting]).mean()
    return int(by_layer.idxmax()) if len(by_layer) else None


def in_the_best_layer(rows: pd.DataFrame, outcome: str) -> pd.DataFrame:
    return rows[(rows["split"] == "evaluation") & (rows["layer"] == best_layer(rows, outcome))]


def over_random(rows: pd.DataFrame, outcome: str) -> pd.Series:
    """For each trial, the outcome with the tag nulled less that with a random push."""
    outcomes = pd.Series(rows[outcome].to_numpy(float), rows["trial"])
    tag, random = (outcomes[(rows["method"] == method).to_numpy()] for method in ("tag", "random"))
    return tag - random


def at_the_best_layer(rows: pd.DataFrame, outcome: str, **keys: object) -> Iterator[Row]:
    """How often nulling the tag gives an outcome, and how much more often than a random push.

    The paper's success is met by a model that has begun to name every object, so it is also given without those.
    """
    for prefix in ("", "exact_"):
        if len(best := in_the_best_layer(rows, prefix + outcome)):
            nulled, changes = best[best["method"] == "tag"], over_random(best, prefix + outcome)
            detail = f"L{best['layer'].iloc[0]}"
            yield measured(
                f"{prefix}best", proportion(nulled[prefix + outcome], nulled["trial"]), **keys, detail=detail
            )
            yield measured(f"{prefix}effect", paired_change(changes, changes.index), **keys, detail=detail)


def found_at_best(rows: pd.DataFrame, **keys: object) -> Iterator[Row]:
    if len(best := matching(in_the_best_layer(rows, "found"), {"method": "tag"})):
        yield measured("found", proportion(best["found"], best["trial"]), **keys)


def nothing_to_null(nulled: Mapping[str, Any], probed: Mapping[str, Any], results: Results, group: str) -> str:
    """That nulling does nothing says nothing about a tag that the probes do not find."""
    works = (results.per_run("exact_effect", group=group, **nulled)["low"] > LEAST_EFFECT).any()
    is_blind = (results.per_run("found", group=group, **probed)["value"] <= 0.5).any()
    return "the probes find no tag there to null" if is_blind and not works else ""
