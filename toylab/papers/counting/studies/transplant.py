"""Does a state that is copied from elsewhere take the count with it? Appendices D.3 and G.3.

The counter-state transplant, for a model with a trace:

1. Copy the states of one item, the source, into the item before or after it, the target, in the same input.
2. Choose the layer on the selection split, by how far that moves the next item's logits.
3. Let the model go on. If the states carry the count so far, the trace goes on from the source.
4. The controls copy the target's own states, or add a random change of the same size.

Few of the paper's pairs can tell progress from content, or show a second step. So a toy model also gets pairs that are
drawn for each question, from traces of every count. Those of the same character have a layer chosen for them.

The answer-state transplant, teacher-forced:

1. Copy the answer query's state from an input of the same block that has more or fewer needles.
2. See whether the model now gives that source's answer.
3. The control copies from the next block's input with the target's own count.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from random import Random
from typing import Any, ClassVar

import pandas as pd
import torch
from torch import Tensor

from toylab.methods import class_mean_directions, orthogonal_noise, read_layers
from toylab.methods.intervals import NO_DATA, bootstrap_mean, paired_change, proportion
from toylab.papers.counting.counts import as_haystack
from toylab.papers.counting.methods.findings import MARGIN, Mode, nonthinking, thinking, without_copy
from toylab.study import (
    Block,
    Chart,
    Claim,
    Conditions,
    Context,
    Measure,
    NotMeasurable,
    Quantity,
    Results,
    Row,
    Rule,
    Study,
    Tables,
    charts,
    estimates,
    identify,
    matching,
    measured,
    outcomes,
    stack,
    sweep,
    wording,
)
from toylab.subject import Add, Condition, Replace
from toylab.tasks import Example, Span, Split

SELECTION = "transplant_selection.csv"
COUNTER = "transplant_counter.csv"
STEPS = "transplant_steps.csv"
ALIKE_SELECTION = "transplant_alike_selection.csv"
ALIKE = "transplant_alike.csv"
TWO_STEPS = "transplant_two_steps.csv"
ANSWER = "transplant_answer.csv"
APART = "transplant_apart.csv"

SELECTION_DEPTHS = (0.6,)
EVALUATION_DEPTHS = (0.4, 0.6, 0.8)
"""Source items as shares of the count: the paper's 6, and 4, 6 and 8, of 10."""
HORIZONS = (1, 2, 3, 4)
"""How many of the following items are looked at."""
SHORTER_SCOPES = {"last token": 1, "last four tokens": 4}
"""Copied as well as the whole item, where items are longer than these."""
RANDOM_CONTROLS = 3
NEARLY_THE_PEAK = 0.95
ALL_PAIRS, SAME_CHARACTER = "all pairs", "same character"

FAR_OFFSETS = (3, 5)
"""How far from the target's count a distant source's is."""
NEAR_SCOPES = ("state", "cumulative", "attention only")
FAR_SCOPES = ("state", "from the layer on")
ADJACENT, SAME = "adjacent count", "same count"
LEAST_CARRIED = 0.25
"""A state that moves fewer answers than this has a say in them, and does not carry them."""


def _over(control: str, pairs: str = ALL_PAIRS) -> Quantity:
    return thinking("counter_effect", pairs=pairs, horizon=1, condition=control, scope="item")


def _content_may_steer(control: str, results: Results, group: str) -> str:
    caveat = "the item's content is copied too, and may be all that steers"
    rows = results.select("counter_effect", group=group, **_over(control, SAME_CHARACTER).keys)
    if wording.has_value(rows):
        caveat += f"; between items of the same content, it is {wording.number(rows)}"
    return caveat


def _late_state_carries(mode: Mode, words: str, *, id: str, paper: str) -> Claim:
    return Claim(
        f"A late answer state carries the answer, {words}",
        mode("late_effect"),
        above=LEAST_CARRIED,
        beyond=[Rule("It beats a state of the target's own count", mode("late_over_control"), above=0)],
        id=id,
        phrase="how much more often the answer is the source's once its late state is copied in",
        paper=paper,
    )


