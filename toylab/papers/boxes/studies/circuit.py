"""Which heads fetch a described object, and which a put one? Section 4.1.1 and Appendices G.2 to G.4.

1. Path patching finds four groups of heads, backwards from the logits: A and B at the last token, C at the query's
   box, and D at the earlier mentions of that box.
2. On other stories, all other heads are held at their means, to see what the circuit keeps and which parts it needs.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import ClassVar, Literal

import numpy as np
import pandas as pd
from jaxtyping import Int
from torch import Tensor

from toylab.methods import last_tokens, read_out
from toylab.methods.intervals import bootstrap_mean, paired_change, proportion, without_interval
from toylab.methods.path_patching import Isolation, PositionLists, Receivers, overlap, patch_paths, up_to_the_knee
from toylab.papers.boxes.methods.answers import boxes_task, object_tokens
from toylab.papers.boxes.methods.baselines import rescaled
from toylab.papers.boxes.methods.trials import DesignedStudy, solved_trials
from toylab.papers.boxes.task.example import BoxExample, BoxSpan, Trials
from toylab.study import (
    Block,
    Chart,
    Claim,
    Conditions,
    Context,
    Measure,
    Note,
    NotMeasurable,
    Quantity,
    Results,
    Row,
    Rule,
    Table,
    Tables,
    charts,
    matching,
    measured,
    outcomes,
    stack,
    sweep,
    wording,
)
from toylab.subject import Condition, Head

SCORES = "circuit.csv"
FAITHFULNESS = "circuit_faithfulness.csv"
TARGETS = ("description", "put")
"""The queried box holds two objects, which came in these two ways. Each has its circuit."""
GROUPS = "ABCD"
SENDS_TO: dict[str, tuple[str, Literal["q", "v"]]] = {"B": ("A", "q"), "C": ("B", "v"), "D": ("C", "v")}
"""The group that each group writes to, and whether to its queries or its values. A writes to the logits."""
FAITHFUL = 0.5
"""The least share of the model's lead over no heads at all that a circuit must keep."""
Circuit = Mapping[str, Sequence[Head]]
"""The heads of each group."""


def _out_of_reach(target: str, results: Results, group: str) -> str:
    """A caveat: no search can succeed if every head together does not."""
    ceiling = results.select("ceiling", group=group, target=target)
    if not (ceiling["value"] <= FAITHFUL).any():
        return ""
    return (
        f"the paper's three positions cannot carry this model's circuit for the {target}'s object, as all heads there "
        f"together keep {wording.number(ceiling)} of its lead over no heads; study=discovery searches every position"
    )


def _fetches(text: str, target: str, id: str) -> Claim:
    """Group A alone beats random heads, so the circuit must also be faithful, and need each of its groups."""
    rules = [
        Rule("The circuit is faithful", Quantity("faithfulness", target=target), above=FAITHFUL),
        Rule("All four groups are found", Quantity("groups", target=target), above=3, exact=True),
    ]
    for group in GROUPS:
        rules.append(Rule(f"Group {group} is needed", Quantity("needed", target=target, heads=group), above=0))
    return Claim(
        text,
        Quantity("over_random", target=target),
        above=0,
        also=tuple(rules),
        caveat=partial(_out_of_reach, target),
        mode="nonthinking",
        id=id,
        phrase="how much more often the circuit has the object in its top two than random heads do",
        paper="Figure 3c",
    )


