"""Do a phrase's tokens carry a tag that says "exists" or "removed"? Section 4.2.2 and Appendices H.8 and H.13.

Probes look for the phrase's own tag at the object's token and at the box's, and for all tags so far at the box's.
The study also describes how the probes' weights for the three tags lie to one another.
"""

import itertools
from collections.abc import Iterator
from typing import ClassVar

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from toylab.methods import ProbeBank
from toylab.methods.intervals import pooled_share, without_interval
from toylab.papers.boxes.methods import probe_scores
from toylab.papers.boxes.methods.answers import boxes_task, competence, stories_of
from toylab.papers.boxes.methods.baselines import COMPETENT, OVER_GUESSING, note_weakness, over_guessing
from toylab.papers.boxes.methods.probing import TOO_FEW, Probing, check_blocks, one_layer, probe
from toylab.papers.boxes.methods.tags import TAGS, TOKEN_NAMES, TOKENS, mentions, tag_sample
from toylab.study import (
    Block,
    Chart,
    Claim,
    Context,
    Measure,
    NotMeasurable,
    Quantity,
    Results,
    Row,
    Rule,
    StatesKept,
    Study,
    Tables,
    charts,
    estimates,
    facets,
    matching,
    measured,
    stack,
)
from toylab.tasks import SPLITS

COUNTS = "tag_probes.csv"
COMPETENCE = "tag_probes_competence.csv"
STRUCTURE = "tag_probes_structure.csv"
SUMMARY = "tag_probes_summary.csv"
MAIN_MASKS = {"object": "pair", "box_id": "pair", "cumulative": "every_pair"}
PANELS = {**TOKEN_NAMES, "cumulative": "earlier tags at the box's token"}
ON_THE_PAIR = ("pair_right", "pair_cells")
VARIANCE_KEPT = 0.5

BOX_HAS_A_TAG = Rule(
    "Probes read the phrase's own tag at the box's token",
    Quantity("balanced", target="box_id", readout="probe"),
    above=0.6,
)
ROOM_TO_GAIN = Rule(
    "A bag of tokens leaves room for a gain",
    Quantity("balanced", target="cumulative", readout="bag of tokens"),
    below=0.9,
)


def _carries_a_tag(text: str, token: str, id: str) -> Claim:
    """Most pairs exist, and an object's second mention is nearly always a removal, which counting tokens can tell."""
    beats_counts = Rule("It beats a bag of tokens", Quantity("balanced_gain", target=token), above=0)
    return Claim(
        text,
        Quantity("balanced", target=token, readout="probe"),
        above=0.5,
        beyond=(beats_counts,),
        needs=(COMPETENT,),
        mode="nonthinking",
        id=id,
        phrase="how often a probe reads the tag, with each kind of tag weighed alike",
        paper="Figure 7",
    )


