"""Counter-state transplants: Appendix G.3.

Item d's states are copied into item k = d - 1 or d + 1 of the same input. If they carry the count so far, the
trace goes on from item d.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import pandas as pd
import torch
from torch import Tensor

from toylab.methods.controls import class_mean_directions, orthogonal_noise
from toylab.methods.patching import read_layers
from toylab.papers.counting.counts import HaystackTask, as_haystack
from toylab.study import Context, NotMeasurable, Row, Tables, identify, outcomes, stack
from toylab.subject import Add, Condition, Replace
from toylab.tasks.example import Example
from toylab.tasks.spans import Span
from toylab.tasks.task import Split

HORIZONS = (1, 2, 3, 4)
RANDOM_CONTROLS = 3
SELECTION_DEPTHS, EVALUATION_DEPTHS = (0.6,), (0.4, 0.6, 0.8)
"""Source items as shares of the count: the paper's 6, and 4, 6 and 8, of 10."""
SHORTER_SCOPES = {"last token": 1, "last four tokens": 4}
"""Tried as well where items are longer than these."""


@dataclass(frozen=True)
class Pair:
    """`source` is the input with its passage resized, so that its item d ends where `target`'s item k does."""

    source: Example
    target: Example
    d: int
    k: int
    names: Sequence[str]

    @property
    def positions(self) -> range:
        """The longest run that ends both items, and lies inside both."""
        return self.target.spans[Span.ITEM][self.k - 1][-len(self.target.spans[Span.ITEM][self.d - 1]) :]

    def content(self, item: int) -> tuple[int, ...]:
        span = self.target.spans[Span.ITEM_CONTENT][item - 1]
        return self.target.tokens[span.start : span.stop]


def make_pairs(context: Context, split: Split, depths: Sequence[float]) -> list[Pair]:
    """From the traces of the largest count that list every needle once, in order, with no written index."""
    task, examples = as_haystack(context.task), context.examples(split)
    count = max(example.labels["count"] for example in task.examples(split))
    moves = [(d, k) for d in sorted({round(depth * count) for depth in depths}) for k in (d - 1, d + 1)]
    if not (moves := [move for move in moves if min(move) >= 1 and max(move) < count]):
        raise NotMeasurable("It needs a count of at least three.")
    pairs = [
        Pair(task.shifted(e, e.ends(Span.ITEM)[k - 1] - e.ends(Span.ITEM)[d - 1]), e, d, k, names)
        for e in examples
        if e.labels["count"] == count and not e.spans.get("numbered_item")
        if (names := task.names(e, "item")) == task.names(e, "needle")
        for d, k in moves
    ]
    if not pairs:
        raise NotMeasurable(
            f"No {split} trace lists all {count} needles without numbers. Try mode=bullet or trace=gold."
        )
    return pairs


def logit_shifts(context: Context) -> pd.DataFrame:
    """On the selection split, how far a transplant in each layer moves the next item's logits towards the source's."""
    layers = context.swept_layers(context.subject.reaching_layers)
    pairs = [
        pair for pair in make_pairs(context, "selection", SELECTION_DEPTHS) if pair.names[pair.d] != pair.names[pair.k]
    ]
    if not pairs:
        raise NotMeasurable("In no selection input would the two continuations differ.")
    asked = [pair.target.through(pair.target.ends(Span.ITEM_QUERY)[pair.k]) for pair in pairs]
    where = [pair.positions for pair in pairs]
    states = read_layers(context.subject, [pair.source for pair in pairs], "resid_post", where, layers)
    conditions = [[], *([Replace("resid_post", where, layer, states[layer])] for layer in layers)]
    options = [[pair.content(pair.d + 1), pair.content(pair.k + 1)] for pair in pairs]
    lead = -context.subject.score_each(asked, options, conditions).diff(dim=2)[:, :, 0]
    who = _identify(pairs)
    return pd.concat(
        who.assign(layer=layer, shift=shift.numpy()) for layer, shift in zip(layers, lead[1:] - lead[0], strict=True)
    )


def choose_layer(shifts: pd.DataFrame) -> tuple[int, bool]:
    """The paper's rule, and whether any layer met it.

    Among layers whose median shift is positive in both directions, take the earliest that reaches 95% of the
    peak. If there is none, take the peak itself, so that a null result is still measured.
    """
    by_direction = shifts.groupby(["layer", shifts["d"] > shifts["k"]])["shift"].median()
    strength = shifts.groupby(["layer", "input"])["shift"].mean().groupby("layer").median()
    qualified = strength[(by_direction > 0).groupby("layer").all() & (strength > 0)]
    if qualified.empty:
        return int(strength.idxmax()), False
    return int(qualified.index[qualified >= 0.95 * qualified.max()][0]), True


