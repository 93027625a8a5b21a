"""Does a push along the running index's direction, at the last needle, move the answer? Appendix D.2.

1. In each layer, fit a ridge probe of the running index at the needles, on the selection split's largest count.
2. Push the last needle of a small count one standard deviation up that direction, and then down it.
3. As a control, push as far in an orthogonal direction.
4. As a positive control, push the answer query along the direction of the final count.

In a toy model that push is often too small to move the answer even there. So it also gets a whole step, in both
places: from the mean state of its own label to that of the next, up and down.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, ClassVar

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from toylab.methods import orthogonal_noise
from toylab.methods.intervals import bootstrap_mean, greatest, proportion
from toylab.methods.probes import States, ridge_direction
from toylab.papers.counting.methods.findings import nonthinking
from toylab.papers.counting.methods.pathway import (
    PathwayStudy,
    answer_states,
    answers_and_expected,
    possible_counts,
    with_count,
)
from toylab.papers.counting.methods.states import FINAL_COUNT, RUNNING_INDEX, read_samples
from toylab.study import (
    Block,
    Chart,
    Claim,
    Conditions,
    Context,
    Measure,
    NotMeasurable,
    Results,
    Row,
    Rule,
    Tables,
    estimates,
    facets,
    measured,
    outcomes,
    sweep,
)
from toylab.subject import Add, Positions
from toylab.tasks import Example, Span

ROWS = "steering.csv"
STEERED_COUNT = 3
CONTROL_LAYERS = 4
POSITIVE_CONTROL = "count, at the answer query"
STEP, STEP_CONTROL = "a whole step", "a whole step, at the answer query"
EFFECTS = {
    "expected_shift": "shift of the expected count, the intended way",
    "moved": "share of answers moved the intended way",
}

DOES_NOT_STEER = Claim(
    "A push on the last needle does not steer the answer",
    nonthinking("most_moved", direction="count"),
    below=0.5,
    needs=[
        "shallow_states_restore",
        "needles_hold_index",
        Rule(
            "A push at the answer query does steer it", nonthinking("most_moved", direction=POSITIVE_CONTROL), above=0.5
        ),
    ],
    id="push_does_not_steer",
    phrase="how often the push moves the answer the intended way, in the best layer",
    paper="Appendix D.2",
)
NOR_A_WHOLE_STEP = replace(
    DOES_NOT_STEER,
    also=[Rule("Nor does a whole step", nonthinking("most_moved", direction=STEP), below=0.5)],
    needs=[
        "shallow_states_restore",
        "needles_hold_index",
        Rule(
            "A whole step at the answer query steers it", nonthinking("most_moved", direction=STEP_CONTROL), above=0.5
        ),
    ],
)


class Steering(PathwayStudy):
    name = "steering"
    title = "Steering along the count"
    measures: ClassVar = {
        **Measure.each(["inputs", "direction", "layer"], **EFFECTS),
        "most_moved": Measure("the share of answers moved the intended way, in the best layer", by=["direction"]),
    }

    def measure(self, context: Context) -> Tables:
        prefixes = outcomes.through_answer_query(context.examples("evaluation"))
        layers = context.swept_layers()
        inner_counts = possible_counts(context)[1:-1]
        if not inner_counts:
            raise NotMeasurable("It needs a count with others on both sides.")
        context.note_reach(layers)

        prefixes = with_count(prefixes, min(inner_counts, key=lambda count: abs(count - STEERED_COUNT)))
        conditions = [({"direction": "none", "sign": 0}, []), *self.pushes(context, prefixes, layers)]
        return {ROWS: sweep(context, prefixes, conditions, outcome=answers_and_expected, against_clean=_movement)}

    def pushes(self, context: Context, prefixes: Sequence[Example], layers: Sequence[int]) -> Conditions:
        return _pushes(context, prefixes, layers)

    def estimate(self, tables: Tables) -> Iterator[Row]:
        rows = tables[ROWS]
        for inputs, kept in {"all": rows, "correct": rows[rows["clean_correct"]]}.items():
            yield from estimates(kept, "expected_shift", bootstrap_mean, by=["direction", "layer"], inputs=inputs)
            yield from estimates(kept, "moved", proportion, by=["direction", "layer"], inputs=inputs)
        for direction, pushed in rows.dropna(subset="layer").groupby("direction", sort=False):
            by_layer = [proportion(own["moved"], own["block"]) for _, own in pushed.groupby("layer")]
            yield measured("most_moved", greatest(by_layer), direction=direction)

    def show(self, results: Results) -> Iterator[Block]:
        yield Chart(
            "steering",
            "Linear steering (the paper's Appendix D.2)",
            "The last needle is pushed one standard deviation up and down the ridge probe's direction, or as far "
            "in a random orthogonal one. A direction that the model uses moves the answer its way. The same "
            "method at the answer query shows whether such a push can move it at all. A whole step goes from one "
            "label's mean state to the next one's.",
            "steering_summary.csv",
            facets(results, EFFECTS, x="layer", hue="direction", col="measure", where={"inputs": "all"}),
        )


class PretrainedSteering(Steering):
    tasks = ("needles",)
    claims = (DOES_NOT_STEER,)


class ToySteering(Steering):
    tasks = ("counting",)
    claims = (NOR_A_WHOLE_STEP,)

    def pushes(self, context: Context, prefixes: Sequence[Example], layers: Sequence[int]) -> Conditions:
        return [*super().pushes(context, prefixes, layers), *_whole_steps(context, prefixes, layers)]


def _whole_steps(context: Context, prefixes: Sequence[Example], layers: Sequence[int]) -> Conditions:
    samples = read_samples(context.subject, context.examples("selection"), Span.NEEDLE, layers)
    counts, own = possible_counts(context), prefixes[0].labels["count"]
    places: dict[str, tuple[str, Positions]] = {
        STEP: (RUNNING_INDEX, [example.spans[Span.NEEDLE][-1] for example in prefixes]),
        STEP_CONTROL: (FINAL_COUNT, Span.ANSWER_QUERY),
    }
    conditions: Conditions = []
    for layer, sign, direction in product(layers, (1, -1), places):
        target, where = places[direction]
        states = samples[target].layers[layer]
        start, end = (states.features[states.labels == n].mean(axis=0) for n in (own, counts[counts.index(own) + sign]))
        labels = {"direction": direction, "sign": sign, "layer": layer}
        conditions.append((labels, [Add("resid_post", where, layer, torch.tensor(end - start))]))
    return conditions


def _pushes(context: Context, prefixes: Sequence[Example], layers: Sequence[int]) -> Conditions:
    fullest = with_count(context.examples("selection"), possible_counts(context)[-1])
    at_needles = read_samples(context.subject, fullest, Span.NEEDLE, layers)[RUNNING_INDEX].layers
    at_answer = answer_states(context)
    last_needles = [example.spans[Span.NEEDLE][-1] for example in prefixes]
    generator = torch.Generator().manual_seed(0)
    control_layers = context.coarse(layers, CONTROL_LAYERS)  # The claim is about the best of all layers.

    conditions: Conditions = []
    for layer in layers:
        along_index = _one_deviation(at_needles[layer])
        across_index = orthogonal_noise(along_index, F.normalize(along_index[None]), generator)
        pushes: dict[str, tuple[Positions, Tensor]] = {
            "count": (last_needles, along_index),
            "orthogonal": (last_needles, across_index),
            POSITIVE_CONTROL: (Span.ANSWER_QUERY, _one_deviation(at_answer[layer])),
        }
        conditions += [
            ({"direction": direction, "sign": sign, "layer": layer}, [Add("resid_post", where, layer, sign * push)])
            for direction, (where, push) in pushes.items()
            if direction != "orthogonal" or layer in control_layers
            for sign in (1, -1)
        ]
    return conditions


def _one_deviation(states: States) -> Tensor:
    """One standard deviation of the states along their ridge probe's direction, as a vector."""
    unit = torch.tensor(ridge_direction(states), dtype=torch.float32)
    return unit * (torch.tensor(states.features) @ unit).std()


def _movement(rows: pd.DataFrame, clean: pd.DataFrame) -> dict[str, Any]:
    """How a push changes the answer, its own way. An output that is no number has not moved that way."""
    change = rows["sign"] * (rows["prediction"] - clean["prediction"])
    moved = (change > 0).fillna(False).astype(float)
    return {
        "clean_correct": clean["correct"],
        "expected_shift": rows["sign"] * (rows["expected"] - clean["expected"]),
        "moved": moved.where(clean["valid"]),
    }
