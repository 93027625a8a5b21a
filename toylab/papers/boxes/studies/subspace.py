"""Does the last token carry an object's place in the story, or the object? Section 4.1.2 and Appendices G.5, G.7.

1. A donor story has other objects in another order. Its last state is patched into the original, in one layer.
2. If that state carries order, the model names what the original has in the donor's place; if content, the donor's own
   object. With a described object and a put one in the box, that makes four labels.
3. Desiderata-based component masking (DCM) learns, for each label, the few principal components that are enough.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from toylab.methods import last_tokens, read_layers, read_out
from toylab.methods.intervals import paired_change, proportion, without_interval
from toylab.methods.path_patching import overlap
from toylab.papers.boxes.methods.answers import boxes_task, object_tokens
from toylab.papers.boxes.methods.baselines import LEAST_EFFECT
from toylab.papers.boxes.methods.trials import DesignedStudy, solved_trials
from toylab.papers.boxes.task.example import BoxExample
from toylab.study import (
    Block,
    Chart,
    Claim,
    Conditions,
    Context,
    Measure,
    Quantity,
    Results,
    Row,
    Rule,
    Tables,
    charts,
    estimates,
    matching,
    measured,
    outcomes,
    stack,
    sweep,
)
from toylab.subject import Condition, Edit, Read, Replace
from toylab.tasks import Span, Split

ROWS = "subspace.csv"
MASKS = "subspace_masks.csv"
KINDS = ("order", "content")
SOURCES = ("description", "put")
LABELS = [f"{kind} {source}" for kind in KINDS for source in SOURCES]
ORDER_LABELS = [f"order {source}" for source in SOURCES]
LEARNING_RATE = 0.02
MOST_STEPS = 300
SETTLED_STEPS = 60
"""More than an entry of a mask needs to travel from 1 to 0."""
States = Float[Tensor, "example width"]
Basis = Float[Tensor, "component width"]


def _serves(text: str, label: str, id: str, paper: str) -> Claim:
    return Claim(
        text,
        Quantity("transfer", label=label),
        above=LEAST_EFFECT,
        needs=("carries_place",),
        mode="nonthinking",
        id=id,
        phrase="how much more often the place is carried by the other's subspace than by a random one",
        paper=paper,
    )


class Subspace(DesignedStudy):
    name = "subspace"
    title = "Subspaces of order and content"
    spans = (Span.ANSWER_QUERY,)
    teacher_forced = True
    measures: ClassVar = {
        "accuracy": Measure(
            "share of trials in which the label is the likeliest token", by=["layer", "patch", "learnt_for", "label"]
        ),
        **Measure.each(["layer", "label"], rank="directions in a mask", overlap="overlap coefficient of two masks"),
        **Measure.each(
            ["label"],
            order_gain="share of trials with an order label as the likeliest token, patched minus unpatched",
            over_same_order="that share with the reordered donor minus with a donor in the original's order",
            transfer="share of trials with the label under the other source's mask minus under a random mask",
        ),
    }
    claims = (
        Claim(
            "The last token carries the object's place in the story",
            "order_gain",
            above=LEAST_EFFECT,
            # A patch that only confuses the model also makes it name other objects of its story.
            beyond=(Rule("A donor in the original's order does it less often", "over_same_order", above=0),),
            mode="nonthinking",
            id="carries_place",
            phrase="how much more often the patched model names the object in the source's place",
            paper="Figure 4",
        ),
        _serves(
            "The subspace of a described object's place serves a put one",
            "order put",
            id="place_serves_put",
            paper="Figure 4b",
        ),
        _serves(
            "The subspace of a put object's place serves a described one",
            "order description",
            id="place_serves_described",
            paper="Figure 4c",
        ),
    )

    def measure(self, context: Context) -> Tables:
        task = boxes_task(context)
        selection = Pairs.solved(context, "selection")
        evaluation = Pairs.solved(context, "evaluation")
        descriptions = task.trials("no_operation", "selection", 5 * task.settings.trials).examples["original"]
        generator = torch.Generator().manual_seed(0)
        frames, learnt = [], []
        for layer, states in _last_states(context, descriptions).items():
            basis = _principal_components(states)
            masks = dict(zip(LABELS, learn_masks(context, selection, layer, basis), strict=True))
            shuffled = {label: mask[torch.randperm(len(mask), generator=generator)] for label, mask in masks.items()}
            conditions = evaluation.whole_patches(layer)
            conditions += evaluation.masked_patches(layer, basis, "learnt", masks)
            conditions += evaluation.masked_patches(layer, basis, "random", shuffled)
            frames.append(selection.patched(context, layer, selection.whole_patches(layer)))
            frames.append(evaluation.patched(context, layer, conditions))
            context.publish(frames[-1])
            components = pd.DataFrame({label: mask.numpy() for label, mask in masks.items()})
            learnt.append(components.assign(component=range(1, len(basis) + 1), layer=layer))
        return {ROWS: stack(frames), MASKS: stack(learnt)}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        tested = matching(tables[ROWS], {"split": "evaluation"})
        rows = tested.melt(["trial", "layer", "patch", "learnt_for"], LABELS, var_name="label", value_name="accuracy")
        is_masked = rows["learnt_for"].notna()
        yield from estimates(
            rows[is_masked], "accuracy", proportion, ["layer", "patch", "learnt_for", "label"], "trial"
        )
        yield from estimates(rows[~is_masked], "accuracy", proportion, ["layer", "patch", "label"], "trial")
        yield from _ranks_and_overlaps(tables[MASKS])
        yield from _gains(tables[ROWS])

    def show(self, results: Results) -> Iterator[Block]:
        groups = results.groups_with("accuracy")
        figure, panels = charts.grid(len(groups) * len(KINDS), len(SOURCES) + 1, height=2.4)
        for (group, kind), (*of_sources, shared) in zip(itertools.product(groups, KINDS), panels, strict=True):
            for source, axes in zip(SOURCES, of_sources, strict=True):
                rows = results.select("accuracy", group=group, label=f"{kind} {source}")
                charts.lines(axes, _curves(rows, kind, source), "layer", "curve")
                charts.label(axes, f"{group}\n{kind} of the {source}'s object", "layer", "share as the likeliest token")
            rows = results.select("overlap", group=group, label=f"{kind} description and {kind} put")
            charts.lines(shared, rows.assign(curve="overlap"), "layer", "curve")
            charts.label(shared, f"{group}\nthe two masks for {kind}", "layer", "overlap coefficient")
        yield Chart(
            "subspace",
            "Patching the last token (the paper's Figures 4, 5 and 16)",
            "The donor has other objects in another order. If its state carries order, the model names what the "
            "original has in the donor's place; if content, the donor's own object. A donor in the same order "
            "should not move the order labels, and random masks are as large as learnt ones. "
            "After the last layer, content wins trivially.",
            "subspace_summary.csv",
            figure,
        )


@dataclass(frozen=True, eq=False)
class MaskedSwap(Edit):
    """Moves a state towards its donor along each component of `basis`, as far as the mask `value` says."""

    basis: Basis
    donors: States

    def apply(self, old: Tensor, example: Tensor, slot: Tensor) -> Tensor:
        basis = self.basis.to(old.device)
        mask = torch.as_tensor(self.value).to(basis)
        to_the_donor = (self.donors[example].to(old.device) - old.float()) @ basis.T
        return self.combine(old, ((to_the_donor * mask) @ basis).to(old))

    def combine(self, old: Tensor, value: Tensor) -> Tensor:
        return old + value


@dataclass(frozen=True)
class Pairs:
    """One split's originals, the last states of their donors in each layer, and the token of each label."""

    split: Split
    examples: Sequence[BoxExample]
    donors: Mapping[int, States]
    same_order_donors: Mapping[int, States]
    labels: Int[Tensor, "example label"]

    @classmethod
    def solved(cls, context: Context, split: Split) -> "Pairs":
        trials = solved_trials(context, "reordered_puts", split, ["original", "counterfactual"])
        objects = zip(*(trials.objects[label] for label in LABELS), strict=True)
        return cls(
            split,
            examples=outcomes.through_answer_query(trials.examples["original"]),
            donors=_last_states(context, trials.examples["counterfactual"]),
            same_order_donors=_last_states(context, trials.examples["same order"]),
            labels=object_tokens(boxes_task(context), list(objects)),
        )

    def whole_patches(self, layer: int) -> Conditions:
        where = last_tokens(self.examples)
        return [
            ({"patch": "none"}, []),
            ({"patch": "full"}, [Replace("resid_post", where, layer, self.donors[layer][:, None])]),
            ({"patch": "same order"}, [Replace("resid_post", where, layer, self.same_order_donors[layer][:, None])]),
        ]

    def masked_patches(self, layer: int, basis: Basis, patch: str, masks: Mapping[str, Tensor]) -> Conditions:
        return [
            ({"patch": patch, "learnt_for": label}, [self.swap(layer, basis, mask.float())])
            for label, mask in masks.items()
        ]

    def swap(self, layer: int, basis: Basis, mask: Float[Tensor, " component"]) -> Edit:
        return MaskedSwap("resid_post", last_tokens(self.examples), layer, mask, basis, self.donors[layer])

    def patched(self, context: Context, layer: int, conditions: Conditions) -> pd.DataFrame:
        """Under each condition, whether each label is the likeliest token."""

        def likeliest(
            context: Context, examples: Sequence[BoxExample], edits: Sequence[Condition]
        ) -> Iterator[pd.DataFrame]:
            for ranks in read_out(context.subject, examples, self.labels, edits).rank:
                rows = pd.DataFrame((ranks == 1).numpy(), columns=LABELS).reset_index(names="trial")
                yield rows.assign(split=self.split, layer=layer)

        return sweep(context, self.examples, conditions, outcome=likeliest)


