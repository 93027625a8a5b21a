"""Counter-state transplants: Appendix G.3.

Item d's states are copied into item k = d - 1 or d + 1 of the same input. If they carry the count so far, the
trace goes on from item d.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd
import torch
from torch import Tensor

from toylab.errors import NotMeasurable
from toylab.methods.controls import class_mean_directions, orthogonal_noise
from toylab.methods.patching import read_layers
from toylab.studies import outcomes
from toylab.studies.study import Context, identify
from toylab.subject import Add, Condition, Read, Replace
from toylab.tasks.example import Example

HORIZONS = (1, 2, 3, 4)
RANDOM_CONTROLS = 3
SELECTION_DEPTHS, EVALUATION_DEPTHS = (0.6,), (0.4, 0.6, 0.8)
"""Source items as shares of the count: the paper's 6, and 4, 6 and 8, of 10."""


@dataclass(frozen=True)
class Pair:
    """`source` is the input with its passage resized, so that its item d stands where `target` has item k."""

    source: Example
    target: Example
    d: int
    k: int

    @property
    def positions(self) -> range:
        return self.target.spans["item"][self.k - 1]

    def continuation(self, item: int) -> list[tuple[int, ...]]:
        return _contents(self.target)[item:]


def _contents(example: Example) -> list[tuple[int, ...]]:
    return [example.tokens[span.start : span.stop] for span in example.spans["item_content"]]


def make_pairs(context: Context, examples: Sequence[Example], depths: Sequence[float]) -> list[Pair]:
    count = max(example.labels["count"] for example in examples)
    sources = sorted({round(depth * count) for depth in depths})
    pairs = [
        Pair(context.haystack.shifted(e, e.spans["item"][k - 1].start - e.spans["item"][d - 1].start), e, d, k)
        for e in examples
        if e.labels["count"] == count
        for d in sources
        for k in (d - 1, d + 1)
        if min(d, k) >= 1 and max(d, k) < count
    ]
    if not pairs:
        raise NotMeasurable("It needs a count of at least three.")
    return pairs


def _states(
    context: Context, pairs: Sequence[Pair], examples: Sequence[Example], layers: Sequence[int]
) -> dict[int, Tensor]:
    return read_layers(context.subject, examples, "resid_post", [pair.positions for pair in pairs], layers)


def logit_shifts(context: Context) -> pd.DataFrame:
    """On the selection split, how far a transplant in each layer moves the next item's logits towards the source's."""
    layers = list(context.subject.layers[:-1])  # After the last block, no later token can read a state.
    if not layers:
        raise NotMeasurable("It needs a model with at least two layers.")
    pairs = make_pairs(context, context.examples("selection"), SELECTION_DEPTHS)
    pairs = [pair for pair in pairs if pair.continuation(pair.d)[0][0] != pair.continuation(pair.k)[0][0]]
    if not pairs:
        raise NotMeasurable("In no selection input would the two continuations differ.")
    asked = [pair.target.through(pair.target.ends("item_query")[pair.k]) for pair in pairs]
    where, states = (
        [pair.positions for pair in pairs],
        _states(context, pairs, [pair.source for pair in pairs], layers),
    )
    conditions = [[], *([Replace("resid_post", where, layer, states[layer])] for layer in layers)]
    logits = context.subject.run_each(asked, {"logits": Read("logits", outcomes.last_tokens(asked))}, conditions)[
        "logits"
    ][:, :, 0]
    rows = torch.arange(len(pairs))
    lead = (
        logits[:, rows, [p.continuation(p.d)[0][0] for p in pairs]]
        - logits[:, rows, [p.continuation(p.k)[0][0] for p in pairs]]
    )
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


def continuations(context: Context, layer: int) -> Iterator[pd.DataFrame]:
    """For each condition and horizon, whether generation follows the source, on the pairs where that would show."""
    pairs = make_pairs(context, context.examples("evaluation"), EVALUATION_DEPTHS)
    asked = [pair.target.through(pair.positions[-1]) for pair in pairs]
    conditions, who = _conditions(context, pairs, asked, layer), _identify(pairs)
    generated = context.subject.generate_each(asked, context.task.decoding, [edits for _, _, edits in conditions])
    for (name, replicate, _), outputs in zip(conditions, generated, strict=True):
        listed = [
            _listed(context, prefix, output)[pair.k :]
            for pair, prefix, output in zip(pairs, asked, outputs, strict=True)
        ]
        for horizon in HORIZONS:
            ahead = [(pair.continuation(pair.d)[:horizon], pair.continuation(pair.k)[:horizon]) for pair in pairs]
            eligible = [len(source) == len(target) == horizon and source != target for source, target in ahead]
            follows = [[items[:horizon] == one for one in both] for items, both in zip(listed, ahead, strict=True)]
            rows = who.join(pd.DataFrame(follows, columns=["follows_source", "follows_target"]))
            yield rows[eligible].assign(layer=layer, condition=name, replicate=replicate, horizon=horizon)


def _listed(context: Context, prefix: Example, generated: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The items of a whole output; none if it is malformed, which fails at every horizon."""
    output = prefix.output + generated
    malformed = context.task.score(prefix, output).errors.get("malformed")
    return [] if malformed else _contents(context.task.with_output(prefix, output))


def _conditions(
    context: Context, pairs: Sequence[Pair], asked: Sequence[Example], layer: int
) -> list[tuple[str, int, Condition]]:
    where = [pair.positions for pair in pairs]
    source, own = (_states(context, pairs, examples, [layer])[layer] for examples in ([p.source for p in pairs], asked))
    directions, generator = (
        _progress_directions(context, layer, source.shape[1]),
        torch.Generator().manual_seed(0),
    )
    conditions: list[tuple[str, int, Condition]] = [
        ("transplant", 1, [Replace("resid_post", where, layer, source)]),
        ("self", 1, [Replace("resid_post", where, layer, own)]),
        ("clean", 1, []),
    ]
    for replicate in range(1, RANDOM_CONTROLS + 1):
        noise = [
            orthogonal_noise(change, basis, generator)
            for change, basis in zip((source - own).unbind(1), directions, strict=True)
        ]
        conditions.append(("orthogonal", replicate, [Add("resid_post", where, layer, torch.stack(noise, dim=1))]))
    return conditions


def _progress_directions(context: Context, layer: int, item_length: int) -> list[Tensor]:
    """For each token of an item, the three directions in which its mean state moves most with the running index."""
    examples, directions = context.examples("selection"), []
    for token in range(item_length):
        positions = [[item[min(token, len(item) - 1)] for item in example.spans["item"]] for example in examples]
        states = read_layers(context.subject, examples, "resid_post", positions, [layer])[layer]
        present = ~states[:, :, 0].isnan()
        directions.append(class_mean_directions(states[present], present.nonzero()[:, 1]))
    return directions


def _identify(pairs: Sequence[Pair]) -> pd.DataFrame:
    same = [_contents(pair.target)[pair.d - 1] == _contents(pair.target)[pair.k - 1] for pair in pairs]
    return identify([pair.target for pair in pairs]).assign(
        d=[p.d for p in pairs], k=[p.k for p in pairs], same_character=same
    )
