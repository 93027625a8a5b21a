"""Do a phrase's tokens carry a tag that says "exists" or "removed"? Section 4.2.2 and Appendices H.8 and H.13."""

import itertools
from collections.abc import Iterator
from typing import ClassVar

import pandas as pd
import torch

from toylab.methods.probe_bank import ProbeBank
from toylab.methods.probe_structure import leading_directions, norm_kept
from toylab.papers.boxes.studies import probe_banks
from toylab.papers.boxes.studies.common import (
    COMPETENT,
    OVER_GUESSING,
    boxes_of,
    competence,
    fact,
    nonthinking,
    noted_competence,
    over_guessing,
    stories_of,
)
from toylab.papers.boxes.studies.tags import TOKEN_NAMES, TOKENS, tag_sample
from toylab.papers.boxes.task.world import ABSENT, EXISTS, REMOVED
from toylab.study import (
    Block,
    Chart,
    Claim,
    Context,
    NotMeasurable,
    Results,
    Row,
    Rule,
    Study,
    Tables,
    charts,
    matching,
    measured,
    stack,
)
from toylab.tasks.task import SPLITS, Split

MAIN = {"object": "pair", "box_id": "pair", "cumulative": "every_pair"}
PANELS = {**TOKEN_NAMES, "cumulative": "earlier tags at the box's token"}
CLASSES = {ABSENT: "absent", EXISTS: "exists", REMOVED: "removed"}
STRUCTURE = {
    "cosine": "mean cosine between two classes' weights",
    "norm_kept": "mean share of a class's norm in another's leading components",
    "components": "components that hold half of a class's variance",
}


def structure(bank: ProbeBank) -> Iterator[Row]:
    """Of the probes that saw all three classes."""
    weights = bank.weights[:, bank.seen.all(dim=0)].cpu()
    if (probes := weights.shape[1]) < 2:
        return

    def row(quantity: str, classes: str, values: torch.Tensor) -> Row:
        spread = values.std(correction=0).item()
        return {"quantity": quantity, "classes": classes, "mean": values.mean().item(), "sd": spread, "probes": probes}

    for (first, name), (second, other) in itertools.combinations(CLASSES.items(), 2):
        yield row("cosine", f"{name} and {other}", torch.cosine_similarity(weights[first], weights[second]))
    for source, name in CLASSES.items():
        directions = leading_directions(weights[source])
        yield row("components", name, torch.tensor([float(len(directions))]))
        for target, other in CLASSES.items():
            yield row("norm_kept", f"{other} in {name}", norm_kept(weights[target], directions))


def _carries_a_tag(text: str, token: str) -> Claim:
    """Most pairs exist, and an object's second mention is nearly always a removal, which counting tokens can tell."""
    beats_counts = Rule("It beats a bag of tokens", nonthinking("balanced_gain", target=token), above=0)
    quantity = nonthinking("balanced", target=token, readout="probe")
    return Claim(text, quantity, paper="Figure 7", above=0.5, beyond=(beats_counts,), needs=(COMPETENT,))


BOX_HAS_A_TAG = Rule(
    "Probes read the phrase's own tag at the box's token",
    nonthinking("balanced", target="box_id", readout="probe"),
    above=0.6,
)
ROOM_TO_GAIN = Rule(
    "A bag of tokens leaves room for a gain",
    nonthinking("balanced", target="cumulative", readout="bag of tokens"),
    below=0.9,
)


