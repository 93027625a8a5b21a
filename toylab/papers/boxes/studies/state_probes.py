"""Is the state built up as the story goes, or gathered at the query? Section 3 and Appendices D to F."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

import pandas as pd
import torch
from torch import Tensor

from toylab.methods.intervals import NO_DATA, Estimate
from toylab.methods.readout import last_tokens
from toylab.papers.boxes.studies import probe_banks
from toylab.papers.boxes.studies.common import (
    COMPETENT,
    OVER_GUESSING,
    answered,
    boxes_of,
    nonthinking,
    noted_competence,
    over_guessing,
    rescaled,
    stories_of,
)
from toylab.papers.boxes.studies.probe_banks import Sample, Target
from toylab.papers.boxes.task.example import BoxExample, BoxSpan
from toylab.papers.boxes.task.task import BoxesTask
from toylab.papers.boxes.task.world import Contents, Story
from toylab.study import (
    Block,
    Chart,
    Claim,
    Context,
    Results,
    Row,
    Rule,
    Study,
    Tables,
    charts,
    matching,
    measured,
    stack,
    wording,
)
from toylab.tasks.spans import Span

PRIOR = {"local": 0, "prior 1": 1, "prior 2": 2, "prior 3": 3}
"""How many of the queried box's operations before its final state."""
AT_OPERATION = "after an operation"
SHOWN = {
    "local": "the queried box",
    "global": "all boxes",
    "mention": "objects mentioned",
    AT_OPERATION: "a box at its operation",
    "in the trace": "the trace's next step",
}
MAIN = dict.fromkeys((*PRIOR, *SHOWN), "non_trivial") | {"mention": "all"}


def _holding(task: BoxesTask, rows: Sequence[Contents]) -> Tensor:
    return torch.tensor([[name in held for name in task.nouns] for held in map(set, rows)]).view(-1, len(task.nouns))


def _target(labels: Tensor, classes: int, mentioned: Tensor) -> Target:
    masks = {"non_trivial": mentioned, "all": torch.ones_like(mentioned)}
    return Target(labels.to(torch.int8), classes, masks)


def _global_target(task: BoxesTask, stories: Sequence[Story], mentioned: Tensor) -> Target:
    """Each object's box, counted from 1. The mask `elsewhere` is what the queried box's state does not give away."""
    places = [{name: box + 1 for box, held in story.states[-1].items() for name in held} for story in stories]
    where = torch.tensor([[place.get(name, 0) for name in task.nouns] for place in places])
    queried = torch.tensor([story.query + 1 for story in stories])
    target = _target(where, task.boxes + 1, mentioned)
    return replace(target, masks={**target.masks, "elsewhere": (where > 0) & (where != queried[:, None])})


def at_the_query(task: BoxesTask, examples: Sequence[BoxExample], correct: Sequence[bool]) -> Sample:
    stories = [example.story for example in examples]
    histories = [story.history() for story in stories]
    mentioned = _holding(task, [story.mentioned for story in stories])
    targets = {"global": _global_target(task, stories, mentioned), "mention": _target(mentioned, 2, mentioned)}
    for name, back in PRIOR.items():
        held = _holding(task, [history[-1 - back] if back < len(history) else () for history in histories])
        labelled = torch.tensor([back < len(history) for history in histories])
        targets[name] = replace(_target(held, 2, mentioned), labelled=labelled, balanced="non_trivial")
    keys = pd.DataFrame({"block": [e.group for e in examples], "operations": [len(h) - 1 for h in histories]})
    cued = list(map(task.cued, examples))
    return Sample(cued, last_tokens(cued), keys.assign(correct=correct), targets)


def after_operations(task: BoxesTask, examples: Sequence[BoxExample]) -> Sample:
    """Appendix E: at each box that an operation names, what that box then holds."""
    positions, blocks, held, mentioned = [], [], [], []
    for example in examples:
        story, where = example.story, []
        for end, (index, box) in zip(example.ends(BoxSpan.BOX_ID), story.box_mentions(), strict=True):
            if story.phrases[index].kind != "description":
                where.append(end)
                blocks.append(example.group)
                held.append(story.states[index][box])
                mentioned.append(Story(story.phrases[: index + 1], box).mentioned)
        positions.append(where)
    target = _target(_holding(task, held), 2, _holding(task, mentioned).bool())
    return Sample(list(map(task.cued, examples)), positions, pd.DataFrame({"block": blocks}), {AT_OPERATION: target})