def continuations(context: Context, layer: int) -> Tables:
    """For each condition, whether generation follows the source: over each horizon, and step by step."""
    task, pairs = as_haystack(context.task), make_pairs(context, "evaluation", EVALUATION_DEPTHS)
    asked = [pair.target.through(pair.positions[-1]) for pair in pairs]
    labels, conditions = zip(*interventions(context, pairs, asked, layer), strict=True)
    decoding, who = replace(task.decoding, max_tokens=task.budgets.continuation), _identify(pairs)
    generated = context.subject.generate_each(asked, decoding, conditions)
    horizons, steps = [], []
    for label, listed in zip(labels, outcomes.read_each(partial(_listed, task), asked, generated), strict=True):
        horizons += [rows.assign(layer=layer, **label) for rows in _by_horizon(who, pairs, listed)]
        if label["condition"] == "transplant":
            steps += [rows.assign(layer=layer, **label) for rows in _by_step(who, pairs, listed)]
    return {"transplant_counter.csv": stack(horizons), "transplant_steps.csv": stack(steps)}


def _by_horizon(who: pd.DataFrame, pairs: Sequence[Pair], listed: Sequence[list[str]]) -> Iterator[pd.DataFrame]:
    """Exact matches of the next few items, on the pairs whose two continuations are that long and differ."""
    for horizon in HORIZONS:
        ahead = [(pair.names[pair.d :][:horizon], pair.names[pair.k :][:horizon]) for pair in pairs]
        eligible = [len(source) == len(target) == horizon and source != target for source, target in ahead]
        follows = [[items[:horizon] == one for one in both] for items, both in zip(listed, ahead, strict=True)]
        rows = who.join(pd.DataFrame(follows, columns=["follows_source", "follows_target"]))
        yield rows[eligible].assign(horizon=horizon)


def _by_step(who: pd.DataFrame, pairs: Sequence[Pair], listed: Sequence[list[str]]) -> Iterator[pd.DataFrame]:
    """Each step of the pairs that have followed the source so far, and for which it has an item left.

    A step at which the target would write the same item shows nothing, and is left out.
    """
    for step in HORIZONS:
        eligible, follows = [], []
        for pair, items in zip(pairs, listed, strict=True):
            source, target = pair.names[pair.d :][:step], pair.names[pair.k :][:step]
            tells = len(source) == step and source[0] != target[0] and source[step - 1 :] != target[step - 1 :]
            eligible.append(tells and items[: step - 1] == source[:-1])
            follows.append(items[:step] == source)
        yield who.assign(follows_source=follows, step=step)[eligible]


def _listed(task: HaystackTask, prefix: Example, generated: tuple[int, ...]) -> list[str]:
    """The items that follow; none if the output is malformed, which fails at every horizon."""
    malformed = task.score(prefix, prefix.output + generated).errors.get("malformed")
    return [] if malformed else task.following_items(prefix, generated)


def interventions(
    context: Context, pairs: Sequence[Pair], asked: Sequence[Example], layer: int
) -> Iterator[tuple[Row, Condition]]:
    def label(condition: str, scope: str = "item", replicate: int = 1) -> Row:
        return {"scope": scope, "condition": condition, "replicate": replicate}

    # Last token first, so that slot i of every pair is equally far from its item's end.
    where = [pair.positions[::-1] for pair in pairs]
    source, own = (
        read_layers(context.subject, examples, "resid_post", where, [layer])[layer]
        for examples in ([pair.source for pair in pairs], asked)
    )
    scopes = {"item": source.shape[1]} | (SHORTER_SCOPES if source.shape[1] > max(SHORTER_SCOPES.values()) else {})
    for scope, size in scopes.items():
        tail = [positions[:size] for positions in where]
        yield label("transplant", scope), [Replace("resid_post", tail, layer, source[:, :size])]
        yield label("self", scope), [Replace("resid_post", tail, layer, own[:, :size])]
    yield label("clean"), []
    directions, generator = _progress_directions(context, layer, source.shape[1]), torch.Generator().manual_seed(0)
    for replicate in range(1, RANDOM_CONTROLS + 1):
        changes = zip((source - own).unbind(1), directions, strict=True)
        noise = torch.stack([orthogonal_noise(change, basis, generator) for change, basis in changes], dim=1)
        yield label("orthogonal", replicate=replicate), [Add("resid_post", where, layer, noise)]


def _progress_directions(context: Context, layer: int, length: int) -> list[Tensor]:
    """For each of an item's tokens, last first, the directions in which its mean state moves most with the index."""
    examples = context.examples("selection")
    positions = [
        [max(item[0], item[-1] - back) for item in e.spans[Span.ITEM] for back in range(length)] for e in examples
    ]
    states = read_layers(context.subject, examples, "resid_post", positions, [layer])[layer].unflatten(1, (-1, length))
    present = ~states[:, :, 0, 0].isnan()
    return [class_mean_directions(token, present.nonzero()[:, 1]) for token in states[present].unbind(1)]


def _identify(pairs: Sequence[Pair]) -> pd.DataFrame:
    return identify([pair.target for pair in pairs]).assign(
        d=[pair.d for pair in pairs],
        k=[pair.k for pair in pairs],
        direction=["forward" if pair.d > pair.k else "backward" for pair in pairs],
        same_character=[pair.names[pair.d - 1] == pair.names[pair.k - 1] for pair in pairs],
        due=[repr(pair.names[pair.k]) for pair in pairs],
    )