STEERS = Claim(
    "A counter state steers the trace",
    _over("self"),
    above=0,
    margin=MARGIN,
    caveat=partial(_content_may_steer, "self"),
    id="counter_steers",
    phrase="how much more often the trace goes on from an item whose state was copied in",
    main=True,
    paper="0.383 [0.100, 0.660]",
)
BEATS_ITS_OWN = replace(STEERS.rule, text="It beats the item's own state")
BEYOND_A_PUSH = Claim(
    "It does so beyond a random push",
    _over("orthogonal"),
    above=0,
    margin=MARGIN,
    beyond=[BEATS_ITS_OWN],
    caveat=partial(_content_may_steer, "orthogonal"),
    id="counter_beats_push",
    phrase="how much more often it does so than after a random push of the same size",
    paper="0.160 [0.042, 0.290]",
)
PROGRESS_ALONE = Claim(
    "Progress moves without content",
    _over("self", SAME_CHARACTER),
    above=0,
    margin=MARGIN,
    beyond=[Rule("It beats a random push", _over("orthogonal", SAME_CHARACTER), above=0)],
    id="progress_moves_alone",
    phrase="how much more often the trace goes on from a copied item with the same character",
    paper="not tested",
)
GOES_ON = Claim(
    "A forward transplant steers the step after too",
    thinking("keeps_following", direction="forward", step=2),
    above=0.5,
    needs=["counter_steers"],
    id="steers_the_step_after",
    phrase="how often the second step follows the copied state, if the first did",
    paper="24 of 24, and 20 of 21",
)
GOES_ON_TWO_STEPS = replace(
    GOES_ON,
    measure=thinking("two_step_effect"),
    above=0,
    margin=MARGIN,
    also=[Rule("If the first step follows, the second mostly does", thinking("second_after_first"), above=0.5)],
    beyond=[BEATS_ITS_OWN],
    needs=[],
    phrase="how much more often the next two items go on from an item whose state was copied in",
)
LATE_WITH_THINKING = _late_state_carries(thinking, "with Thinking", id="late_state_thinking", paper="1.00 (0% to 100%)")
LATE_WITHOUT_THINKING = _late_state_carries(
    nonthinking, "without Thinking", id="late_state_nonthinking", paper="0.55 (20% to 75%)"
)


class Transplant(Study):
    name = "transplant"
    title = "State transplants"
    spans = (Span.NEEDLE, Span.ANSWER_QUERY)
    counts_needles = True
    selection_tables = (SELECTION, ALIKE_SELECTION)
    in_paper: ClassVar = {"transplant_directions": "Figures 5C, 26 and 32"}
    measures: ClassVar = {
        **Measure.each(
            ["pairs", "scope", "horizon", "condition"],
            follows_source="how often the trace goes on from the source",
            counter_effect="how often the trace goes on from the source, transplant minus control",
        ),
        **Measure.each(
            ["scope", "horizon", "condition", "direction"],
            follows_source_by_direction="how often the trace goes on from the source",
            counter_effect_by_direction="how often the trace goes on from the source, transplant minus control",
        ),
        "keeps_following": Measure(
            "how often a step follows the source, given that all before it did", by=["direction", "step"]
        ),
        "logit_shift": Measure(
            "the shift of the next item's logits towards the source's, on the selection split", by=["pairs", "layer"]
        ),
        "agreement": Measure("agreement with the source's answer", by=["layer", "scope", "donor"]),
        "source_count_match": Measure(
            "how often the answer is the source's count, where both were right", by=["layer", "donor"]
        ),
        "match_apart": Measure(
            "how often the answer is the source's count, where both were right", by=["layer", "scope", "apart"]
        ),
        "late_match_apart": "how often the answer is the source's count, patched at the last layer but one",
        "late_effect": "agreement with the source, patched at the last layer but one minus unpatched",
        "late_over_control": "agreement with the source, patched from it minus from the target's own count",
    }

    def measure(self, context: Context) -> Tables:
        tables = {}
        if context.has(Span.ITEM_CONTENT):
            with context.attempt("The counter-state transplant"):
                tables[SELECTION] = _logit_shifts(context, item_pairs(context, "selection", SELECTION_DEPTHS))
                layer, meets_rule = choose_layer(tables[SELECTION])
                if not meets_rule:
                    context.notes.append(
                        f"No layer shifts the logits towards the source both ways. The best, L{layer}, is used."
                    )
                trials = _counter_trials(context, item_pairs(context, "evaluation", EVALUATION_DEPTHS), layer)
                tables[COUNTER] = _judged(trials, _by_horizon)
                tables[STEPS] = _judged(trials[trials["condition"] == "transplant"], _by_step)
        with context.attempt("The answer-state transplant"):
            tables |= _answer_transplants(context)
            if tables[ANSWER].empty:
                context.notes.append("The answer-state transplant was not measured. No source gives a valid answer.")
        return tables

    def estimate(self, tables: Tables) -> Iterator[Row]:
        if SELECTION in tables:
            for pairs, rows in _by_kind_of_pair(tables[SELECTION], tables.get(ALIKE_SELECTION)).items():
                mean = partial(bootstrap_mean, within_groups=True)
                yield from estimates(rows, {"logit_shift": "shift"}, mean, by="layer", blocks="input", pairs=pairs)
        if COUNTER in tables:
            yield from _counter_estimates(tables[COUNTER], tables.get(ALIKE))
        if STEPS in tables:
            steps = matching(tables[STEPS], {"scope": "item"})
            measure = {"keeps_following": "follows_source"}
            yield from estimates(steps, measure, proportion, by=["direction", "step"], blocks="input", sort=True)
        if ANSWER in tables:
            yield from _answer_estimates(tables[ANSWER])
        if APART in tables:
            right = matching(tables[APART], {"both_correct": True})
            yield from estimates(right, {"match_apart": "agrees"}, proportion, by=["apart", "scope", "layer"])
            yield from estimates(_late(right), {"late_match_apart": "agrees"}, proportion)

    def findings(self, results: Results, group: str) -> Iterator[str]:
        keys: dict[str, Any] = {"group": group, "scope": "item", "horizon": 1, "condition": "self"}
        effect = results.select("counter_effect", **keys, pairs=ALL_PAIRS)
        late_effect = results.select("late_effect", group=group)
        if wording.has_value(effect):
            layer = wording.detail(results, "follows_source", **keys, pairs=ALL_PAIRS)
            sentence = (
                f"Copying one item's state in {layer} into its neighbour changes how often the trace goes on from the "
                f"copied item by {wording.points(effect)}"
            )
            if wording.has_value(same := results.select("counter_effect", **keys, pairs=SAME_CHARACTER)):
                sentence += f", and by {wording.points(same)} if both name the same character"
            yield f"{sentence}."
        elif wording.has_value(late_effect):
            sentence = (
                "Copying the answer query's state from an input with one needle more or less, one layer from the end, "
                f"changes how often that input's answer is given by {wording.points(late_effect)}."
            )
            if wording.has_value(apart := results.select("late_match_apart", group=group)):
                share = wording.percent(apart)
                sentence += f" From counts that lie 3 or 5 apart, it gives the source's count in {share} of cases."
            yield sentence

    def show(self, results: Results) -> Iterator[Block]:
        if groups := results.groups_with("follows_source"):
            yield _counter_chart(results, groups, self.cited("transplant_counter", "Counter-state transplants"))
            title = self.cited("transplant_directions", "Forward and backward transplants")
            yield _directions_chart(results, groups, title)
        if groups := results.groups_with("agreement"):
            yield _answer_chart(results, groups, self.cited("transplant_answer", "Answer-state transplants"))


