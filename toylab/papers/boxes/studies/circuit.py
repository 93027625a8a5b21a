"""Which heads fetch a described object, and which a put one? Section 4.1.1 and Appendices G.2 to G.4."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import ClassVar, Literal

import numpy as np
import pandas as pd
from torch import Tensor

from toylab.methods.intervals import bootstrap_mean, paired_change, proportion
from toylab.methods.path_patching import Isolation, PositionLists, Receivers, overlap, patch_paths, up_to_the_knee
from toylab.methods.readout import last_tokens, read_out
from toylab.papers.boxes.studies.common import (
    DesignedStudy,
    asked,
    boxes_of,
    fact,
    nonthinking,
    object_tokens,
    rescaled,
    solved_trials,
)
from toylab.papers.boxes.task.example import BoxExample, BoxSpan, Trials
from toylab.study import (
    Block,
    Chart,
    Claim,
    Context,
    Note,
    NotMeasurable,
    Results,
    Row,
    Rule,
    Table,
    Tables,
    charts,
    matching,
    measured,
    stack,
    wording,
)
from toylab.subject import Head

TARGETS = ("description", "put")
GROUPS = "ABCD"
SENDS_TO: dict[str, tuple[str, Literal["q", "v"]]] = {"B": ("A", "q"), "C": ("B", "v"), "D": ("C", "v")}
CARRIES = 0.5
"""The least share of the model's lead over no heads at all that a circuit must keep."""
Circuit = Mapping[str, Sequence[Head]]


def places(examples: Sequence[BoxExample]) -> dict[str, PositionLists]:
    """Where each group acts."""
    last = last_tokens(examples)
    query = [example.ends(BoxSpan.QUERY_BOX) for example in examples]
    earlier = [example.ends(BoxSpan.EARLIER_BOX_ID) for example in examples]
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
        for group in GROUPS:
            changes = direct
            if group in SENDS_TO:
                receiving, site = SENDS_TO[group]
                receivers = Receivers(circuit[receiving], site)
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
    yield {"kept": "ceiling"}, dict.fromkeys(GROUPS, heads)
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


def _out_of_reach(target: str, results: Results, group: str) -> str:
    """No search can succeed if every head together does not."""
    ceiling = results.select("ceiling", group=group, target=target)
    if not (ceiling["value"] <= CARRIES).any():
        return ""
    return (
        f"the paper's three positions cannot carry this model's circuit for the {target}'s object, as all heads there "
        f"together keep {wording.number(ceiling)} of its lead over no heads; study=discovery searches every position"
    )


def _fetches(text: str, target: str) -> Claim:
    """Group A alone beats random heads, so the circuit must also be faithful, and need each of its groups."""
    rules = [
        Rule("The circuit is faithful", nonthinking("faithfulness", target=target), above=CARRIES),
        Rule("All four groups are found", nonthinking("groups", target=target), above=3, exact=True),
        *(Rule(f"Group {g} is needed", nonthinking("needed", target=target, heads=g), above=0) for g in GROUPS),
    ]
    quantity = nonthinking("over_random", target=target)
    return Claim(text, quantity, paper="Figure 3c", above=0, also=tuple(rules), caveat=partial(_out_of_reach, target))


FETCHING = (
    _fetches("Four groups of heads fetch a described object", "description"),
    _fetches("Four groups of heads fetch a put object", "put"),
)