def in_the_trace(task: BoxesTask, examples: Sequence[BoxExample]) -> Sample:
    """Before the gold trace restates the box after an operation, what it is about to say."""
    steps = [(example, held) for example in examples for held in example.story.history()[1:]]
    mentioned = _holding(task, [example.story.mentioned for example, _ in steps]).bool()
    target = _target(_holding(task, [held for _, held in steps]), 2, mentioned)
    keys = pd.DataFrame({"block": [example.group for example, _ in steps]})
    return Sample(examples, [example.ends(Span.ITEM_QUERY)[1:] for example in examples], keys, {"in the trace": target})


LOCAL = Claim(
    "The last token holds the queried box's state",
    nonthinking("gain", target="local"),
    paper="non-trivial accuracy 0.89",
    above=0,
    needs=(COMPETENT,),
)
READABLE = Rule(
    "The same probes read the queried box's state at the last token",
    nonthinking("chosen", target="local", metric="F1", readout="probe"),
    above=0.5,
)
"""The positive control of each claim that a state is not there."""


class StateProbes(Study):
    name = "state_probes"
    title = "Probes of the state"
    teacher_forced = True
    measures: ClassVar = (
        probe_banks.MEASURES
        | OVER_GUESSING
        | {
            "elsewhere": "accuracy on the boxes of objects outside the queried one, from 0 at chance to 1",
            "prior": "non-trivial accuracy in stories that the model gets right",
            "prior_lead": "the greatest lead in balanced accuracy of the state one operation back over the final one",
        }
    )
    claims = (
        LOCAL,
        Claim(
            "It does not hold the state of all boxes",
            nonthinking("elsewhere"),
            paper="under 0.3",
            below=0.5,
            needs=(COMPETENT, READABLE),
        ),
        Claim(
            "An operation's box does not hold that box's state",
            nonthinking("chosen", target=AT_OPERATION, metric="F1", readout="probe"),
            paper="F1 0.18 (recall 29%, precision 13%)",
            below=0.5,
            needs=(COMPETENT, READABLE),
        ),
        Claim(
            "No layer holds the prior state better than the final one",
            nonthinking("prior_lead"),
            paper="Figure 2",
            below=0.05,
            needs=(COMPETENT, READABLE),
        ),
    )

    def check(self, context: Context) -> None:
        super().check(context)
        probe_banks.check_blocks(context)

    def measure(self, context: Context) -> Tables:
        task = boxes_of(context)
        selection, evaluation = stories_of(context, "selection"), stories_of(context, "evaluation")
        outputs, first_tokens = answered(context, evaluation)
        correct = [task.score(example, output).correct for example, output in zip(evaluation, outputs, strict=True)]
        known = _in_the_prompt(context, selection, [True] * len(selection))
        tested = _in_the_prompt(context, evaluation, correct)
        frames = [probe_banks.probe(context, known[0], tested[0])]
        if not context.brief:
            with context.attempt("The state after each operation"):
                frames.append(probe_banks.probe(context, known[1], tested[1]))
        if context.has(Span.ITEM_QUERY) and not context.brief:
            with context.attempt("The state in the trace"):
                frames.append(probe_banks.probe(context, in_the_trace(task, selection), in_the_trace(task, evaluation)))
        competence = noted_competence(context, first_tokens[["block", "first_token", "guess"]])
        return {"state_probes.csv": stack(frames).assign(boxes=task.boxes), "state_probes_competence.csv": competence}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        table = tables["state_probes.csv"]
        yield from probe_banks.estimates(table, MAIN)
        yield over_guessing(tables.get("state_probes_competence.csv"))
        probed = matching(table, {"readout": "probe", "correct": True})
        tested = probed[(probed["split"] == "evaluation") & probed["target"].isin(PRIOR)]
        for (operations, target, layer), rows in tested.groupby(["operations", "target", "layer"]):
            if operations < len(PRIOR):
                estimate = probe_banks.accuracy(rows, "non_trivial")
                yield measured("prior", estimate, operations=operations, target=target, layer=layer)
        if len(everywhere := matching(table, {"target": "global", "readout": "probe"})):
            yield _elsewhere(everywhere)
        if len(changed := probed[probed["operations"] > 0]):
            yield _prior_lead(changed)

    def findings(self, results: Results, group: str) -> Iterator[str]:
        def f1(target: str, readout: str = "probe") -> pd.DataFrame:
            return results.select("chosen", group=group, target=target, metric="F1", readout=readout)

        if wording.has_value(f1("local")) and wording.has_value(f1("global")):
            layer = wording.detail(results, "chosen", group=group, target="local", metric="F1", readout="probe")
            yield (
                f"At the prompt's last token, probes read what the queried box holds best after {layer}, with an F1 of "
                f"{wording.number(f1('local'))}; a bag of tokens gives {wording.number(f1('local', 'bag of tokens'))}. "
                f"For what every box holds, their F1 is {wording.number(f1('global'))}."
            )

    def show(self, results: Results) -> Iterator[Block]:
        groups = results.groups_with("by_layer")
        shown = [target for target in SHOWN if len(results.select("by_layer", target=target))]
        figure, panels = charts.grid(len(groups), len(shown), height=2.5)
        for group, row in zip(groups, panels, strict=True):
            for target, axes in zip(shown, row, strict=True):
                curves = {MAIN[target]: "accuracy", "precision": "precision", "recall": "recall"}
                probe_banks.draw_by_layer(axes, results, group, target, curves)
                charts.label(axes, f"{group}\n{SHOWN[target]}", "layer", "score of the probes")
        yield Chart(
            "state_probes",
            "What can be read off the stream (the paper's Figure 1 and Appendix E)",
            "The first three are read at the prompt's last token, before any trace. But for mentions, accuracy counts "
            "only the objects that the story names. It is not balanced: hold it against the baselines' accuracy.",
            "state_probes_summary.csv",
            figure,
        )
        yield from probe_banks.summary_tables(results, "state_probes_summary.csv")
        # A panel needs enough worlds for an interval.
        counts = [n for n in range(1, len(PRIOR)) if results.select("prior", operations=n)["low"].notna().any()]
        if not counts:
            return
        figure, panels = charts.grid(len(groups), len(counts), height=2.4)
        for group, row in zip(groups, panels, strict=True):
            for count, axes in zip(counts, row, strict=True):
                rows = results.select("prior", group=group, operations=count)
                names = [f"{PRIOR[target]} back" if PRIOR[target] else "final state" for target in rows["target"]]
                charts.lines(axes, rows.assign(curve=names), "layer", "curve")
                charts.label(axes, f"{group}\noperations on the box: {count}", "layer", "non-trivial accuracy")
        yield Chart(
            "state_probes_prior",
            "Prior states at the last token (the paper's Figure 2)",
            "The queried box, so many of its operations back, in stories that the model gets right. If layers applied "
            "the operations in turn, earlier states would peak in earlier layers than the final one.",
            "state_probes_summary.csv",
            figure,
        )