class TagProbes(Study):
    name = "tag_probes"
    title = "Probes of tags"
    teacher_forced = True
    measures: ClassVar = {
        **probe_scores.MEASURES,
        **OVER_GUESSING,
        **Measure.each(
            ["target", "layer", "classes"],
            cosine="mean cosine between two classes' weights",
            norm_kept="mean share of a class's norm in another's leading components",
            components="components that hold half of a class's variance",
        ),
        "by_kind": Measure("accuracy on the phrase's own pair, for one kind of phrase", by=["target", "kind"]),
        "by_phrase": Measure("accuracy on the phrase's own pair, at one place in the story", by=["target", "phrase"]),
        "fading": Measure(
            "balanced accuracy in the earlier half of the operations minus the later half, kind for kind", by=["target"]
        ),
    }
    claims = (
        _carries_a_tag("An object's token carries its tag", "object", id="tag_on_object"),
        _carries_a_tag("A box's token carries the tag", "box_id", id="tag_on_box"),
        Claim(
            "The box's tag fades in later operations",
            Quantity("fading", target="box_id"),
            above=0,
            needs=(COMPETENT, BOX_HAS_A_TAG),
            mode="nonthinking",
            id="tag_fades",
            phrase="how much better probes read the tag in early operations than in late ones",
            paper="Figure 8",
        ),
        Claim(
            "Tags do not accumulate across phrases",
            Quantity("balanced_gain", target="cumulative"),
            below=0.05,
            needs=(COMPETENT, BOX_HAS_A_TAG, ROOM_TO_GAIN),
            mode="nonthinking",
            id="tags_do_not_accumulate",
            phrase="how much better probes read all tags so far than the better baseline does",
            paper="accuracy about 0.33",
        ),
    )

    def check(self, context: Context) -> None:
        super().check(context)
        check_blocks(context)

    def states_kept(self, context: Context, layers: int) -> StatesKept:
        stories = [story for split in SPLITS for story in stories_of(context, split)]
        return one_layer(sum(len(list(mentions(story, token))) for story in stories for token in TOKENS))

    def measure(self, context: Context) -> Tables:
        task = boxes_task(context)
        stories = {split: stories_of(context, split) for split in SPLITS}
        probings = []
        for token in TOKENS:
            cumulative = token == "box_id" and not context.brief
            selection = tag_sample(task, stories["selection"], token, cumulative)
            evaluation = tag_sample(task, stories["evaluation"], token, cumulative)
            with context.attempt(f"The tag on {TOKEN_NAMES[token]}"):
                probings.append(Probing(selection, evaluation))
        if not probings:
            raise NotMeasurable(TOO_FEW)

        structures: list[Row] = []

        def describe(target: str, layer: int, bank: ProbeBank) -> None:
            if target in TOKENS and not context.brief:
                structures.extend({"target": target, "layer": layer, **row} for row in structure(bank))

        counts = probe(context, probings, on_fit=describe)
        first_tokens = competence(context, stories["evaluation"])
        note_weakness(context, first_tokens)
        return {COUNTS: counts, COMPETENCE: first_tokens, STRUCTURE: pd.DataFrame(structures)}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        table = tables[COUNTS]
        yield from probe_scores.estimate(table, MAIN_MASKS)
        yield over_guessing(tables.get(COMPETENCE))
        for token, rows in table[table["target"].isin(TOKENS)].groupby("target", sort=False):
            tested = matching(rows, {"split": "evaluation", "layer": probe_scores.chosen_layer(rows)})
            yield from estimates(tested, {"by_kind": ON_THE_PAIR}, pooled_share, "kind", sort=True, target=token)
            for curve, kept in ((token, tested), (f"{token}, no MOVE", tested[tested["kind"] != "move"])):
                yield from estimates(kept, {"by_phrase": ON_THE_PAIR}, pooled_share, "phrase", sort=True, target=curve)
            yield _fading(rows, token)
        for row in tables.get(STRUCTURE, pd.DataFrame()).itertuples():
            mean = without_interval(row.mean, row.probes)
            yield measured(row.quantity, mean, target=row.target, layer=row.layer, classes=row.classes)

    def show(self, results: Results) -> Iterator[Block]:
        curves = []
        for target, panel in PANELS.items():
            metrics = {"balanced": "balanced accuracy", MAIN_MASKS[target]: "accuracy", "precision": "precision"}
            curves.append(probe_scores.curves_by_layer(results, target, metrics).assign(panel=panel))
        yield Chart(
            "tag_probes",
            "Tags in each layer (the paper's Figures 7 and 39)",
            "Accuracy is on the phrase's own pair, or on the right, on all pairs so far. Balanced accuracy, which the "
            "baselines also show, weighs exists and removed alike, so chance is a half. On the right it is over all "
            "boxes for the objects of earlier phrases, and chance is a third. An object comes before its box, so a "
            "probe there can get the pair right by tagging every box: see precision.",
            SUMMARY,
            facets(stack(curves), "by_layer", x="layer", hue="curve", col="panel", share=True, ylabel="probes' score"),
        )
        yield from probe_scores.summary_tables(results, SUMMARY)

        names = TOKEN_NAMES | {f"{token}, no MOVE": f"{name}, no MOVE" for token, name in TOKEN_NAMES.items()}
        named = results.pooled.assign(token=results.pooled["target"].map(names))
        yield Chart(
            "tag_probes_phrases",
            "Tags along the story (the paper's Figure 8)",
            "Accuracy on the phrase's own pair, at the chosen layer.",
            SUMMARY,
            facets(named, "by_phrase", x="phrase", hue="token", share=True, ylabel="accuracy"),
        )
        yield Chart(
            "tag_probes_kinds",
            "Tags in each kind of phrase (the paper's Figure 28)",
            "At the chosen layer. A moved object's token cannot know which box it leaves and which it enters.",
            SUMMARY,
            facets(named, "by_kind", x="kind", hue="token", kind="bars", share=True, ylabel="accuracy"),
        )
        if groups := results.groups_with("cosine", target="box_id"):
            yield _structure_chart(results, groups)