class ToyTransplant(Transplant):
    tasks = ("counting",)
    claims = (STEERS, BEYOND_A_PUSH, PROGRESS_ALONE, GOES_ON_TWO_STEPS, LATE_WITH_THINKING, LATE_WITHOUT_THINKING)
    in_paper: ClassVar = {**Transplant.in_paper, "transplant_counter": "Figure 40A", "transplant_answer": "Figure 40C"}
    measures: ClassVar = {
        **Transplant.measures,
        "two_step_effect": "how often the next two items go on from the source, forward transplant minus its control",
        "second_after_first": "how often the second item goes on from the source, given that the first did",
    }

    def measure(self, context: Context) -> Tables:
        tables = super().measure(context)
        if COUNTER not in tables:
            return tables
        with context.attempt("The transplant between items of the same character"):
            shifts = _logit_shifts(context, drawn_pairs(context, "selection", _differ_only_in_progress))
            pairs = drawn_pairs(context, "evaluation", _differ_only_in_progress)
            trials = _counter_trials(context, pairs, choose_layer(shifts)[0])
            tables |= {ALIKE_SELECTION: shifts, ALIKE: _judged(trials, _by_horizon)}
        with context.attempt("The second step after a transplant"):
            pairs = drawn_pairs(context, "evaluation", _differ_at_second_step)
            trials = _counter_trials(context, pairs, choose_layer(tables[SELECTION])[0], pushes=0)
            tables[TWO_STEPS] = _judged(trials, _over_two_steps)
        return tables

    def estimate(self, tables: Tables) -> Iterator[Row]:
        yield from super().estimate(tables)
        if TWO_STEPS in tables:
            rows = matching(tables[TWO_STEPS], {"scope": "item"})
            moved, own = (matching(rows, {"condition": condition}) for condition in ("transplant", "self"))
            yield outcomes.effect("two_step_effect", moved, own, _lists_rightly(tables[COUNTER]), "follows_twice")
            yield from estimates(moved[moved["first_moved"]], {"second_after_first": "follows_twice"}, proportion)


class PretrainedTransplant(Transplant):
    tasks = ("needles",)
    claims = (
        replace(STEERS, paper="0.80 and 0.63"),
        replace(BEYOND_A_PUSH, paper="not tested"),
        GOES_ON,
        replace(LATE_WITH_THINKING, paper="Figure 5D"),
        replace(LATE_WITHOUT_THINKING, paper="Figure 3D"),
    )
    in_paper: ClassVar = {**Transplant.in_paper, "transplant_answer": "Figures 18 and 19A"}


# The counter-state transplant


