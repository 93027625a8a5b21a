"""Takes a tag out of one token's state, lets the model answer, and asks whether the operation was undone.

1. `Tagged` holds trials whose stories give a pair one tag.
2. Its `edit` nulls the direction of that pair's probe, or is one of the controls in `METHODS`.
3. The layer is chosen on the selection split, and the effect over a random push is measured on the evaluation split.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from toylab.methods import read_layers
from toylab.methods.intervals import paired_change, proportion
from toylab.papers.boxes.methods.answers import Named, boxes_task, named_objects
from toylab.papers.boxes.methods.baselines import LEAST_EFFECT
from toylab.papers.boxes.methods.erasure import Erasure
from toylab.papers.boxes.methods.tags import Pair, Readers, TagReader, Token, tagged_position
from toylab.papers.boxes.methods.trials import first_solved
from toylab.papers.boxes.task.example import BoxExample
from toylab.papers.boxes.task.world import EXISTS, REMOVED, Story
from toylab.study import Conditions, Context, NotMeasurable, Results, Row, estimates, matching, measured, stack, sweep
from toylab.subject import Condition, Edit, Replace
from toylab.tasks import Split

METHODS = {
    "tag": "tag nulled",
    "random": "random push",
    "other tag": "other tag nulled",
    "mean": "mean state",
    "tag alone": "tag alone",
}
"""The edits, each with its name in a figure. All but the first are controls."""
OUTCOMES = {
    "target": "share of trials in which the operation is undone for its object",
    "others": "share of trials in which the box's other objects stay",
    "success": "share of trials with both",
}
"""Columns of `Tagged.undone`, each of which is also a measure."""
OUTCOME_NAMES = {"target": "target object", "others": "original objects", "success": "all objects"}
AT_THE_BEST_LAYER = {
    "best": "success with the tag nulled",
    "effect": "success with the tag nulled minus with a random push",
    "exact_best": "success that brings in no further object, with the tag nulled",
    "exact_effect": "success that brings in no further object, with the tag nulled minus with a random push",
    "found": "share of trials in which the probe finds the tag, in the layer where it most often does",
}
UNSEEN = "The probes saw no trial's box and object with both tags. Raise task.examples."
ERRORS = ("enumeration", "neighbour", "other")
OTHER_TAG = {EXISTS: REMOVED, REMOVED: EXISTS}


@dataclass(frozen=True)
class Case:
    """A trial in which the story gives a pair a tag, and what the model names when nothing is done to it."""

    trial: int
    example: BoxExample
    pair: Pair
    unedited: Named

    def outcome(self, answer: Named) -> Row:
        """Whether the pair's object is named, whether the box's other objects all are, and what else came in."""
        story = self.example.story
        _, target = self.pair
        names = answer or frozenset()
        intruders = names - {target, *story.answer, *(self.unedited or ())}
        return {
            "trial": self.trial,
            "valid": answer is not None,
            "correct": answer == set(story.answer),
            "named": target in names,
            "others": set(story.answer) - {target} <= names,
            "intruded": bool(intruders),
            "error": error_kind(story, names, intruders),
        }


def neighbours(story: Story) -> set[str]:
    """The objects that the story first names just before or after one of the answer's."""
    places = {story.mentioned.index(name) for name in story.answer}
    adjacent = {name for place, name in enumerate(story.mentioned) if {place - 1, place + 1} & places}
    return adjacent - set(story.answer)


def error_kind(story: Story, names: frozenset[str], intruders: frozenset[str]) -> str | None:
    """Appendix H.10: an answer with wrong objects recites the story, slips by one place, or does neither."""
    if not intruders:
        return None
    triples = [set(story.mentioned[start : start + 3]) for start in range(len(story.mentioned) - 2)]
    if any(triple <= names and len(triple & intruders) > 1 for triple in triples):
        return "enumeration"
    return "neighbour" if intruders <= neighbours(story) else "other"


def case_outcomes(context: Context, cases: Sequence[Case], conditions: Sequence[Condition]) -> Iterator[list[Row]]:
    """An outcome for `sweep`: what comes of each case's answer."""
    for answers in named_objects(context, [case.example for case in cases], conditions):
        yield [case.outcome(answer) for case, answer in zip(cases, answers, strict=True)]


