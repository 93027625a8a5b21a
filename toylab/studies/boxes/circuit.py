"""Which heads fetch a described object, and which a put one? Section 4.1.1 and Appendices G.2 to G.4."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd
from torch import Tensor

from toylab.errors import NotMeasurable
from toylab.methods.intervals import NO_DATA, Estimate, bootstrap_mean, paired_change, proportion
from toylab.methods.path_patching import Isolation, Places, Receivers, overlap, patch_paths, up_to_the_knee
from toylab.methods.readout import last_tokens, read_out
from toylab.report import Block, Chart, Table
from toylab.studies import charts
from toylab.studies.boxes.common import DesignedStudy, asked, boxes_of, nonthinking, object_tokens, solved_trials
from toylab.studies.claims import Claim
from toylab.studies.results import Results, Tables, matching
from toylab.studies.study import Context, Row, measured, stack
from toylab.subject import Head
from toylab.tasks.boxes.task import BoxExample, Trials

TARGETS = ("description", "put")
GROUPS = "ABCD"
Circuit = Mapping[str, Sequence[Head]]


def places(examples: Sequence[BoxExample]) -> dict[str, Places]:
    """Where each group acts."""
    last = last_tokens(examples)
    query, earlier = ([example.ends(span) for example in examples] for span in ("query_box", "earlier_box_id"))
    return {"A": last, "B": last, "C": query, "D": earlier}


def _targets(context: Context, trials: Trials) -> Tensor:
    return object_tokens(boxes_of(context), list(zip(*(trials.objects[target] for target in TARGETS), strict=True)))


def find_circuits(context: Context, trials: Trials) -> tuple[dict[str, Circuit], pd.DataFrame]:
    """Each group sends to the one before it: A to the logits, B to A's queries, C and D to values."""
    subject, tokens = context.subject, _targets(context, trials)
    examples, counterfactuals = (asked(trials.examples[role]) for role in ("original", "counterfactual"))
    clean, where = read_out(subject, examples, tokens).log_probability[0], places(examples)
    direct = patch_paths(subject, examples, counterfactuals, where["A"], None, tokens)
    circuits, frames = dict[str, Circuit](), []
    for column, target in enumerate(TARGETS):
        circuit: dict[str, Sequence[Head]] = {}
        for group, earlier in zip(GROUPS, f" {GROUPS}", strict=False):
            changes = direct
            if group != "A":
                receivers = Receivers(circuit[earlier], "q" if group == "B" else "v")
                changes = patch_paths(subject, examples, counterfactuals, where[group], receivers, tokens)
            scores = {
                "difference": changes[:, :, column].mean(dim=1).tolist(),
                "relative": (changes / clean.abs().clamp(min=1e-6))[:, :, column].mean(dim=1).tolist(),
            }
            circuit[group] = up_to_the_knee(dict(zip(subject.heads, scores[context.settings.path_score], strict=True)))
            chosen = [head in circuit[group] for head in subject.heads]
            frames.append(pd.DataFrame(subject.heads).assign(target=target, heads=group, **scores, chosen=chosen))
        circuits[target] = circuit
    return circuits, stack(frames)


def _variants(context: Context, own: Circuit, other: Circuit) -> Iterator[tuple[dict[str, str], Circuit]]:
    heads, rng = context.subject.heads, np.random.default_rng(0)
    yield {"kept": "circuit"}, own
    yield {"kept": "nothing"}, {}
    for _ in range(context.settings.controls):
        yield {"kept": "random"}, {g: [heads[i] for i in rng.permutation(len(heads))[: len(own[g])]] for g in GROUPS}
    for group in GROUPS:
        yield {"kept": "without a group", "heads": group}, {**own, group: []}
        yield {"kept": "with the other's group", "heads": group}, {**own, group: other[group]}
        for head in own[group]:
            rest = [each for each in own[group] if each != head]
            yield {"kept": "without a head", "heads": group, "head": str(head)}, {**own, group: rest}


def evaluate_circuits(context: Context, circuits: Mapping[str, Circuit], known: Trials, trials: Trials) -> pd.DataFrame:
    reference, examples = asked(known.examples["original"]), asked(trials.examples["original"])
    isolation, where, frames = Isolation(context.subject, reference, examples), places(examples), []
    for column, (target, other) in enumerate(zip(TARGETS, TARGETS[::-1], strict=True)):
        variants = list(_variants(context, circuits[target], circuits[other]))
        conditions = [isolation.of([(heads, where[g]) for g, heads in kept.items()]) for _, kept in variants]
        readout = read_out(context.subject, examples, _targets(context, trials)[:, [column]], [[], *conditions])
        for index, keys in enumerate([{"kept": "model"}, *(keys for keys, _ in variants)]):
            outcomes = {
                "top_k": (readout.rank[index, :, 0] <= len(TARGETS)).numpy(),
                "log_probability": readout.log_probability[index, :, 0].numpy(),
            }
            frames.append(pd.DataFrame({"trial": range(len(examples)), "target": target, **keys, **outcomes}))
    return stack(frames)


def _plain(value: float) -> Estimate:
    return Estimate(float(value), math.nan, math.nan, 1)


def _empty_groups(target: str, results: Results, group: str) -> str:
    empty = results.per_run("size", group=group, target=target, value=0)["heads"].unique()
    return f"in some run, no head was found for {', '.join(sorted(empty))}" if len(empty) else ""