@dataclass(frozen=True)
class ItemPair:
    """Two neighbouring items of one trace, counting from 1. The tables call them `d` and `k`, as the paper does."""

    source_item: int
    target_item: int
    target: Example
    source: Example
    """The same input with its passage resized, so that the source item ends where the target does. It stops there."""
    names: Sequence[str]
    """What each item of the trace is."""

    @property
    def positions(self) -> range:
        """The longest run that ends both items, and lies inside both."""
        items = self.target.spans[Span.ITEM]
        return items[self.target_item - 1][-len(items[self.source_item - 1]) :]

    @property
    def prefix(self) -> Example:
        """The target, up to the end of its item."""
        return self.target.through(self.positions[-1])

    @property
    def after_source(self) -> Sequence[str]:
        return self.names[self.source_item :]

    @property
    def after_target(self) -> Sequence[str]:
        return self.names[self.target_item :]

    def content_after(self, item: int) -> tuple[int, ...]:
        """The tokens that name the item after this one."""
        span = self.target.spans[Span.ITEM_CONTENT][item]
        return self.target.tokens[span.start : span.stop]


def item_pairs(context: Context, split: Split, depths: Sequence[float]) -> list[ItemPair]:
    """From the traces of the largest count that list every needle once, in order, with no written index."""
    task = as_haystack(context.task)
    examples = context.examples(split)
    count = max(example.labels["count"] for example in task.examples(split))
    sources = sorted({round(depth * count) for depth in depths})
    moves = [(source, target) for source in sources for target in (source - 1, source + 1)]
    moves = [move for move in moves if min(move) >= 1 and max(move) < count]
    if not moves:
        raise NotMeasurable("It needs a count of at least three.")

    pairs = []
    for example in examples:
        if example.labels["count"] == count and _is_plain_list(context, example):
            pairs += [_aligned(context, example, source, target) for source, target in moves]
    if not pairs:
        raise NotMeasurable(
            f"No {split} trace lists all {count} needles without numbers. Try mode=bullet or trace=gold."
        )
    return pairs


def drawn_pairs(context: Context, split: Split, fits: Callable[[Sequence[str], int, int], bool]) -> list[ItemPair]:
    """One from each trace that has any, whatever its count. `fits` takes its items, the source and the target."""
    pairs = []
    for example in context.examples(split):
        names = as_haystack(context.task).names(example, "item")
        moves = [move for item in range(1, len(names) - 1) for move in ((item, item + 1), (item + 1, item))]
        if (moves := [move for move in moves if fits(names, *move)]) and _is_plain_list(context, example):
            pairs.append(_aligned(context, example, *Random(example.labels["input"]).choice(moves)))
    if not pairs:
        raise NotMeasurable(f"No {split} trace has such a pair of items.")
    return pairs


def _differ_only_in_progress(names: Sequence[str], source: int, target: int) -> bool:
    """The two items are the same character, and the items after them are not."""
    return names[source - 1] == names[target - 1] and names[source] != names[target]


def _differ_at_second_step(names: Sequence[str], source: int, target: int) -> bool:
    return target < source < len(names) - 1 and names[source + 1] != names[target + 1]


def _is_plain_list(context: Context, example: Example) -> bool:
    task = as_haystack(context.task)
    return not example.spans.get("numbered_item") and task.names(example, "item") == task.names(example, "needle")


def _aligned(context: Context, example: Example, source: int, target: int) -> ItemPair:
    task = as_haystack(context.task)
    ends = example.ends(Span.ITEM)
    shifted = task.shifted(example, by=ends[target - 1] - ends[source - 1]).through(ends[target - 1])
    return ItemPair(source, target, example, shifted, task.names(example, "item"))


def _identify_pairs(pairs: Sequence[ItemPair]) -> pd.DataFrame:
    return identify([pair.target for pair in pairs]).assign(
        d=[pair.source_item for pair in pairs],
        k=[pair.target_item for pair in pairs],
        direction=["forward" if pair.source_item > pair.target_item else "backward" for pair in pairs],
        same_character=[pair.names[pair.source_item - 1] == pair.names[pair.target_item - 1] for pair in pairs],
        due=[repr(pair.after_target[0]) for pair in pairs],
    )


def _logit_shifts(context: Context, pairs: Sequence[ItemPair]) -> pd.DataFrame:
    """On the selection split, how far a transplant in each layer moves the next item's logits towards the source's."""
    layers = context.swept_layers(context.subject.reaching_layers)
    pairs = [pair for pair in pairs if pair.after_source[0] != pair.after_target[0]]
    if not pairs:
        raise NotMeasurable("In no selection input would the two continuations differ.")
    where = [pair.positions for pair in pairs]
    states = read_layers(context.subject, [pair.source for pair in pairs], "resid_post", where, layers)
    rows = sweep(
        context,
        pairs,
        [({"layer": layer}, [Replace("resid_post", where, layer, states[layer])]) for layer in layers],
        outcome=_logit_differences,
        against_clean=lambda rows, clean: {"shift": rows["logit_difference"] - clean["logit_difference"]},
    )
    return rows.drop(columns="logit_difference")