class CircuitStudy(DesignedStudy):
    name = "circuit"
    title = "Circuits for DESCRIPTION and PUT"
    spans = (BoxSpan.QUERY_BOX, BoxSpan.EARLIER_BOX_ID)
    teacher_forced = True
    measures: ClassVar = {
        "size": Measure("heads in a group", by=["heads", "target"]),
        "overlap": Measure("overlap coefficient of the two circuits' groups", by=["heads"]),
        "late_overlap_lead": "mean overlap of A and B minus that of C and D",
        "lead_over_chance": "that difference minus the one that random groups of these sizes would have",
        **Measure.each(
            ["target"],
            groups="groups with a head",
            over_random="top-2 accuracy of the circuit minus that of random heads",
            faithfulness="top-2 accuracy of the circuit, from 0 with no heads to 1 with the whole model",
            ceiling="top-2 accuracy of all heads at the paper's positions, from 0 with no heads to 1 with the model",
        ),
        "top_k": Measure("top-2 accuracy", by=["target", "kept"]),
        "group_top_k": Measure("top-2 accuracy with one group changed", by=["heads", "target", "kept"]),
        "needed": Measure("fall in top-2 accuracy without one group", by=["heads", "target"]),
        "minimality": Measure("fall without one head", by=["heads", "target", "head", "of"]),
    }
    claims = (
        _fetches("Four groups of heads fetch a described object", "description", id="fetches_described"),
        _fetches("Four groups of heads fetch a put object", "put", id="fetches_put"),
        Claim(
            "The two circuits share more of A and B than of C and D",
            "late_overlap_lead",
            above=0,
            exact=True,
            beyond=(Rule("Random groups of these sizes do not", "lead_over_chance", above=0, exact=True),),
            needs=("fetches_described", "fetches_put"),
            mode="nonthinking",
            id="circuits_share_late_heads",
            phrase="how much more the two circuits overlap in groups A and B than in C and D",
            paper="Figure 3b",
        ),
    )

    def measure(self, context: Context) -> Tables:
        selection = solved_trials(context, "renamed_put", "selection", ["original"], times=2)
        evaluation = solved_trials(context, "renamed_put", "evaluation", ["original"])
        stories = itertools.chain(*selection.examples.values(), *evaluation.examples.values())
        if len({len(story.tokens) for story in stories}) > 1:
            raise NotMeasurable("This tokenizer does not give stories of one form equally many tokens.")
        circuits, scores = find_circuits(context, selection)
        return {SCORES: scores, FAITHFULNESS: evaluate_circuits(context, circuits, selection, evaluation)}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        yield from _sizes_and_overlaps(tables[SCORES])
        for target, rows in tables[FAITHFULNESS].groupby("target", sort=False):
            yield from _faithfulness(rows, target)
            yield from _need_of_each_part(rows, target)

    def explanation(self, results: Results, group: str) -> Iterator[str]:
        for target in TARGETS:
            if wording.has_value(rows := results.select("faithfulness", group=group, target=target)):
                yield (
                    f"Where the object comes from a {target}, the heads that path patching finds have a faithfulness "
                    f"of {wording.number(rows)} by themselves: 0 is no head, and 1 the whole model."
                )

    def doubts(self, results: Results, group: str) -> Iterator[str]:
        for target in TARGETS:
            if reason := _out_of_reach(target, results, group):
                yield f"{reason[0].upper()}{reason[1:]}."
                return

    def show(self, results: Results) -> Iterator[Block]:
        groups = results.groups_with("top_k")
        for group, target in itertools.product(groups, TARGETS):
            if reason := _out_of_reach(target, results, group):
                yield Note(f"{group}: {reason}.", warning=True)
        yield _paths_chart(results)
        yield _faithfulness_chart(results, groups)
        beside_ceiling = pd.concat([results.select("ceiling"), results.select("faithfulness")])
        yield Table(
            "Faithfulness beside its ceiling", charts.readable(beside_ceiling, ["group", "target"]), FAITHFULNESS
        )
        if len(minimality := results.per_run("minimality")):
            yield Table(
                "Minimality",
                charts.readable(minimality, ["run", "target", "heads", "head", "of"]),
                "circuit_by_run.csv",
                "The fall in top-2 accuracy, and in the object's log-probability, when one head is taken out.",
                folded=True,
            )


def group_positions(examples: Sequence[BoxExample]) -> dict[str, PositionLists]:
    """Where each group acts."""
    last = last_tokens(examples)
    query = [example.ends(BoxSpan.QUERY_BOX) for example in examples]
    earlier = [example.ends(BoxSpan.EARLIER_BOX_ID) for example in examples]
    return {"A": last, "B": last, "C": query, "D": earlier}


def _target_tokens(context: Context, trials: Trials) -> Int[Tensor, "trial target"]:
    objects = zip(trials.objects["description"], trials.objects["put"], strict=True)
    return object_tokens(boxes_task(context), list(objects))


def find_circuits(context: Context, trials: Trials) -> tuple[dict[str, Circuit], pd.DataFrame]:
    """Each target's circuit, and every head's score as a member of each group."""
    subject = context.subject
    tokens = _target_tokens(context, trials)
    originals = outcomes.through_answer_query(trials.examples["original"])
    counterfactuals = outcomes.through_answer_query(trials.examples["counterfactual"])
    where = group_positions(originals)
    clean = read_out(subject, originals, tokens).log_probability[0]
    to_the_logits = patch_paths(subject, originals, counterfactuals, where["A"], None, tokens)

    circuits: dict[str, Circuit] = {}
    frames = []
    for column, target in enumerate(TARGETS):
        circuit: dict[str, Sequence[Head]] = {}
        for group in GROUPS:
            if group in SENDS_TO:
                receiving_group, site = SENDS_TO[group]
                receivers = Receivers(circuit[receiving_group], site)
                changes = patch_paths(subject, originals, counterfactuals, where[group], receivers, tokens)
            else:
                changes = to_the_logits
            relative = changes / clean.abs().clamp(min=1e-6)
            scores = {
                "difference": changes[:, :, column].mean(dim=1).tolist(),
                "relative": relative[:, :, column].mean(dim=1).tolist(),
            }
            by_head = dict(zip(subject.heads, scores[context.settings.path_score], strict=True))
            circuit[group] = up_to_the_knee(by_head)
            chosen = [head in circuit[group] for head in subject.heads]
            frames.append(pd.DataFrame(subject.heads).assign(target=target, heads=group, **scores, chosen=chosen))
        circuits[target] = circuit
    return circuits, stack(frames)