@dataclass(frozen=True)
class Tagged:
    """Cases whose pairs all get one `tag`."""

    cases: Sequence[Case]
    tag: int

    @property
    def pairs(self) -> list[Pair]:
        return [case.pair for case in self.cases]

    def positions(self, token: Token) -> list[list[int]]:
        return [[tagged_position(case.example, token, case.pair, self.tag)] for case in self.cases]

    def known_to(self, context: Context, readers: Readers) -> "Tagged":
        """The cases whose probe has a direction for both tags. That is the same in every layer."""
        reader = next(iter(readers.values()))
        both = reader.directions(self.pairs, EXISTS) + reader.directions(self.pairs, REMOVED)
        known = [case for case, direction in zip(self.cases, both, strict=True) if direction.isfinite().all()]
        if len(known) < len(self.cases):
            context.notes.append(
                "Trials whose pair the probes never saw with both tags are left out. Raise task.examples."
            )
        return Tagged(known, self.tag)

    def found(self, context: Context, token: Token, readers: Readers) -> pd.DataFrame:
        """For each trial and layer, whether the probe finds the tag that is to be nulled."""
        prompts = [case.example.prompt() for case in self.cases]
        trials = [case.trial for case in self.cases]
        by_layer = read_layers(context.subject, prompts, "resid_post", self.positions(token), list(readers))
        frames = []
        for layer, states in by_layer.items():
            tags = readers[layer].read(self.pairs, states[:, 0])
            frames.append(pd.DataFrame({"trial": trials, "layer": layer, "found": (tags == self.tag).numpy()}))
        return stack(frames)

    def edit(self, token: Token, layer: int, reader: TagReader, method: str, strength: float = 0.0) -> Edit:
        """One of `METHODS`. With a `strength`, a tag is not only nulled but pushed that way."""
        where = self.positions(token)
        if method == "mean":
            return Replace("resid_post", where, layer, reader.mean)
        tag = OTHER_TAG[self.tag] if method == "other tag" else self.tag
        seed = layer if method == "random" else None
        directions = reader.directions(self.pairs, tag)
        return Erasure("resid_post", where, layer, directions, strength, seed, alone=method == "tag alone")

    def in_each_layer(self, token: Token, readers: Readers, methods: Sequence[str]) -> Conditions:
        """A condition for each method in each layer that has probes."""
        return [
            ({"token": token, "layer": layer, "method": method}, [self.edit(token, layer, reader, method)])
            for layer, reader in readers.items()
            for method in methods
        ]

    def undone(self, context: Context, conditions: Conditions) -> pd.DataFrame:
        """Each case under each condition, and whether that undid its operation.

        `target` is for its object, `success` also keeps the box's others, and `exact_success` brings in no more.
        """
        rows = sweep(context, self.cases, conditions, outcome=case_outcomes)
        should_be_named = self.tag == REMOVED
        rows["target"] = rows["valid"] & (rows["named"] == should_be_named)
        rows["success"] = rows["target"] & rows["others"]
        rows["exact_success"] = rows["success"] & ~rows["intruded"]
        return rows


def solved_cases(context: Context, design: str, split: Split, times: int = 1) -> list[Case]:
    """Trials that the model gets wholly right. Their pair is the queried box and the design's `target`."""
    task = boxes_task(context)
    wanted = times * task.settings.trials
    trials = task.trials(design, split, 2 * wanted)
    examples = trials.examples["original"]
    (answers,) = named_objects(context, examples)
    solved = [answer == set(example.story.answer) for example, answer in zip(examples, answers, strict=True)]
    trials = first_solved(trials, np.array(solved), wanted)
    cases = []
    for trial, example in enumerate(trials.examples["original"]):
        pair = example.story.query, trials.objects["target"][trial]
        cases.append(Case(trial, example, pair, frozenset(example.story.answer)))
    return cases


def stack_trials(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """`stack`, for a study that has nothing to say if every trial was left out."""
    rows = stack(frames)
    if rows.empty:
        raise NotMeasurable(UNSEEN)
    return rows


def outcome_shares(rows: pd.DataFrame, by: Sequence[str], **keys: Any) -> Iterator[Row]:
    """The estimates of the `OUTCOMES`."""
    return estimates(rows, {outcome: outcome for outcome in OUTCOMES}, proportion, by, blocks="trial", **keys)


def best_layer(rows: pd.DataFrame, outcome: str) -> int | None:
    """The layer in which nulling most often gives an outcome on the selection split."""
    by_layer = matching(rows, {"split": "selection", "method": "tag"}).groupby("layer")[outcome].mean()
    return int(by_layer.idxmax()) if len(by_layer) else None


def tested_in_best_layer(rows: pd.DataFrame, outcome: str) -> pd.DataFrame:
    return matching(rows, {"split": "evaluation", "layer": best_layer(rows, outcome)})


def over_random(rows: pd.DataFrame, outcome: str) -> pd.Series:
    """For each trial, the outcome with the tag nulled less that with a random push."""
    nulled = matching(rows, {"method": "tag"}).set_index("trial")[outcome]
    pushed = matching(rows, {"method": "random"}).set_index("trial")[outcome]
    return nulled.astype(float) - pushed.astype(float)


def at_the_best_layer(rows: pd.DataFrame, success: str, **keys: Any) -> Iterator[Row]:
    """How often nulling the tag gives the outcome `success`, and how much more often than a random push.

    The paper's success is met by a model that has begun to name every object, so it is also given without those.
    """
    for prefix in ("", "exact_"):
        outcome = prefix + success
        tested = tested_in_best_layer(rows, outcome)
        if tested.empty:
            continue
        nulled = matching(tested, {"method": "tag"})
        changes = over_random(tested, outcome)
        detail = f"L{tested['layer'].iloc[0]}"
        yield measured(f"{prefix}best", proportion(nulled[outcome], nulled["trial"]), **keys, detail=detail)
        yield measured(f"{prefix}effect", paired_change(changes, changes.index), **keys, detail=detail)


def found_at_best(rows: pd.DataFrame, **keys: Any) -> Iterator[Row]:
    """How often the probe finds the tag: the positive control of nulling."""
    tested = matching(tested_in_best_layer(rows, "found"), {"method": "tag"})
    return estimates(tested, "found", proportion, blocks="trial", **keys)


def nothing_to_null(nulled: Mapping[str, Any], probed: Mapping[str, Any], results: Results, group: str) -> str:
    """A claim's `unless`: that nulling does nothing says nothing about a tag that the probes do not find."""
    works = (results.per_run("exact_effect", group=group, **nulled)["low"] > LEAST_EFFECT).any()
    is_blind = (results.per_run("found", group=group, **probed)["value"] <= 0.5).any()
    return "the probes find no tag there to null" if is_blind and not works else ""