def _logit_differences(
    context: Context, pairs: Sequence[ItemPair], conditions: Sequence[Condition]
) -> list[pd.DataFrame]:
    """At the next item's query, the log-probability of the source's next item less that of the target's."""
    prefixes = [pair.target.through(pair.target.ends(Span.ITEM_QUERY)[pair.target_item]) for pair in pairs]
    options = [[pair.content_after(pair.source_item), pair.content_after(pair.target_item)] for pair in pairs]
    of_source, of_target = context.subject.score_each(prefixes, options, conditions).unbind(dim=2)
    labels = _identify_pairs(pairs)
    return [labels.assign(logit_difference=own) for own in (of_source - of_target).numpy()]


def choose_layer(shifts: pd.DataFrame) -> tuple[int, bool]:
    """The layer that the paper's rule chooses, and whether any layer met the rule.

    Among layers whose median shift is positive in both directions, take the earliest that reaches 95% of the
    peak. If there is none, take the peak itself, so that a null result is still measured.
    """
    is_forward = shifts["d"] > shifts["k"]
    by_direction = shifts.groupby(["layer", is_forward])["shift"].median()
    shifts_both_ways = (by_direction > 0).groupby("layer").all()
    by_input = shifts.groupby(["layer", "input"])["shift"].mean()
    strength = by_input.groupby("layer").median()

    candidates = strength[shifts_both_ways & (strength > 0)]
    if candidates.empty:
        return int(strength.idxmax()), False
    near_peak = candidates[candidates >= NEARLY_THE_PEAK * candidates.max()]
    return int(near_peak.index.min()), True


def _counter_trials(
    context: Context, pairs: Sequence[ItemPair], layer: int, pushes: int = RANDOM_CONTROLS
) -> pd.DataFrame:
    """What the model goes on to list, after the transplant and after each control."""
    conditions = counter_conditions(context, pairs, layer, pushes)
    return sweep(context, pairs, conditions, outcome=_continuations).assign(layer=layer)


def counter_conditions(
    context: Context, pairs: Sequence[ItemPair], layer: int, pushes: int = RANDOM_CONTROLS
) -> Conditions:
    """The transplant and its controls."""

    def labels(condition: str, scope: str = "item", replicate: int = 1) -> Row:
        return {"scope": scope, "condition": condition, "replicate": replicate}

    # Last token first, so that slot i of every pair is equally far from its item's end.
    where = [pair.positions[::-1] for pair in pairs]
    source = read_layers(context.subject, [pair.source for pair in pairs], "resid_post", where, [layer])[layer]
    own = read_layers(context.subject, [pair.prefix for pair in pairs], "resid_post", where, [layer])[layer]
    length = source.shape[1]
    scopes = {"item": length}
    if length > max(SHORTER_SCOPES.values()):
        scopes |= SHORTER_SCOPES

    conditions: Conditions = []
    for scope, size in scopes.items():
        tail = [positions[:size] for positions in where]
        conditions.append((labels("transplant", scope), [Replace("resid_post", tail, layer, source[:, :size])]))
        conditions.append((labels("self", scope), [Replace("resid_post", tail, layer, own[:, :size])]))
    conditions.append((labels("clean"), []))
    if not pushes:
        return conditions

    changes = (source - own).unbind(dim=1)
    directions = _progress_directions(context, layer, length)
    generator = torch.Generator().manual_seed(0)
    for replicate in range(1, pushes + 1):
        noise = [orthogonal_noise(change, basis, generator) for change, basis in zip(changes, directions, strict=True)]
        push = Add("resid_post", where, layer, torch.stack(noise, dim=1))
        conditions.append((labels("orthogonal", replicate=replicate), [push]))
    return conditions


def _progress_directions(context: Context, layer: int, length: int) -> list[Tensor]:
    """For each of an item's tokens, last first, the directions in which its mean state moves most with the index."""
    examples = context.examples("selection")
    # An item that is shorter than `length` repeats its first token.
    where = [
        [max(item[0], item[-1] - back) for item in example.spans[Span.ITEM] for back in range(length)]
        for example in examples
    ]
    states = read_layers(context.subject, examples, "resid_post", where, [layer])[layer]
    by_item = states.unflatten(1, (-1, length))  # example, item, token, width
    is_item = ~by_item[:, :, 0, 0].isnan()
    _, index = is_item.nonzero(as_tuple=True)
    return [class_mean_directions(of_token, index) for of_token in by_item[is_item].unbind(dim=1)]


def _continuations(context: Context, pairs: Sequence[ItemPair], conditions: Sequence[Condition]) -> list[pd.DataFrame]:
    """Each `pair`, with the items that are `listed` after its target."""
    task = as_haystack(context.task)

    def listed(prefix: Example, generated: tuple[int, ...]) -> list[str]:
        """A malformed output lists nothing, and so fails at every horizon."""
        is_malformed = task.score(prefix, prefix.output + generated).errors.get("malformed")
        return [] if is_malformed else task.following_items(prefix, generated)

    prefixes = [pair.prefix for pair in pairs]
    decoding = replace(task.decoding, max_tokens=task.budgets.continuation)
    generated = context.subject.generate_each(prefixes, decoding, conditions)
    labels = _identify_pairs(pairs).assign(pair=pd.Series(pairs))
    return [labels.assign(listed=pd.Series(own)) for own in outcomes.read_each(listed, prefixes, generated)]


