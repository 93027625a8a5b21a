"""The paper's ternary probes: for each box and object, whether a phrase says that it exists there, or is removed.

There is a probe for each pair of a box and an object. It reads the object's token, or the box's.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from toylab.methods import ProbeBank, StoredStates
from toylab.papers.boxes.methods.answers import boxes_task, stories_of
from toylab.papers.boxes.methods.probing import Sample, Target
from toylab.papers.boxes.task.example import BoxExample
from toylab.papers.boxes.task.task import BoxesTask
from toylab.papers.boxes.task.world import ABSENT, EXISTS, REMOVED
from toylab.study import Context

Token = Literal["object", "box_id"]
TOKENS: tuple[Token, ...] = ("object", "box_id")
TOKEN_NAMES = {"object": "the object's token", "box_id": "the box's token"}
TAGS = {ABSENT: "absent", EXISTS: "exists", REMOVED: "removed"}
Pair = tuple[int, str]
"""A box and an object."""


class Mention(NamedTuple):
    """A token that names an object or a box, with the tags that its phrase gives to the pairs that it is a part of."""

    position: int
    phrase: int
    tags: dict[Pair, int]


def mentions(example: BoxExample, token: Token) -> Iterator[Mention]:
    """A box that comes before its objects, as in "Box 0 contains the pen", can know of none, and is left out."""
    story = example.story
    objects = list(zip(example.ends("object"), story.object_mentions(), strict=True))
    last_object_of_phrase = {phrase: position for position, (phrase, _) in objects}
    boxes = zip(example.ends("box_id"), story.box_mentions(), strict=True)
    for position, (phrase, named) in objects if token == "object" else boxes:
        if token == "object" or position > last_object_of_phrase.get(phrase, position):
            tags = {pair: tag for pair, tag in story.phrases[phrase].tags().items() if named in pair}
            yield Mention(position, phrase, tags)


def tagged_position(example: BoxExample, token: Token, pair: Pair, tag: int) -> int:
    """The position of the last token of a kind whose phrase gives a pair this tag."""
    return max(mention.position for mention in mentions(example, token) if mention.tags.get(pair) == tag)


def tag_sample(task: BoxesTask, examples: Sequence[BoxExample], token: Token, cumulative: bool = False) -> Sample:
    """Every token of a kind, with its own tags. With `cumulative`, each pair's last tag so far (Appendix H.13)."""
    positions, keys, own_tags, tags_so_far = [], [], [], []
    for example in examples:
        phrases = example.story.phrases
        own = list(mentions(example, token))
        positions.append([mention.position for mention in own])
        for mention in own:
            keys.append({"block": example.group, "kind": phrases[mention.phrase].kind, "phrase": mention.phrase + 1})
            own_tags.append(mention.tags)
            if cumulative:
                before = {pair: tag for phrase in phrases[: mention.phrase] for pair, tag in phrase.tags().items()}
                tags_so_far.append(before | mention.tags)

    labels = _labels(task, own_tags)
    own_pair = labels != ABSENT
    own_box = own_pair.any(dim=2, keepdim=True).expand_as(labels)
    own_object = own_pair.any(dim=1, keepdim=True).expand_as(labels)
    masks = {"pair": own_pair.flatten(1), "box": own_box.flatten(1), "object": own_object.flatten(1)}
    targets: dict[str, Target] = {token: Target(labels.flatten(1), len(TAGS), masks, balanced="pair")}
    if cumulative:
        labels = _labels(task, tags_so_far)
        tagged = labels != ABSENT
        # Every box with each object of the earlier phrases alone: the phrase's own tag is of no help there.
        earlier = tagged.any(dim=1, keepdim=True) & ~own_object
        masks = {"every_pair": tagged.flatten(1), **masks, "earlier": earlier.flatten(1)}
        targets["cumulative"] = Target(labels.flatten(1), len(TAGS), masks, balanced="earlier")
    return Sample([example.prompt() for example in examples], positions, pd.DataFrame(keys), targets)


def _labels(task: BoxesTask, rows: Sequence[Mapping[Pair, int]]) -> Int[Tensor, "row box object"]:
    column = {name: index for index, name in enumerate(task.nouns)}
    entries = [(row, box, column[name], tag) for row, tags in enumerate(rows) for (box, name), tag in tags.items()]
    row, box, name, tag = torch.tensor(entries, dtype=torch.long).view(-1, 4).T
    labels = torch.full((len(rows), task.boxes, len(column)), ABSENT, dtype=torch.int8)
    labels[row, box, name] = tag.to(torch.int8)
    return labels


@dataclass(frozen=True)
class TagReader:
    """One layer's probes at one kind of token, and the mean state there."""

    task: BoxesTask
    bank: ProbeBank
    mean: Float[Tensor, " width"]

    def directions(self, pairs: Sequence[Pair], tag: int) -> Float[Tensor, "pair width"]:
        """The weights for one tag of each pair's probe. NaN if it never saw that tag."""
        probes = self._probes_of(pairs)
        return self.bank.weights[tag, probes].where(self.bank.seen[tag, probes, None], torch.nan)

    def read(self, pairs: Sequence[Pair], states: Float[Tensor, "pair width"]) -> Int[Tensor, " pair"]:
        """The tag that each pair's probe finds in its state."""
        return self.bank.predict(states)[range(len(pairs)), self._probes_of(pairs)]

    def _probes_of(self, pairs: Sequence[Pair]) -> list[int]:
        return [box * len(self.task.nouns) + self.task.nouns.index(name) for box, name in pairs]


Readers = Mapping[int, TagReader]
"""By layer."""


def fit_readers(context: Context, token: Token, layers: Sequence[int]) -> Readers:
    """Each layer's probes, fitted on the selection split."""
    task = boxes_task(context)
    sample = tag_sample(task, stories_of(context, "selection"), token)
    fitted = sample.fitted()
    labels = sample.targets[token].labels[fitted]
    readers = {}
    for layer, states in StoredStates(context.subject, sample.examples, sample.positions, layers).items():
        bank = ProbeBank.fit(states[fitted], labels, len(TAGS), context.subject.budget)
        readers[layer] = TagReader(task, bank.to("cpu"), states[fitted].mean(dim=0).cpu())
    return readers