class TagProbesStudy(Study):
    name = "tag_probes"
    title = "Probes of tags"
    teacher_forced = True
    measures: ClassVar = (
        probe_banks.MEASURES
        | OVER_GUESSING
        | STRUCTURE
        | {
            "by_kind": "accuracy on the phrase's own pair, for one kind of phrase",
            "by_phrase": "accuracy on the phrase's own pair, at one place in the story",
            "fading": "balanced accuracy in the earlier half of the operations minus the later half, kind for kind",
        }
    )
    claims = (
        _carries_a_tag("An object's token carries its tag", "object"),
        _carries_a_tag("A box's token carries the tag", "box_id"),
        Claim(
            "The box's tag fades in later operations",
            nonthinking("fading", target="box_id"),
            paper="Figure 8",
            above=0,
            needs=(COMPETENT, BOX_HAS_A_TAG),
        ),
        Claim(
            "Tags do not accumulate across phrases",
            nonthinking("balanced_gain", target="cumulative"),
            paper="accuracy about 0.33",
            below=0.05,
            needs=(COMPETENT, BOX_HAS_A_TAG, ROOM_TO_GAIN),
        ),
    )

    def check(self, context: Context) -> None:
        super().check(context)
        probe_banks.check_blocks(context)

    def measure(self, context: Context) -> Tables:
        task, frames, structures = boxes_of(context), [], list[Row]()

        def describe(target: str, layer: int, bank: ProbeBank) -> None:
            if target in TOKENS and not context.brief:
                structures.extend({"target": target, "layer": layer} | row for row in structure(bank))

        def samples(split: Split) -> list[probe_banks.Sample]:
            stories = stories_of(context, split)
            both = [tag_sample(task, stories, token, token == "box_id" and not context.brief) for token in TOKENS]
            return probe_banks.read_together(context, both)

        for token, selection, evaluation in zip(TOKENS, *map(samples, SPLITS), strict=True):
            with context.attempt(f"The tag on {TOKEN_NAMES[token]}"):
                frames.append(probe_banks.probe(context, selection, evaluation, describe))
        if not frames:
            raise NotMeasurable(probe_banks.TOO_FEW)
        first_tokens = competence(context, stories_of(context, "evaluation"))
        return {
            "tag_probes.csv": stack(frames),
            "tag_probes_competence.csv": noted_competence(context, first_tokens),
            "tag_probes_structure.csv": pd.DataFrame(structures),
        }

    def estimate(self, tables: Tables) -> Iterator[Row]:
        table = tables["tag_probes.csv"]
        yield from probe_banks.estimates(table, MAIN)
        yield over_guessing(tables.get("tag_probes_competence.csv"))
        for token, rows in table[table["target"].isin(TOKENS)].groupby("target", sort=False):
            tested = matching(rows, {"split": "evaluation", "layer": probe_banks.chosen_layer(rows)})
            for kind, part in tested.groupby("kind"):
                yield measured("by_kind", probe_banks.accuracy(part, "pair"), target=token, kind=kind)
            for curve, kept in ((token, tested), (f"{token}, no MOVE", tested[tested["kind"] != "move"])):
                for phrase, part in kept.groupby("phrase"):
                    yield measured("by_phrase", probe_banks.accuracy(part, "pair"), target=curve, phrase=phrase)
            yield _fading(rows, token)
        for row in tables.get("tag_probes_structure.csv", pd.DataFrame()).itertuples():
            keys = {"target": row.target, "layer": row.layer, "classes": row.classes}
            yield measured(row.quantity, fact(row.mean, row.probes), **keys)

    def show(self, results: Results) -> Iterator[Block]:
        groups = results.groups_with("by_layer")
        figure, panels = charts.grid(len(groups), len(PANELS))
        for group, row in zip(groups, panels, strict=True):
            for (target, title), axes in zip(PANELS.items(), row, strict=True):
                curves = {"balanced": "balanced accuracy", MAIN[target]: "accuracy", "precision": "precision"}
                probe_banks.draw_by_layer(axes, results, group, target, curves)
                charts.label(axes, f"{group}\n{title}", "layer", "score of the probes")
        yield Chart(
            "tag_probes",
            "Tags in each layer (the paper's Figures 7 and 39)",
            "Accuracy is on the phrase's own pair, or on the right, on all pairs so far. Balanced accuracy, which the "
            "baselines also show, weighs exists and removed alike, so chance is a half. On the right it is over all "
            "boxes for the objects of earlier phrases, and chance is a third. An object comes before its box, so a "
            "probe there can get the pair right by tagging every box: see precision.",
            "tag_probes_summary.csv",
            figure,
        )
        yield from probe_banks.summary_tables(results, "tag_probes_summary.csv")
        yield _along_the_story(results, groups)
        if described := results.groups_with("cosine", target="box_id"):
            yield _structure_chart(results, described)


def _fading(rows: pd.DataFrame, token: str) -> Row:
    """The kinds of operation shift along a story, so each kind and class weighs the same in both halves."""
    layer = probe_banks.best_balanced_layer(rows)
    operations = matching(rows[rows["kind"] != "description"], {"split": "evaluation", "layer": layer})
    places = sorted(operations["phrase"].unique())
    early = operations["phrase"].isin(places[: len(places) // 2])
    fall = probe_banks.balanced(operations[early], minus=operations[~early], within="kind")
    return measured("fading", fall, target=token, detail=f"L{layer}" if fall.n else "stories need two operations")


def _along_the_story(results: Results, groups: list[str]) -> Chart:
    def named(rows: pd.DataFrame) -> pd.DataFrame:
        return rows.assign(
            target=rows["target"].replace({f"^{token}": TOKEN_NAMES[token] for token in TOKENS}, regex=True)
        )

    figure, panels = charts.grid(len(groups), 2)
    for group, (by_phrase, by_kind) in zip(groups, panels, strict=True):
        charts.lines(by_phrase, named(results.select("by_phrase", group=group)), "phrase", "target")
        charts.label(by_phrase, group, "number of the phrase", "accuracy on the pair")
        charts.bars(by_kind, named(results.select("by_kind", group=group)), "kind", "target")
        charts.label(by_kind, group, "kind of phrase", "accuracy on the pair")
    return Chart(
        "tag_probes_phrases",
        "Tags along the story (the paper's Figures 8 and 28)",
        "At the chosen layer. A moved object's token cannot know which box it leaves and which it enters.",
        "tag_probes_summary.csv",
        figure,
    )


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
        "tag_probes_structure.csv",
        figure,
    )
