"""Does the last token carry an object's place in the story, or the object? Section 4.1.2 and Appendices G.5, G.7."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import pandas as pd
import torch
from torch import Tensor

from toylab.methods.intervals import paired_change, proportion
from toylab.methods.patching import read_layers
from toylab.methods.path_patching import overlap
from toylab.methods.readout import last_tokens, read_out
from toylab.methods.subspace_mask import Swap, learn_masks, principal_directions
from toylab.papers.boxes.studies.common import (
    LEAST_EFFECT,
    DesignedStudy,
    asked,
    boxes_of,
    fact,
    nonthinking,
    object_tokens,
    solved_trials,
)
from toylab.papers.boxes.task.example import BoxExample
from toylab.study import Block, Chart, Claim, Context, Results, Row, Rule, Tables, charts, matching, measured, stack
from toylab.subject import Condition, Replace
from toylab.tasks.spans import Span
from toylab.tasks.task import Split

KINDS, SOURCES = ("order", "content"), ("description", "put")
LABELS = [f"{kind} {source}" for kind in KINDS for source in SOURCES]


def _last_states(context: Context, examples: Sequence[BoxExample]) -> dict[int, Tensor]:
    read = read_layers(context.subject, examples, "resid_post", last_tokens(examples), context.swept_layers())
    return {layer: states[:, 0] for layer, states in read.items()}


@dataclass(frozen=True)
class Pairs:
    """Originals, the last states of their counterfactuals and controls in each layer, and each label's token."""

    split: Split
    examples: Sequence[BoxExample]
    donors: dict[int, Tensor]
    controls: dict[int, Tensor]
    labels: Tensor

    @classmethod
    def solved(cls, context: Context, split: Split) -> "Pairs":
        trials = solved_trials(context, "reordered_puts", split, ["original", "counterfactual"])
        labels = object_tokens(boxes_of(context), list(zip(*(trials.objects[label] for label in LABELS), strict=True)))
        donors, controls = (_last_states(context, asked(trials.examples[r])) for r in ("counterfactual", "same order"))
        return cls(split, asked(trials.examples["original"]), donors, controls, labels)

    def outcomes(
        self, context: Context, layer: int, basis: Tensor, masks: dict[tuple[str, str], Tensor]
    ) -> pd.DataFrame:
        """Whether each label is the likeliest token, with no patch, each whole state's, and each mask's."""
        where, donors = last_tokens(self.examples), self.donors[layer]
        patches: dict[tuple[str, str | None], Condition] = {
            ("none", None): [],
            ("full", None): [Replace("resid_post", where, layer, donors[:, None])],
            ("same order", None): [Replace("resid_post", where, layer, self.controls[layer][:, None])],
        }
        patches |= {key: [Swap("resid_post", where, layer, mask.float(), basis, donors)] for key, mask in masks.items()}
        ranks = read_out(context.subject, self.examples, self.labels, list(patches.values())).rank
        return stack(
            [
                pd.DataFrame((rank == 1).numpy(), columns=LABELS)
                .reset_index(names="trial")
                .assign(split=self.split, layer=layer, patch=patch, learnt_for=learnt_for)
                for (patch, learnt_for), rank in zip(patches, ranks, strict=True)
            ]
        )


CARRIES_PLACE = Claim(
    "The last token carries the object's place in the story",
    nonthinking("order_gain"),
    paper="Figure 4",
    above=LEAST_EFFECT,
    # A patch that only confuses the model also makes it name other objects of its story.
    beyond=(Rule("A donor in the original's order does it less often", nonthinking("over_same_order"), above=0),),
)


def _serves(text: str, figure: str, label: str) -> Claim:
    return Claim(text, nonthinking("transfer", label=label), paper=figure, above=LEAST_EFFECT, needs=(CARRIES_PLACE,))