def _last_states(context: Context, examples: Sequence[BoxExample]) -> dict[int, States]:
    """In each layer, at the token that gives the answer's first object."""
    examples = outcomes.through_answer_query(examples)
    by_layer = read_layers(context.subject, examples, "resid_post", last_tokens(examples), context.swept_layers())
    return {layer: states[:, 0] for layer, states in by_layer.items()}


def _principal_components(states: States) -> Basis:
    _, _, components = torch.linalg.svd(states - states.mean(dim=0), full_matrices=False)
    return components[: len(states) - 1]  # Centring leaves one dimension fewer than there are states.


def learn_masks(context: Context, pairs: Pairs, layer: int, basis: Basis) -> Bool[Tensor, "label component"]:
    """For each label, minimise `study.sparsity` times the mask's sum less the label's mean logit.

    Masks start at 1, are clamped to [0, 1], and are trained until their rounded values stand still.
    """
    masks = [torch.ones(len(basis), requires_grad=True) for _ in LABELS]
    conditions = [[pairs.swap(layer, basis, mask)] for mask in masks]
    reads = {"logits": Read("logits", last_tokens(pairs.examples))}
    passes = context.subject.repeatable(pairs.examples, reads, conditions)
    optimizer = torch.optim.Adam(masks, LEARNING_RATE)
    rounded = torch.stack(masks) > 0.5
    steps_unchanged = 0
    for _ in range(MOST_STEPS):
        with torch.enable_grad():
            penalty = context.settings.sparsity * torch.stack(masks).sum()
            penalty.backward()
            for labels, rows, run in passes:
                logits = run()["logits"][:, :, 0]
                of_the_labels = logits.gather(2, pairs.labels.T[labels, rows, None])
                loss = -of_the_labels.sum() / len(pairs.examples)
                loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        for mask in masks:
            mask.detach().clamp_(0, 1)
        before, rounded = rounded, torch.stack(masks) > 0.5
        steps_unchanged = steps_unchanged + 1 if rounded.equal(before) else 0
        if steps_unchanged == SETTLED_STEPS:
            break
    return rounded