def _in_the_prompt(context: Context, examples: Sequence[BoxExample], correct: Sequence[bool]) -> list[Sample]:
    """The samples at the query and at the operations."""
    task = boxes_of(context)
    return probe_banks.read_together(context, [at_the_query(task, examples, correct), after_operations(task, examples)])


def _elsewhere(rows: pd.DataFrame) -> Row:
    """Knowing the queried box alone leaves a guess among the others. With few boxes, that is often right."""
    layer = probe_banks.chosen_layer(rows, lambda part: probe_banks.accuracy(part, "elsewhere").value)
    estimate = probe_banks.accuracy(matching(rows, {"split": "evaluation", "layer": layer}), "elsewhere")
    others = rows["boxes"].iloc[0] - 1
    if others < 2:
        return measured("elsewhere", NO_DATA, detail="with two boxes, one box's state gives away the other's")
    return measured("elsewhere", rescaled(estimate, 1 / others, 1), detail=f"L{layer}")


def _prior_lead(rows: pd.DataFrame) -> Row:
    """In the layer where the lead is greatest: that of the best prior state may be a later one, which has both."""

    def lead(part: pd.DataFrame) -> Estimate:
        return probe_banks.balanced(part[part["target"] == "prior 1"], minus=part[part["target"] == "local"])

    layer = probe_banks.chosen_layer(rows, lambda part: lead(part).value)
    tested = matching(rows, {"split": "evaluation", "layer": layer})
    detail = f"L{layer}" if len(tested) else "the model gets no test story right in which the queried box changes"
    return measured("prior_lead", lead(tested), detail=detail)