class CircuitStudy(DesignedStudy):
    name = "circuit"
    title = "Circuits for DESCRIPTION and PUT"
    spans = ("query_box", "earlier_box_id")
    teacher_forced = True
    claims = (
        Claim(
            "Four groups of heads fetch a described object",
            "Figure 3c",
            nonthinking("over_random", target="description"),
            above=0,
            caveat=partial(_empty_groups, "description"),
        ),
        Claim(
            "Four groups of heads fetch a put object",
            "Figure 3c",
            nonthinking("over_random", target="put"),
            above=0,
            caveat=partial(_empty_groups, "put"),
        ),
        Claim(
            "The two circuits share more of A and B than of C and D",
            "Figure 3b",
            nonthinking("late_overlap_lead"),
            above=0,
        ),
    )

    def measure(self, context: Context) -> Tables:
        known = solved_trials(context, "renamed_put", "selection", ["original"], times=2)
        trials = solved_trials(context, "renamed_put", "evaluation", ["original"])
        if len({len(e.tokens) for each in (*known.examples.values(), *trials.examples.values()) for e in each}) > 1:
            raise NotMeasurable("This tokenizer does not give stories of one form equally many tokens.")
        circuits, scores = find_circuits(context, known)
        return {"circuit.csv": scores, "circuit_faithfulness.csv": evaluate_circuits(context, circuits, known, trials)}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        chosen, overlaps = tables["circuit.csv"].query("chosen"), {}
        for group in GROUPS:
            sets = []
            for target in TARGETS:
                rows = matching(chosen, {"target": target, "heads": group})
                sets.append(set(map(Head, rows["layer"], rows["head"])))
                yield measured("size", _plain(len(rows)), target=target, heads=group)
            overlaps[group] = overlap(*sets)
            yield measured("overlap", _plain(overlaps[group]), heads=group)
        yield measured("late_overlap_lead", _plain((overlaps["A"] + overlaps["B"] - overlaps["C"] - overlaps["D"]) / 2))
        for target, rows in tables["circuit_faithfulness.csv"].groupby("target", sort=False):
            if (chosen["target"] == target).any():
                yield from _faithfulness(rows, target)
            else:
                yield measured("over_random", NO_DATA, target=target, detail="no head was found")

    def show(self, results: Results) -> Iterator[Block]:
        runs = [run for run in results.first_runs() if len(results.per_run("size", run=run.name))]
        figure, panels = charts.grid(len(runs) * len(TARGETS), len(GROUPS), height=2.1)
        scores, rows_of_panels = results.table("circuit.csv"), iter(panels)
        for run in runs:
            for target in TARGETS:
                for group, axes in zip(GROUPS, next(rows_of_panels), strict=True):
                    rows = matching(scores, {"run": run.name, "target": target, "heads": group})
                    harm = -rows.pivot_table("difference", "layer", "head")
                    charts.heatmap(axes, harm, top=max(harm.max(axis=None), 0.01))
                    axes.plot(*(rows[rows["chosen"]][["head", "layer"]].to_numpy().T - 1), "x", color="#d55e00")
                    charts.label(axes, f"{group}, {target}: {run.name}", "head", "layer")
        yield Chart(
            "circuit",
            "Path patching (the paper's Figure 3a)",
            "How far the object's log-probability falls when one head's path is patched from a story with other "
            "objects, in a group's first run. Crosses mark the heads that are kept.",
            "circuit.csv",
            figure,
        )
        groups = results.groups_with("top_k")
        figure, panels = charts.grid(len(groups), 3)
        for group, (whole, swapped, shared) in zip(groups, panels, strict=True):
            charts.bars(whole, results.select("top_k", group=group), "kept", "target")
            charts.label(whole, f"Faithfulness: {group}", y="top-2 accuracy")
            charts.bars(
                swapped, results.select("group_top_k", group=group, kept="with the other's group"), "heads", "target"
            )
            charts.label(swapped, "With the other circuit's group")
            charts.bars(shared, results.select("overlap", group=group), "heads")
            charts.label(shared, "Overlap of the two circuits")
        yield Chart(
            "circuit_faithfulness",
            "What the circuits keep (the paper's Figures 3b and 3c)",
            "All heads outside a circuit are held at their means, at every token. A faithful circuit is near the "
            "model and above random heads. A single run gives no interval for the overlap.",
            "circuit_summary.csv",
            figure,
        )
        yield Table(
            "Minimality",
            charts.readable(results.per_run("minimality"), ["run", "target", "heads", "head", "of"]),
            "circuit_by_run.csv",
            "The fall in top-2 accuracy, and in the object's log-probability, when one head is taken out.",
            folded=True,
        )


def _faithfulness(rows: pd.DataFrame, target: str) -> Iterator[Row]:
    def by_trial(part: pd.DataFrame, outcome: str = "top_k") -> pd.Series:
        return part.groupby("trial")[outcome].mean()

    whole = {kept: rows[rows["kept"] == kept] for kept in ("model", "circuit", "random", "nothing")}
    trials = by_trial(whole["model"]).index
    for kept, part in whole.items():
        yield measured("top_k", proportion(by_trial(part), trials), target=target, kept=kept)
    yield measured(
        "over_random", paired_change(by_trial(whole["circuit"]) - by_trial(whole["random"]), trials), target=target
    )
    single = rows["kept"] == "without a head"
    for (kept, group), part in rows[~single].groupby(["kept", "heads"]):
        yield measured("group_top_k", proportion(by_trial(part), trials), target=target, kept=kept, heads=group)
    for (group, head), part in rows[single].groupby(["heads", "head"]) if single.any() else ():
        for of, interval in (("top_k", paired_change), ("log_probability", bootstrap_mean)):
            fall = by_trial(whole["circuit"], of) - by_trial(part, of)
            yield measured("minimality", interval(fall, trials), target=target, heads=group, head=head, of=of)