def evaluate_circuits(
    context: Context, circuits: Mapping[str, Circuit], selection: Trials, evaluation: Trials
) -> pd.DataFrame:
    """How each target fares with only its circuit at work, or a variant. The means are of the selection split."""
    examples = outcomes.through_answer_query(evaluation.examples["original"])
    isolation = Isolation(context.subject, outcomes.through_answer_query(selection.examples["original"]), examples)
    where = group_positions(examples)
    tokens = _target_tokens(context, evaluation)
    frames = []
    for column, (target, other) in enumerate(itertools.permutations(TARGETS)):
        conditions: Conditions = [({"target": target, "kept": "model"}, [])]
        for labels, kept in _variants(context, circuits[target], circuits[other]):
            edits = isolation.of([(heads, where[group]) for group, heads in kept.items()])
            conditions.append(({"target": target, **labels}, edits))
        frames.append(sweep(context, examples, conditions, outcome=partial(_rate, tokens[:, [column]])))
    return stack(frames)


def _variants(context: Context, own: Circuit, other: Circuit) -> Iterator[tuple[dict[str, str], Circuit]]:
    """The circuit and what it is held against, each with the labels of its rows."""
    heads = context.subject.heads
    rng = np.random.default_rng(0)

    def random_heads(count: int) -> list[Head]:
        return [heads[index] for index in rng.permutation(len(heads))[:count]]

    yield {"kept": "circuit"}, own
    yield {"kept": "nothing"}, {}
    yield {"kept": "ceiling"}, dict.fromkeys(GROUPS, heads)
    for _ in range(context.settings.controls):
        yield {"kept": "random"}, {group: random_heads(len(own[group])) for group in GROUPS}
    for group in GROUPS:
        yield {"kept": "without a group", "heads": group}, {**own, group: []}
        yield {"kept": "with the other's group", "heads": group}, {**own, group: other[group]}
        for head in own[group]:
            rest = [each for each in own[group] if each != head]
            yield {"kept": "without a head", "heads": group, "head": str(head)}, {**own, group: rest}


def _rate(
    tokens: Int[Tensor, "trial 1"], context: Context, examples: Sequence[BoxExample], edits: Sequence[Condition]
) -> Iterator[Row]:
    """An outcome for `sweep`. The box holds two objects, so either is right if it is among the two likeliest tokens."""
    readout = read_out(context.subject, examples, tokens, edits)
    for ranks, log_probabilities in zip(readout.rank, readout.log_probability, strict=True):
        yield {
            "trial": range(len(examples)),
            "top_k": (ranks[:, 0] <= len(TARGETS)).numpy(),
            "log_probability": log_probabilities[:, 0].numpy(),
        }


def _sizes_and_overlaps(scores: pd.DataFrame) -> Iterator[Row]:
    def chosen(target: str, group: str) -> set[Head]:
        rows = matching(scores, {"target": target, "heads": group, "chosen": True})
        return set(map(Head, rows["layer"], rows["head"]))

    def late_lead(by_group: Mapping[str, float]) -> float:
        return (by_group["A"] + by_group["B"] - by_group["C"] - by_group["D"]) / 2

    all_heads = scores.groupby(["layer", "head"]).ngroups
    overlaps, by_chance = {}, {}
    for group in GROUPS:
        described, put = chosen("description", group), chosen("put", group)
        overlaps[group] = overlap(described, put)
        by_chance[group] = max(len(described), len(put)) / all_heads
        yield measured("overlap", without_interval(overlaps[group]), heads=group)
        yield measured("size", without_interval(len(described)), target="description", heads=group)
        yield measured("size", without_interval(len(put)), target="put", heads=group)
    for target in TARGETS:
        found = [group for group in GROUPS if chosen(target, group)]
        yield measured("groups", without_interval(len(found)), target=target)
    yield measured("late_overlap_lead", without_interval(late_lead(overlaps)))
    yield measured("lead_over_chance", without_interval(late_lead(overlaps) - late_lead(by_chance)))