class Subspace(DesignedStudy):
    name = "subspace"
    title = "Subspaces of order and content"
    draws: ClassVar = {"reordered_puts": 4, "no_operation": 5}
    spans = (Span.ANSWER_QUERY,)
    teacher_forced = True
    measures: ClassVar = {
        "accuracy": "share of trials in which the label is the likeliest token",
        "rank": "directions in a mask",
        "overlap": "overlap coefficient of two masks",
        "order_gain": "share of trials with an order label as the likeliest token, patched minus unpatched",
        "over_same_order": "that share with the reordered donor minus with a donor in the original's order",
        "transfer": "share of trials with the label under the other source's mask minus under a random mask",
    }
    claims = (
        CARRIES_PLACE,
        _serves("The subspace of a described object's place serves a put one", "Figure 4b", "order put"),
        _serves("The subspace of a put object's place serves a described one", "Figure 4c", "order description"),
    )

    def measure(self, context: Context) -> Tables:
        task = boxes_of(context)
        known, held_out = Pairs.solved(context, "selection"), Pairs.solved(context, "evaluation")
        plain = task.trials("no_operation", "selection", 5 * task.settings.trials).examples["original"]
        frames, learnt, generator = [], [], torch.Generator().manual_seed(0)
        for layer, states in _last_states(context, asked(plain)).items():
            basis = principal_directions(states)
            found = learn_masks(
                context.subject,
                known.examples,
                layer,
                basis,
                known.donors[layer],
                known.labels,
                context.settings.sparsity,
            )
            masks = {("learnt", label): mask for label, mask in zip(LABELS, found, strict=True)}
            masks |= {
                ("random", label): mask[torch.randperm(len(mask), generator=generator)]
                for label, mask in zip(LABELS, found, strict=True)
            }
            frames += [known.outcomes(context, layer, basis, {}), held_out.outcomes(context, layer, basis, masks)]
            components = pd.DataFrame(found.T.numpy(), columns=LABELS).assign(component=range(1, len(basis) + 1))
            learnt.append(components.assign(layer=layer))
            context.publish(frames[-1])
        return {"subspace.csv": stack(frames), "subspace_masks.csv": stack(learnt)}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        table = tables["subspace.csv"].assign(order=lambda rows: rows[LABELS[:2]].any(axis=1))
        rows = table[table["split"] == "evaluation"].fillna({"learnt_for": ""})
        for (layer, patch, learnt_for), part in rows.groupby(["layer", "patch", "learnt_for"]):
            for label in LABELS:
                keys = {"layer": layer, "patch": patch, "learnt_for": learnt_for or None, "label": label}
                yield measured("accuracy", proportion(part[label], part["trial"]), **keys)
        for layer, masks in tables["subspace_masks.csv"].groupby("layer"):
            chosen = {label: set(masks.loc[masks[label], "component"]) for label in LABELS}
            for label, components in chosen.items():
                yield measured("rank", fact(len(components)), layer=layer, label=label)
            for first, second in itertools.combinations(LABELS, 2):
                shared = fact(overlap(chosen[first], chosen[second]))
                yield measured("overlap", shared, layer=layer, label=f"{first} and {second}")

        rates = matching(table, {"split": "selection"}).pivot_table("order", "layer", "patch")
        layer = (rates["full"] - rates["same order"]).idxmax()

        def gain(measure: str, label: str, patch: str, over: str, learnt_for: str) -> Row:
            first, second = (
                matching(rows, {"layer": layer, "patch": each, "learnt_for": learnt_for}).set_index("trial")[label]
                for each in (patch, over)
            )
            return measured(
                measure, paired_change(first.astype(int) - second, first.index), label=label, detail=f"L{layer}"
            )

        yield gain("order_gain", "order", "full", "none", "")
        yield gain("over_same_order", "order", "full", "same order", "")
        for label, other in itertools.permutations(LABELS[:2]):
            yield gain("transfer", label, "learnt", "random", other)

    def show(self, results: Results) -> Iterator[Block]:
        groups = results.groups_with("accuracy")
        figure, panels = charts.grid(len(groups) * len(KINDS), 3, height=2.4)
        for (group, kind), (*curves, shared) in zip(itertools.product(groups, KINDS), panels, strict=True):
            for source, axes in zip(SOURCES, curves, strict=True):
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


def _curves(rows: pd.DataFrame, kind: str, source: str) -> pd.DataFrame:
    """The patches that bear on one label, by their names in the figure."""
    whole = {"none": "no patch", "full": "whole state", "same order": "whole state, same order"}
    curves = [matching(rows, {"patch": patch}).assign(curve=name) for patch, name in whole.items()]
    masks = {("learnt", each): f"mask of the {each}" for each in SOURCES} | {("random", source): "random mask"}
    for (patch, each), name in masks.items():
        curves.append(matching(rows, {"patch": patch, "learnt_for": f"{kind} {each}"}).assign(curve=name))
    return pd.concat(curves)