def _ranks_and_overlaps(table: pd.DataFrame) -> Iterator[Row]:
    for layer, masks in table.groupby("layer"):
        kept = {label: set(masks.loc[masks[label], "component"]) for label in LABELS}
        for label, components in kept.items():
            yield measured("rank", without_interval(len(components)), layer=layer, label=label)
        for first, second in itertools.combinations(LABELS, 2):
            shared = without_interval(overlap(kept[first], kept[second]))
            yield measured("overlap", shared, layer=layer, label=f"{first} and {second}")


def _gains(table: pd.DataFrame) -> Iterator[Row]:
    """What each patch gains over its control, in the layer where order moves most on the selection split."""
    table = table.assign(order=table[ORDER_LABELS].any(axis=1))
    rates = matching(table, {"split": "selection"}).pivot_table("order", "layer", "patch")
    layer = (rates["full"] - rates["same order"]).idxmax()
    tested = matching(table, {"split": "evaluation", "layer": layer}).set_index("trial")

    def gain(measure: str, label: str, patch: str, control: str, **keys: str) -> Row:
        patched = matching(tested, {"patch": patch, **keys})[label]
        controlled = matching(tested, {"patch": control, **keys})[label]
        changes = patched.astype(int) - controlled
        return measured(measure, paired_change(changes, changes.index), label=label, detail=f"L{layer}")

    yield gain("order_gain", "order", patch="full", control="none")
    yield gain("over_same_order", "order", patch="full", control="same order")
    for label, other in itertools.permutations(ORDER_LABELS):
        yield gain("transfer", label, patch="learnt", control="random", learnt_for=other)


def _curves(rows: pd.DataFrame, kind: str, source: str) -> pd.DataFrame:
    """The patches that bear on one label, by their names in the figure."""
    patches = {
        "no patch": {"patch": "none"},
        "whole state": {"patch": "full"},
        "whole state, same order": {"patch": "same order"},
        "mask of the description": {"patch": "learnt", "learnt_for": f"{kind} description"},
        "mask of the put": {"patch": "learnt", "learnt_for": f"{kind} put"},
        "random mask": {"patch": "random", "learnt_for": f"{kind} {source}"},
    }
    return stack([matching(rows, keys).assign(curve=name) for name, keys in patches.items()])