def _by_trial(rows: pd.DataFrame, outcome: str = "top_k") -> pd.Series:
    """The random circuits, of which there are several, are averaged."""
    return rows.groupby("trial")[outcome].mean()


def _faithfulness(rows: pd.DataFrame, target: str) -> Iterator[Row]:
    right = {}
    for kept in ("model", "ceiling", "circuit", "random", "nothing"):
        right[kept] = _by_trial(matching(rows, {"kept": kept}))
        yield measured("top_k", proportion(right[kept], right[kept].index), target=target, kept=kept)
    trials = right["model"].index
    yield measured("over_random", paired_change(right["circuit"] - right["random"], trials), target=target)
    lead_of_model = (right["model"] - right["nothing"]).mean()
    for measure, kept in (("faithfulness", "circuit"), ("ceiling", "ceiling")):
        lead = paired_change(right[kept] - right["nothing"], trials)
        yield measured(measure, rescaled(lead, zero=0, one=lead_of_model), target=target)


def _need_of_each_part(rows: pd.DataFrame, target: str) -> Iterator[Row]:
    """What becomes of the circuit when one group is changed, or one head is taken out."""
    circuit = matching(rows, {"kept": "circuit"})
    is_of_one_head = rows["kept"] == "without a head"
    for (kept, group), part in rows[~is_of_one_head].groupby(["kept", "heads"]):
        right = _by_trial(part)
        yield measured("group_top_k", proportion(right, right.index), target=target, kept=kept, heads=group)
        if kept == "without a group":
            fall = _by_trial(circuit) - right
            yield measured("needed", paired_change(fall, fall.index), target=target, heads=group)
    if not is_of_one_head.any():
        return
    for (group, head), part in rows[is_of_one_head].groupby(["heads", "head"]):
        for outcome, interval in (("top_k", paired_change), ("log_probability", bootstrap_mean)):
            fall = _by_trial(circuit, outcome) - _by_trial(part, outcome)
            yield measured("minimality", interval(fall, fall.index), target=target, heads=group, head=head, of=outcome)


def _paths_chart(results: Results) -> Chart:
    runs = [run for run in results.first_runs() if len(results.per_run("size", run=run.name))]
    figure, panels = charts.grid(len(runs) * len(TARGETS), len(GROUPS), height=2.1)
    scores = results.table(SCORES)
    for (run, target), row in zip(itertools.product(runs, TARGETS), panels, strict=True):
        for group, axes in zip(GROUPS, row, strict=True):
            rows = matching(scores, {"run": run.name, "target": target, "heads": group})
            fall = -rows.pivot_table("difference", "layer", "head")
            charts.heatmap(axes, fall, quantity="fall in log-probability", signed=True)
            chosen = rows[rows["chosen"]]
            axes.plot(chosen["head"] - 1, chosen["layer"] - 1, "o", ms=4, color="black", markeredgecolor="white")
            charts.label(axes, f"{run.name}\n{target}, group {group}")
    return Chart(
        "circuit",
        "Path patching (the paper's Figure 3a)",
        "How far the object's log-probability falls when one head's path is patched from a story with other "
        "objects, in a group's first run. Dots mark the heads that are kept: on a blank cell, the best of heads that "
        "all do next to nothing.",
        SCORES,
        figure,
    )


def _faithfulness_chart(results: Results, groups: Sequence[str]) -> Chart:
    figure, panels = charts.grid(len(groups), 3)
    for group, (whole, swapped, shared) in zip(groups, panels, strict=True):
        charts.bars(whole, results.select("top_k", group=group), "kept", "target")
        charts.label(whole, f"{group}\nfaithfulness", "heads kept", "top-2 accuracy")

        rows = results.select("group_top_k", group=group, kept="with the other's group")
        charts.bars(swapped, rows, "heads", "target")
        charts.label(swapped, f"{group}\nwith the other circuit's group", "group of heads", "top-2 accuracy")

        # The number stands under each bar, since an overlap of 0 and an empty group would look the same.
        rows = results.select("overlap", group=group)
        numbers = rows["value"].map("{:.2f}".format).replace("nan", "empty")
        rows = rows.assign(heads=rows["heads"] + ": " + numbers, curve="overlap").fillna({"value": 0})
        charts.bars(shared, rows, "heads", "curve")
        charts.label(shared, f"{group}\nthe two circuits", "group of heads", "overlap coefficient")
    return Chart(
        "circuit_faithfulness",
        "What the circuits keep (the paper's Figures 3b and 3c)",
        "All heads outside a circuit are held at their means, at every token. A faithful circuit is near the "
        "model and above random heads. The ceiling keeps every head at the last token, the query's box and its "
        "earlier mentions. Overlap describes a run, and has no interval.",
        "circuit_summary.csv",
        figure,
    )