def _judged(trials: pd.DataFrame, judge: Callable[[ItemPair, list[str]], Iterator[Row]]) -> pd.DataFrame:
    """The rows that `judge` makes of each continuation, with its trial's labels."""
    rows = []
    for trial in trials.to_dict("records"):
        pair, listed = trial.pop("pair"), trial.pop("listed")
        rows += [trial | row for row in judge(pair, listed)]
    return pd.DataFrame(rows)


def _by_horizon(pair: ItemPair, listed: list[str]) -> Iterator[Row]:
    """Exact matches of the next few items, wherever the two continuations are that long and differ."""
    for horizon in HORIZONS:
        source = pair.after_source[:horizon]
        target = pair.after_target[:horizon]
        written = listed[:horizon]
        if len(source) == len(target) == horizon and source != target:
            yield {"follows_source": written == source, "follows_target": written == target, "horizon": horizon}


def _by_step(pair: ItemPair, listed: list[str]) -> Iterator[Row]:
    """Each step for which the source has an item left, for as long as the trace has followed the source.

    A step at which the target would write the same item shows nothing, and is left out.
    """
    source, target = pair.after_source, pair.after_target
    if source[0] == target[0]:
        return
    for step in HORIZONS[: len(source)]:
        followed_so_far = listed[: step - 1] == source[: step - 1]
        would_differ = step > len(target) or source[step - 1] != target[step - 1]
        if followed_so_far and would_differ:
            yield {"follows_source": listed[:step] == source[:step], "step": step}


def _over_two_steps(pair: ItemPair, listed: list[str]) -> Iterator[Row]:
    source, target = pair.after_source, pair.after_target
    yield {"first_moved": listed[:1] == source[:1] != target[:1], "follows_twice": listed[:2] == source[:2]}


def _by_kind_of_pair(rows: pd.DataFrame, alike: pd.DataFrame | None) -> dict[str, pd.DataFrame]:
    """`alike` has the pairs that were drawn to be of the same character, if any were."""
    return {ALL_PAIRS: rows, SAME_CHARACTER: rows[rows["same_character"]] if alike is None else alike}


def _lists_rightly(rows: pd.DataFrame) -> bool:
    """Whether the clean run's next item beats chance."""
    clean = matching(rows, {"horizon": 1, "condition": "clean"})
    return len(clean) > 0 and outcomes.beats_chance(clean.assign(correct=clean["follows_target"]))


def _counter_estimates(rows: pd.DataFrame, alike: pd.DataFrame | None) -> Iterator[Row]:
    next_item = rows[rows["horizon"] == 1]
    informative = _lists_rightly(rows)
    for pairs, kept in _by_kind_of_pair(rows, alike).items():
        yield from _following(kept, informative, pairs=pairs)
    for direction, kept in next_item.groupby("direction"):
        yield from _following(kept, informative, suffix="_by_direction", direction=direction)


def _following(rows: pd.DataFrame, informative: bool, suffix: str = "", **subset: str) -> Iterator[Row]:
    """How often each condition follows the source, and the transplant's lead over each control.

    Replicates are averaged within a pair, pairs within an input, and then inputs.
    """
    for (scope, horizon), trials in rows.groupby(["scope", "horizon"], sort=False):
        keys = {**subset, "scope": scope, "horizon": horizon}
        layer = f"L{trials['layer'].iloc[0]}"
        shares = trials.pivot_table("follows_source", ["input", "d", "k"], "condition", sort=False).astype(float)
        inputs = shares.index.get_level_values("input")
        for condition in shares:
            share = proportion(shares[condition], inputs, within_groups=True)
            yield measured(f"follows_source{suffix}", share, **keys, condition=condition, detail=layer)
        for control in shares.columns.intersection(["self", "orthogonal"]):
            if informative:
                lead = paired_change(shares["transplant"] - shares[control], inputs, within_groups=True)
                yield measured(f"counter_effect{suffix}", lead, **keys, condition=control)
            else:
                yield measured(f"counter_effect{suffix}", NO_DATA, **keys, condition=control, detail=outcomes.AT_CHANCE)


# The answer-state transplant