class CircuitStudy(DesignedStudy):
    name = "circuit"
    title = "Circuits for DESCRIPTION and PUT"
    draws: ClassVar = {"renamed_put": 6}
    spans = (BoxSpan.QUERY_BOX, BoxSpan.EARLIER_BOX_ID)
    teacher_forced = True
    measures: ClassVar = {
        "size": "heads in a group",
        "groups": "groups with a head",
        "overlap": "overlap coefficient of the two circuits' groups",
        "late_overlap_lead": "mean overlap of A and B minus that of C and D",
        "lead_over_chance": "that difference minus the one that random groups of these sizes would have",
        "top_k": "top-2 accuracy",
        "over_random": "top-2 accuracy of the circuit minus that of random heads",
        "faithfulness": "top-2 accuracy of the circuit, from 0 with no heads to 1 with the whole model",
        "ceiling": "top-2 accuracy of all heads at the paper's positions, from 0 with no heads to 1 with the model",
        "group_top_k": "top-2 accuracy with one group changed",
        "needed": "fall in top-2 accuracy without one group",
        "minimality": "fall without one head",
    }
    claims = (
        *FETCHING,
        Claim(
            "The two circuits share more of A and B than of C and D",
            nonthinking("late_overlap_lead"),
            paper="Figure 3b",
            above=0,
            exact=True,
            beyond=(Rule("Random groups of these sizes do not", nonthinking("lead_over_chance"), above=0, exact=True),),
            needs=FETCHING,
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
        yield from _overlaps(tables["circuit.csv"])
        for target, rows in tables["circuit_faithfulness.csv"].groupby("target", sort=False):
            yield from _faithfulness(rows, target)

    def findings(self, results: Results, group: str) -> Iterator[str]:
        if reason := next(filter(None, (_out_of_reach(target, results, group) for target in TARGETS)), ""):
            yield f"{reason[0].upper()}{reason[1:]}."

    def show(self, results: Results) -> Iterator[Block]:
        groups = results.groups_with("top_k")
        for group, target in itertools.product(groups, TARGETS):
            if reason := _out_of_reach(target, results, group):
                yield Note(f"{group}: {reason}.", warning=True)
        yield _paths_chart(results)
        figure, panels = charts.grid(len(groups), 3)
        for group, (whole, swapped, shared) in zip(groups, panels, strict=True):
            charts.bars(whole, results.select("top_k", group=group), "kept", "target")
            charts.label(whole, f"{group}\nfaithfulness", "heads kept", "top-2 accuracy")
            rows = results.select("group_top_k", group=group, kept="with the other's group")
            charts.bars(swapped, rows, "heads", "target")
            charts.label(swapped, f"{group}\nwith the other circuit's group", "group of heads", "top-2 accuracy")
            overlaps = results.select("overlap", group=group)
            written = overlaps["heads"] + ": " + overlaps["value"].map("{:.2f}".format).replace("nan", "empty")
            charts.bars(shared, overlaps.assign(heads=written, curve="overlap").fillna({"value": 0}), "heads", "curve")
            charts.label(shared, f"{group}\nthe two circuits", "group of heads", "overlap coefficient")
        yield Chart(
            "circuit_faithfulness",
            "What the circuits keep (the paper's Figures 3b and 3c)",
            "All heads outside a circuit are held at their means, at every token. A faithful circuit is near the "
            "model and above random heads. The ceiling keeps every head at the last token, the query's box and its "
            "earlier mentions. Overlap describes a run, and has no interval.",
            "circuit_summary.csv",
            figure,
        )
        yield Table(
            "Faithfulness beside its ceiling",
            charts.readable(pd.concat(map(results.select, ("ceiling", "faithfulness"))), ["group", "target"]),
            "circuit_faithfulness.csv",
        )
        if len(minimality := results.per_run("minimality")):
            yield Table(
                "Minimality",
                charts.readable(minimality, ["run", "target", "heads", "head", "of"]),
                "circuit_by_run.csv",
                "The fall in top-2 accuracy, and in the object's log-probability, when one head is taken out.",
                folded=True,
            )


def _paths_chart(results: Results) -> Chart:
    runs = [run for run in results.first_runs() if len(results.per_run("size", run=run.name))]
    figure, panels = charts.grid(len(runs) * len(TARGETS), len(GROUPS), height=2.1)
    scores = results.table("circuit.csv")
    for (run, target), row in zip(itertools.product(runs, TARGETS), panels, strict=True):
        for group, axes in zip(GROUPS, row, strict=True):
            rows = matching(scores, {"run": run.name, "target": target, "heads": group})
            harm = -rows.pivot_table("difference", "layer", "head")
            charts.heatmap(axes, harm, quantity="fall in log-probability", signed=True)
            chosen = rows[rows["chosen"]]
            axes.plot(chosen["head"] - 1, chosen["layer"] - 1, "o", ms=4, color="black", markeredgecolor="white")
            charts.label(axes, f"{run.name}\n{target}, group {group}")
    return Chart(
        "circuit",
        "Path patching (the paper's Figure 3a)",
        "How far the object's log-probability falls when one head's path is patched from a story with other "
        "objects, in a group's first run. Dots mark the heads that are kept: on a blank cell, the best of heads that "
        "all do next to nothing.",
        "circuit.csv",
        figure,
    )


def _overlaps(scores: pd.DataFrame) -> Iterator[Row]:
    def chosen(target: str, group: str) -> set[Head]:
        rows = matching(scores, {"target": target, "heads": group, "chosen": True})
        return set(map(Head, rows["layer"], rows["head"]))

    def lead(values: Mapping[str, float]) -> float:
        return (values["A"] + values["B"] - values["C"] - values["D"]) / 2

    heads, overlaps, chances = len(scores.groupby(["layer", "head"])), {}, {}
    for group in GROUPS:
        sets = [chosen(target, group) for target in TARGETS]
        overlaps[group], chances[group] = overlap(*sets), max(map(len, sets)) / heads
        yield measured("overlap", fact(overlaps[group]), heads=group)
        for target, own in zip(TARGETS, sets, strict=True):
            yield measured("size", fact(len(own)), target=target, heads=group)
    for target in TARGETS:
        yield measured("groups", fact(sum(bool(chosen(target, group)) for group in GROUPS)), target=target)
    yield measured("late_overlap_lead", fact(lead(overlaps)))
    yield measured("lead_over_chance", fact(lead(overlaps) - lead(chances)))


def _faithfulness(rows: pd.DataFrame, target: str) -> Iterator[Row]:
    def by_trial(part: pd.DataFrame, outcome: str = "top_k") -> pd.Series:
        return part.groupby("trial")[outcome].mean()

    whole = {
        kept: by_trial(rows[rows["kept"] == kept]) for kept in ("model", "ceiling", "circuit", "random", "nothing")
    }
    trials = whole["model"].index
    for kept, right in whole.items():
        yield measured("top_k", proportion(right, trials), target=target, kept=kept)
    yield measured("over_random", paired_change(whole["circuit"] - whole["random"], trials), target=target)
    lead = (whole["model"] - whole["nothing"]).mean()
    for measure, kept in (("faithfulness", "circuit"), ("ceiling", "ceiling")):
        yield measured(measure, rescaled(paired_change(whole[kept] - whole["nothing"], trials), 0, lead), target=target)

    single = rows["kept"] == "without a head"
    for (kept, group), part in rows[~single].groupby(["kept", "heads"]):
        yield measured("group_top_k", proportion(by_trial(part), trials), target=target, kept=kept, heads=group)
        if kept == "without a group":
            yield measured(
                "needed", paired_change(whole["circuit"] - by_trial(part), trials), target=target, heads=group
            )
    for (group, head), part in rows[single].groupby(["heads", "head"]) if single.any() else ():
        for of, interval in (("top_k", paired_change), ("log_probability", bootstrap_mean)):
            fall = by_trial(rows[rows["kept"] == "circuit"], of) - by_trial(part, of)
            yield measured("minimality", interval(fall, trials), target=target, heads=group, head=head, of=of)
