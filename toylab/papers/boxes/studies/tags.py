"""Ternary probes: for each box and object, whether a phrase says that it exists there, is removed, or neither."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from toylab.methods.probe_bank import ProbeBank
from toylab.papers.boxes.studies.common import boxes_of, stories_of
from toylab.papers.boxes.studies.probe_banks import Sample, Target
from toylab.papers.boxes.task.example import BoxExample
from toylab.papers.boxes.task.task import BoxesTask
from toylab.papers.boxes.task.world import ABSENT, Phrase
from toylab.study import Context

Token = Literal["object", "box_id"]
TOKENS: tuple[Token, ...] = ("object", "box_id")
TOKEN_NAMES = {"object": "the object's token", "box_id": "the box's token"}
Pair = tuple[int, str]


def _mentions(example: BoxExample, token: Token) -> Iterator[tuple[int, int, Phrase, list[Pair]]]:
    """For each token of a kind: its position, its phrase's index, the phrase, and the pairs that it is a part of.

    A box that comes before its objects, as in "Box 0 contains the pen", can know of none, and is left out.
    """
    story = example.story
    objects = list(zip(example.ends("object"), story.object_mentions(), strict=True))
    last_object = {index: end for end, (index, _) in objects}
    for end, (index, named) in (
        objects if token == "object" else zip(example.ends(token), story.box_mentions(), strict=True)
    ):
        if token == "object" or end > last_object.get(index, end):
            yield end, index, story.phrases[index], [pair for pair in story.phrases[index].tags() if named in pair]


def tag_sample(task: BoxesTask, examples: Sequence[BoxExample], token: Token, cumulative: bool = False) -> Sample:
    """With `cumulative`, Appendix H.13's target too: the last tag of every pair so far."""
    column = {name: index for index, name in enumerate(task.nouns)}
    keys, local, so_far = list[dict[str, object]](), list[tuple[int, ...]](), list[tuple[int, ...]]()
    positions: list[list[int]] = []
    for example in examples:
        positions.append([])
        for end, index, phrase, pairs in _mentions(example, token):
            positions[-1].append(end)
            own = {pair: phrase.tags()[pair] for pair in pairs}
            before = example.story.phrases[:index] if cumulative else ()
            tags = {pair: tag for each in before for pair, tag in each.tags().items()} | own
            local += [(len(keys), box, column[name], tag) for (box, name), tag in own.items()]
            so_far += [(len(keys), box, column[name], tag) for (box, name), tag in tags.items() if cumulative]
            keys.append({"block": example.group, "kind": phrase.kind, "phrase": index + 1})

    def table(entries: Sequence[tuple[int, ...]]) -> Tensor:
        labels = torch.full((len(keys), task.boxes, len(column)), ABSENT, dtype=torch.int8)
        *cell, tag = torch.tensor(entries, dtype=torch.long).view(-1, 4).T
        labels[tuple(cell)] = tag.to(torch.int8)
        return labels

    labels = table(local)
    pair = labels != ABSENT
    masks = {"pair": pair, "box": pair.any(dim=2, keepdim=True), "object": pair.any(dim=1, keepdim=True)}
    flat = {name: mask.expand_as(pair).flatten(1) for name, mask in masks.items()}
    targets: dict[str, Target] = {token: Target(labels.flatten(1), 3, flat, balanced="pair")}
    if cumulative:
        labels = table(so_far)
        # Every box with each object of the earlier phrases alone: the phrase's own tag is of no help there.
        earlier = ((labels != ABSENT).any(dim=1, keepdim=True) & ~masks["object"]).expand_as(pair)
        wider = {"every_pair": labels.flatten(1) != ABSENT, **flat, "earlier": earlier.flatten(1)}
        targets["cumulative"] = Target(labels.flatten(1), 3, wider, balanced="earlier")
    prompts = [example.prompt() for example in examples]
    return Sample(prompts, positions, pd.DataFrame(keys), targets)


@dataclass(frozen=True)
class TagProbes:
    """One layer's probes at one kind of token, and the mean state there."""

    task: BoxesTask
    bank: ProbeBank
    mean: Float[Tensor, " width"]

    def directions(self, pairs: Sequence[Pair], tag: int) -> Float[Tensor, "pair width"]:
        """NaN for a pair whose probe never saw that tag."""
        probes = self._numbers(pairs)
        return self.bank.weights[tag, probes].where(self.bank.seen[tag, probes, None], torch.nan)

    def read(self, pairs: Sequence[Pair], states: Float[Tensor, "pair width"]) -> Int[Tensor, " pair"]:
        """The tag that each pair's probe finds in its state."""
        return self.bank.predict(states)[range(len(pairs)), self._numbers(pairs)]

    def _numbers(self, pairs: Sequence[Pair]) -> list[int]:
        return [box * len(self.task.nouns) + self.task.nouns.index(name) for box, name in pairs]


def fit_tags(context: Context, token: Token, layers: Sequence[int]) -> dict[int, TagProbes]:
    """Each layer's probes, fitted on the selection split."""
    task, probes = boxes_of(context), {}
    sample = tag_sample(task, stories_of(context, "selection"), token)
    rows = sample.fitted()
    for layer, states in sample.states(context, layers).items():
        bank = ProbeBank.fit(states[rows], sample.targets[token].labels[rows], 3, context.subject.budget)
        probes[layer] = TagProbes(task, bank.to("cpu"), states[rows].mean(dim=0).cpu())
    return probes


def tagged_token(example: BoxExample, token: Token, pair: Pair, tag: int) -> int:
    """The position of the last token of a kind whose phrase gives a pair this tag."""
    return max(
        end for end, _, phrase, pairs in _mentions(example, token) if pair in pairs and phrase.tags()[pair] == tag
    )