def _answer_transplants(context: Context) -> Tables:
    """A row for each patch, target and source. All patches branch from one pass over the targets."""
    prefixes = outcomes.through_answer_query(context.examples("evaluation"))
    rows = sweep(
        context,
        prefixes,
        _answer_conditions(context, prefixes),
        against_clean=lambda _, clean: {"clean_correct": clean["correct"]},
    )
    clean = rows[rows["scope"] == "none"].drop(columns="donor_block")
    patched = rows[rows["scope"] != "none"]
    patched = patched.assign(layers_above=context.subject.layers[-1] - patched["layer"])
    distance = patched["offset"].abs()

    # The clean run and the control are scored against the adjacent sources too, to show what agreement comes anyway.
    near = [
        *(clean.assign(offset=offset, donor="none") for offset in (-1, 1)),
        patched[distance == 1].assign(donor=ADJACENT),
        *(patched[distance == 0].assign(offset=offset, donor=SAME) for offset in (-1, 1)),
    ]
    far = patched.assign(apart=distance)[distance > 1]
    return {ANSWER: _against_sources(stack(near), clean), APART: _against_sources(far, clean)}


def _answer_conditions(context: Context, prefixes: Sequence[Example]) -> Conditions:
    """The clean run, and then a patch for each offset, layer and scope."""
    donors = _donors(prefixes)
    if 1 not in donors:
        raise NotMeasurable("It needs two adjacent counts.")
    subject = context.subject
    layers = context.swept_layers()
    states = {site: read_layers(subject, prefixes, site, Span.ANSWER_QUERY) for site in ("resid_post", "attn_out")}

    @cache  # Hundreds of conditions share each.
    def donated(site: str, layer: int, offset: int) -> Tensor:
        return states[site][layer][donors[offset]]

    def patch(scope: str, layer: int, offset: int) -> Condition:
        site = "attn_out" if scope == "attention only" else "resid_post"
        first = 1 if scope == "cumulative" else layer
        last = subject.layers[-1] if scope == "from the layer on" else layer
        return [Replace(site, Span.ANSWER_QUERY, n, donated(site, n, offset)) for n in range(first, last + 1)]

    own_blocks = [example.group for example in prefixes]
    conditions: Conditions = [({"offset": 0, "donor_block": own_blocks, "scope": "none", "layer": 0}, [])]
    for offset, donor_of_each in donors.items():
        labels = {"offset": offset, "donor_block": [own_blocks[donor] for donor in donor_of_each]}
        conditions += [
            (labels | {"scope": scope, "layer": layer}, patch(scope, layer, offset))
            for layer in layers
            for scope in (NEAR_SCOPES if abs(offset) <= 1 else FAR_SCOPES)
            if scope != "attention only" or layer in subject.attention_layers
        ]
    return conditions


def _donors(examples: Sequence[Example]) -> dict[int, list[int]]:
    """For each offset, the donor's count less the target's, the index of each target's donor.

    Offset 0 is the control, whose donors are in the next block. A target with no donor gets its own state back, and an
    offset at which none has one is left out.
    """
    inputs = [(example.group, example.labels["count"]) for example in examples]
    index_of = {block_and_count: index for index, block_and_count in enumerate(inputs)}
    offsets = [sign * distance for distance in (1, *FAR_OFFSETS) for sign in (-1, 1)]
    wanted = {offset: [(block, count + offset) for block, count in inputs] for offset in offsets}
    wanted = {offset: own for offset, own in wanted.items() if any(donor in index_of for donor in own)}

    blocks = list(dict.fromkeys(block for block, _ in inputs))
    if len(blocks) > 1:
        next_block = dict(zip(blocks, [*blocks[1:], blocks[0]], strict=True))
        wanted[0] = [(next_block[block], count) for block, count in inputs]
    return {offset: [index_of.get(donor, target) for target, donor in enumerate(own)] for offset, own in wanted.items()}


def _against_sources(rows: pd.DataFrame, clean: pd.DataFrame) -> pd.DataFrame:
    """Whether each row `agrees` with the clean answer of its source: the input of its block at its `offset`.

    A row is left out if there is no such input, or if that gives no answer to agree with.
    """
    sources = clean.loc[clean["valid"], ["block", "count", "prediction", "correct"]].add_prefix("source_")
    rows = rows.assign(source_block=rows["block"], source_count=rows["count"] + rows["offset"])
    rows = rows.merge(sources, on=["source_block", "source_count"])
    rows["both_correct"] = rows["source_correct"] & rows["clean_correct"]
    rows["agrees"] = (rows["prediction"] == rows["source_prediction"]).to_numpy(bool, na_value=False)
    return rows.drop(columns=["offset", "clean_correct", "source_block", "source_correct"])


def _late(rows: pd.DataFrame) -> pd.DataFrame:
    """The patches of one state, at the last layer but one."""
    return matching(rows, {"scope": "state", "layers_above": 1})