def _fading(rows: pd.DataFrame, token: str) -> Row:
    """The kinds of operation shift along a story, so each kind and class weighs the same in both halves."""
    layer = probe_scores.best_balanced_layer(rows)
    operations = matching(rows[rows["kind"] != "description"], {"split": "evaluation", "layer": layer})
    places = sorted(operations["phrase"].unique())
    early = operations["phrase"].isin(places[: len(places) // 2])
    fall = probe_scores.balanced_accuracy(operations[early], minus=operations[~early], within="kind")
    return measured("fading", fall, target=token, detail=f"L{layer}" if fall.n else "stories need two operations")


def structure(bank: ProbeBank) -> Iterator[Row]:
    """Appendix H.8: how the weights for the tags lie to one another, in the probes that saw all three."""
    saw_all = bank.seen.all(dim=0)
    probes = int(saw_all.sum())
    if probes < 2:
        return
    weights = {name: bank.weights[tag, saw_all].cpu() for tag, name in TAGS.items()}

    def row(quantity: str, classes: str, values: Tensor) -> Row:
        mean, spread = values.mean().item(), values.std(correction=0).item()
        return {"quantity": quantity, "classes": classes, "mean": mean, "sd": spread, "probes": probes}

    for first, second in itertools.combinations(weights, 2):
        yield row("cosine", f"{first} and {second}", torch.cosine_similarity(weights[first], weights[second]))
    for name in weights:
        components = _leading_components(weights[name])
        yield row("components", name, torch.tensor([float(len(components))]))
        for other, vectors in weights.items():
            projected_length = (vectors @ components.T).norm(dim=1)
            yield row("norm_kept", f"{other} in {name}", projected_length / vectors.norm(dim=1))


def _leading_components(weights: Float[Tensor, "probe width"]) -> Float[Tensor, "component width"]:
    """The fewest principal components that hold half of the variance."""
    _, singular_values, components = torch.linalg.svd(weights - weights.mean(dim=0), full_matrices=False)
    variances = singular_values.square()
    too_few = variances.cumsum(dim=0) < VARIANCE_KEPT * variances.sum()
    return components[: int(too_few.sum()) + 1]


def _structure_chart(results: Results, groups: list[str]) -> Chart:
    names = {"cosine": "mean cosine", "norm_kept": "share of the norm kept", "components": "components"}
    figure, panels = charts.grid(len(groups), len(names))
    for group, row in zip(groups, panels, strict=True):
        for (measure, name), axes in zip(names.items(), row, strict=True):
            rows = results.select(measure, group=group, target="box_id")
            if measure == "norm_kept":
                rows = rows[rows["classes"].isin(["removed in absent", "absent in removed"])]
                rows = rows.assign(classes=rows["classes"].str.replace(" in ", ", projected onto "))
            charts.lines(axes, rows, "layer", "classes", share=measure == "norm_kept")
            charts.label(axes, group, "layer", name)
        row[-1].locator_params(axis="y", integer=True)
    return Chart(
        "tag_probes_structure",
        "The weights of the probes at the box's token (the paper's Figures 29 and 31)",
        "Left: the angle between a probe's weights for two classes. Its three vectors sum to zero, so a cosine of -0.5 "
        "needs no structure. Middle: how much of one class's weights lies in the components that hold half of "
        "another's variance. Right: how many components those are. The table has all nine pairs, and both tokens.",
        STRUCTURE,
        figure,
    )
