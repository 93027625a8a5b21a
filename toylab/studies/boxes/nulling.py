"""Takes a tag out of one token in one layer, and lets the model answer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from toylab.methods import erasure
from toylab.methods.intervals import paired_change, proportion
from toylab.methods.patching import read_layers
from toylab.studies.boxes.common import answers
from toylab.studies.boxes.tags import Pair, TagProbes, Token, tagged_token
from toylab.studies.results import matching
from toylab.studies.study import Context, Row, measured
from toylab.subject import Replace
from toylab.tasks.boxes.task import BoxExample
from toylab.tasks.boxes.world import EXISTS, REMOVED

METHODS = ("tag", "random", "other tag", "mean", "tag alone")


@dataclass(frozen=True)
class Tagged:
    """Examples in each of which the story gives one pair the `tag`."""

    examples: Sequence[BoxExample]
    pairs: Sequence[Pair]
    tag: int
    trials: Sequence[int]

    def nulled(
        self, context: Context, token: Token, layer: int, probes: TagProbes, methods: Sequence[str]
    ) -> Iterator[pd.DataFrame]:
        """For each method, whether the pair's object is named, and whether the box's other objects all are."""
        own, other = (probes.directions(self.pairs, tag) for tag in (self.tag, EXISTS + REMOVED - self.tag))
        kept = (own + other).isfinite().all(dim=1).nonzero()[:, 0].tolist()
        if len(kept) < len(self.pairs):
            context.notes.append(
                "Trials whose pair the probes never saw with both tags are left out. Raise task.examples."
            )
        if not kept:
            return
        examples, own, other = [self.examples[i] for i in kept], own[kept], other[kept]
        where = [[tagged_token(self.examples[i], token, self.pairs[i], self.tag)] for i in kept]
        prompts = [example.prompt() for example in examples]
        states = read_layers(context.subject, prompts, "resid_post", where, [layer])[layer][:, 0]
        new = {
            "tag": erasure.nulled(states, own),
            "random": erasure.pushed_at_random(states, own, seed=layer),
            "other tag": erasure.nulled(states, other),
            "mean": probes.mean.expand_as(states),
            "tag alone": erasure.along(states, own),
        }
        conditions = [[Replace("resid_post", where, layer, new[method][:, None])] for method in methods]
        for method, said in zip(methods, answers(context, examples, conditions), strict=True):
            rows = []
            for trial, example, names in zip(kept, examples, said, strict=True):
                target = self.pairs[trial][1]
                others = set(example.story.answer) - {target}
                outcome = {
                    "valid": names is not None,
                    "correct": names == set(example.story.answer),
                    "named": target in (names or ()),
                    "others": others <= (names or set()),
                }
                rows.append({"trial": self.trials[trial], "token": token, "layer": layer, "method": method} | outcome)
            yield pd.DataFrame(rows)


def in_the_best_layer(rows: pd.DataFrame, outcome: str) -> pd.DataFrame:
    """The evaluation rows of the layer in which nulling most often gives an outcome on the selection split."""
    by_layer = matching(rows, {"split": "selection", "method": "tag"}).groupby("layer")[outcome].mean()
    return matching(rows, {"split": "evaluation", "layer": by_layer.idxmax() if len(by_layer) else None})


def at_the_best_layer(rows: pd.DataFrame, outcome: str, **keys: object) -> Iterator[Row]:
    """How often nulling the tag gives an outcome, and how much more often than a random push."""
    if len(best := in_the_best_layer(rows, outcome).set_index("trial")):
        tag, random = (best.loc[best["method"] == method, outcome].astype(float) for method in ("tag", "random"))
        detail = f"L{best['layer'].iloc[0]}"
        yield measured("best", proportion(tag, tag.index), **keys, detail=detail)
        yield measured("effect", paired_change(tag - random, tag.index), **keys, detail=detail)