def _answer_estimates(rows: pd.DataFrame) -> Iterator[Row]:
    clean = rows[rows["donor"] == "none"]
    patched = rows[rows["donor"] != "none"]
    yield from estimates(patched, {"agreement": "agrees"}, proportion, by=["donor", "scope", "layer"])
    unpatched = proportion(clean["agrees"], clean["block"])
    for row in patched.drop_duplicates(["donor", "layer"]).itertuples():
        yield measured("agreement", unpatched, donor=row.donor, scope="clean", layer=row.layer)

    right = matching(patched, {"scope": "state", "both_correct": True})
    yield from estimates(right, {"source_count_match": "agrees"}, proportion, by=["donor", "layer"])  # Eq. 6

    late = matching(_late(patched), {"donor": ADJACENT})
    control = matching(_late(patched), {"donor": SAME})
    informative = outcomes.beats_chance(clean.drop_duplicates("input"))
    trial = ("block", "input", "source_count")
    yield outcomes.effect("late_effect", late, clean, informative, "agrees", trial)
    yield outcomes.effect("late_over_control", late, control, informative, "agrees", trial)


# Figures


def _counter_chart(results: Results, groups: Sequence[str], title: str) -> Chart:
    kinds = [pairs for pairs in (ALL_PAIRS, SAME_CHARACTER) if results.groups_with("follows_source", pairs=pairs)]
    figure, panels = charts.grid(len(groups), len(kinds) + 1, height=2.5)
    for group, (*by_kind, by_layer) in zip(groups, panels, strict=True):
        for pairs, axes in zip(kinds, by_kind, strict=True):
            rows = results.select("follows_source", group=group, pairs=pairs, scope="item")
            rows = without_copy(rows, "condition", "clean", of="self")
            charts.lines(axes, rows, "horizon", "condition")
            heading = ", ".join([f"{group}: {pairs}", *rows["detail"].dropna().unique()])
            charts.label(axes, heading, "items generated", "goes on from the source")
        charts.lines(by_layer, results.select("logit_shift", group=group), "layer", "pairs", share=False)
        charts.label(by_layer, f"{group}: on the selection split", "layer", "logit shift to the source")
    return Chart(
        "transplant_counter",
        title,
        "How often the trace goes on from the source item, where that differs from going on as before. A transplant "
        "moves content and progress together. Where both items are the same character, only progress moves. The last "
        "panel, from which the layer is chosen, shows whether another layer would do more.",
        "transplant_summary.csv",
        figure,
    )


def _directions_chart(results: Results, groups: Sequence[str], title: str) -> Chart:
    figure, panels = charts.grid(len(groups), 2, height=2.5)
    for group, (next_item, later_steps) in zip(groups, panels, strict=True):
        rows = results.select("follows_source_by_direction", group=group)
        if len(rows):
            rows = rows[rows["condition"] != "clean"]
            several_scopes = rows["scope"].nunique() > 1
            rows = rows.assign(patch=rows["direction"] + ", " + rows["scope"] if several_scopes else rows["direction"])
        charts.bars(next_item, rows, "patch", "condition")
        charts.label(next_item, f"{group}: the next item", "transplant", "goes on from the source")

        steps = results.select("keeps_following", group=group).dropna(subset="low")
        charts.lines(later_steps, steps, "step", "direction")
        heading = f"{group}: given that all steps before did"
        charts.label(later_steps, heading, "step after the transplant", "goes on from the source")
    return Chart(
        "transplant_directions",
        title,
        "A forward transplant skips a needle, and a backward one repeats a needle. On the right are the transplants "
        "that have followed the source so far, at the steps where the source and the target would differ, for as long "
        "as enough are left for an interval.",
        "transplant_summary.csv",
        figure,
    )


def _answer_chart(results: Results, groups: Sequence[str], title: str) -> Chart:
    has_distant = bool(results.groups_with("match_apart"))
    figure, panels = charts.grid(len(groups), 2 if has_distant else 1, height=2.5)
    for group, row in zip(groups, panels, strict=True):
        adjacent = results.select("agreement", group=group, donor=ADJACENT)
        adjacent = without_copy(adjacent, "scope", "cumulative", of="state")
        control = results.select("agreement", group=group, donor=SAME, scope="state").assign(scope="control")
        charts.lines(row[0], stack([adjacent, control]), "layer", "scope")
        charts.label(row[0], f"{group}: adjacent counts", "layer", "agreement with the source")
        if has_distant:
            distant = results.select("match_apart", group=group)
            patches = [f"{each.apart:g} apart, {each.scope}" for each in distant.itertuples()]
            charts.lines(row[1], distant.assign(patch=patches), "layer", "patch")
            charts.label(row[1], f"{group}: distant counts", "layer", "gives the source's count")
    return Chart(
        "transplant_answer",
        title,
        "How often the target takes on the source's answer, teacher-forced. The last layer is trivial, as its state "
        "goes straight to the output; so is, for a one-token answer, any patch from a layer on. Copying all layers so "
        "far (cumulative) is drawn only where it differs from copying the last of them (state). Attention only shows "
        "which block brings the answer in. The control is a state of the target's own count.",
        "transplant_summary.csv",
        figure,
    )
