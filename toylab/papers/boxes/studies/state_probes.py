"""Is the state built up as the story goes, or gathered at the query? Section 3 and Appendices D to F.

There is a probe for each object. At the prompt's last token they look for what the queried box holds (`local`) and
held (`prior N`), for every object's box (`global`), and for which objects were named (`mention`). At each operation,
and at each step of a trace, they look for what the box then holds.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

import pandas as pd
import torch
from jaxtyping import Bool
from torch import Tensor

from toylab.methods import last_tokens
from toylab.methods.intervals import NO_DATA, Estimate, pooled_share
from toylab.papers.boxes.methods import probe_scores
from toylab.papers.boxes.methods.answers import boxes_task, generate_and_rate, stories_of
from toylab.papers.boxes.methods.baselines import COMPETENT, OVER_GUESSING, note_weakness, over_guessing, rescaled
from toylab.papers.boxes.methods.probing import Probing, Sample, Target, check_blocks, one_layer, probe
from toylab.papers.boxes.task.example import BoxExample, BoxSpan
from toylab.papers.boxes.task.task import BoxesTask
from toylab.papers.boxes.task.world import Contents, Story
from toylab.study import (
    Block,
    Chart,
    Claim,
    Context,
    Measure,
    Quantity,
    Results,
    Row,
    Rule,
    StatesKept,
    Study,
    Tables,
    estimates,
    facets,
    matching,
    measured,
    stack,
    wording,
)
from toylab.tasks import SPLITS, Span

COUNTS = "state_probes.csv"
COMPETENCE = "state_probes_competence.csv"
SUMMARY = "state_probes_summary.csv"
OPERATIONS_BACK = {"local": 0, "prior 1": 1, "prior 2": 2, "prior 3": 3}
"""The targets that are the queried box's state, so many of its operations before the final one."""
AT_OPERATION = "after an operation"
IN_TRACE = "in the trace"
PANELS = {
    "local": "the queried box",
    "global": "all boxes",
    "mention": "objects mentioned",
    AT_OPERATION: "a box at its operation",
    IN_TRACE: "the trace's next step",
}
MAIN_MASKS = dict.fromkeys([*OPERATIONS_BACK, *PANELS], "non_trivial") | {"mention": "all"}
"""The paper's non-trivial accuracy counts only the objects that the story names."""

READABLE = Rule(
    "The same probes read the queried box's state at the last token",
    Quantity("chosen", target="local", metric="F1", readout="probe"),
    above=0.5,
)
"""The positive control of each claim that a state is not there."""


class StateProbes(Study):
    name = "state_probes"
    title = "Probes of the state"
    teacher_forced = True
    measures: ClassVar = {
        **probe_scores.MEASURES,
        **OVER_GUESSING,
        "elsewhere": "accuracy on the boxes of objects outside the queried one, from 0 at chance to 1",
        "prior": Measure(
            "non-trivial accuracy in stories that the model gets right", by=["target", "layer", "operations"]
        ),
        "prior_lead": "the greatest lead in balanced accuracy of the state one operation back over the final one",
    }
    claims = (
        Claim(
            "The last token holds the queried box's state",
            Quantity("gain", target="local"),
            above=0,
            needs=(COMPETENT,),
            mode="nonthinking",
            id="local_state",
            phrase="how much better probes read the queried box than the better baseline does",
            main=True,
            paper="non-trivial accuracy 0.89",
        ),
        Claim(
            "It does not hold the state of all boxes",
            "elsewhere",
            below=0.5,
            needs=(COMPETENT, READABLE),
            mode="nonthinking",
            id="no_global_state",
            phrase="how well probes place the objects of other boxes, from 0 (chance) to 1",
            main=True,
            paper="under 0.3",
        ),
        Claim(
            "An operation's box does not hold that box's state",
            Quantity("chosen", target=AT_OPERATION, metric="F1", readout="probe"),
            below=0.5,
            needs=(COMPETENT, READABLE),
            mode="nonthinking",
            id="no_state_at_operation",
            phrase="how well probes read a box's contents at its operation (F1)",
            paper="F1 0.18 (recall 29%, precision 13%)",
        ),
        Claim(
            "No layer holds the prior state better than the final one",
            "prior_lead",
            below=0.05,
            needs=(COMPETENT, READABLE),
            mode="nonthinking",
            id="no_prior_state",
            phrase="how much better any layer holds the state before the last operation than after it",
            main=True,
            paper="Figure 2",
        ),
    )

    def check(self, context: Context) -> None:
        super().check(context)
        check_blocks(context)

    def states_kept(self, context: Context, layers: int) -> StatesKept:
        stories = [example.story for split in SPLITS for example in stories_of(context, split)]
        kinds = [story.phrases[phrase].kind for story in stories for phrase, _ in story.box_mentions()]
        return one_layer(len(stories) + len(kinds) - kinds.count("description"))

    def measure(self, context: Context) -> Tables:
        task = boxes_task(context)
        selection = stories_of(context, "selection")
        evaluation = stories_of(context, "evaluation")
        outputs, first_tokens = generate_and_rate(context, evaluation)
        correct = [task.score(example, output).correct for example, output in zip(evaluation, outputs, strict=True)]

        # The selection split is not generated from, so all its stories count as solved.
        of_selection = at_the_query(task, selection, [True] * len(selection))
        in_prompt = [Probing(of_selection, at_the_query(task, evaluation, correct))]
        if not context.brief:
            with context.attempt("The state after each operation"):
                in_prompt.append(Probing(after_operations(task, selection), after_operations(task, evaluation)))
        frames = [probe(context, in_prompt)]
        if context.has(Span.ITEM_QUERY) and not context.brief:
            with context.attempt("The state in the trace"):
                in_trace = Probing(in_the_trace(task, selection), in_the_trace(task, evaluation))
                frames.append(probe(context, [in_trace]))

        competence = first_tokens[["block", "first_token", "guess"]]
        note_weakness(context, competence)
        return {COUNTS: stack(frames).assign(boxes=task.boxes), COMPETENCE: competence}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        table = tables[COUNTS]
        yield from probe_scores.estimate(table, MAIN_MASKS)
        yield over_guessing(tables.get(COMPETENCE))

        solved = matching(table, {"readout": "probe", "correct": True})
        tested = matching(solved, {"split": "evaluation"})
        tested = tested[tested["target"].isin(OPERATIONS_BACK) & (tested["operations"] < len(OPERATIONS_BACK))]
        prior = {"prior": ("non_trivial_right", "non_trivial_cells")}
        yield from estimates(tested, prior, pooled_share, by=["operations", "target", "layer"], sort=True)
        if len(of_all_boxes := matching(table, {"target": "global", "readout": "probe"})):
            yield _elsewhere(of_all_boxes)
        if len(changed := solved[solved["operations"] > 0]):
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
        curves = []
        for target, panel in PANELS.items():
            metrics = {MAIN_MASKS[target]: "accuracy", "precision": "precision", "recall": "recall"}
            curves.append(probe_scores.curves_by_layer(results, target, metrics).assign(panel=panel))
        yield Chart(
            "state_probes",
            "What can be read off the stream (the paper's Figure 1 and Appendix E)",
            "The first three are read at the prompt's last token, before any trace. But for mentions, accuracy counts "
            "only the objects that the story names. It is not balanced: hold it against the baselines' accuracy.",
            SUMMARY,
            facets(stack(curves), "by_layer", x="layer", hue="curve", col="panel", share=True, ylabel="probes' score"),
        )
        yield from probe_scores.summary_tables(results, SUMMARY)

        prior = results.select("prior")
        if prior.empty:
            return
        # A panel needs a prior state, and enough worlds for an interval.
        with_interval = prior.loc[prior["low"].notna() & (prior["operations"] > 0), "operations"]
        prior = prior[prior["operations"].isin(with_interval)]
        if prior.empty:
            return
        names = {target: f"{back} back" if back else "final state" for target, back in OPERATIONS_BACK.items()}
        prior = prior.assign(state=prior["target"].map(names))
        yield Chart(
            "state_probes_prior",
            "Prior states at the last token (the paper's Figure 2)",
            "The queried box, so many of its operations back, in stories that the model gets right. If layers applied "
            "the operations in turn, earlier states would peak in earlier layers than the final one.",
            SUMMARY,
            facets(prior, "prior", x="layer", hue="state", col="operations", share=True, ylabel="non-trivial accuracy"),
        )


def at_the_query(task: BoxesTask, examples: Sequence[BoxExample], correct: Sequence[bool]) -> Sample:
    """The prompt's last token. `correct` says which stories the model gets right."""
    stories = [example.story for example in examples]
    histories = [story.history() for story in stories]
    mentioned = _multi_hot(task, [story.mentioned for story in stories])
    targets = {"global": _global_target(task, stories, mentioned), "mention": _target(mentioned, 2, mentioned)}
    for name, back in OPERATIONS_BACK.items():
        held = _multi_hot(task, [history[-1 - back] if back < len(history) else () for history in histories])
        goes_so_far_back = torch.tensor([back < len(history) for history in histories])
        targets[name] = replace(_target(held, 2, mentioned), labelled=goes_so_far_back, balanced="non_trivial")
    blocks = [example.group for example in examples]
    operations = [len(history) - 1 for history in histories]
    keys = pd.DataFrame({"block": blocks, "operations": operations, "correct": correct})
    cued = [task.cued(example) for example in examples]
    return Sample(cued, last_tokens(cued), keys, targets)


def after_operations(task: BoxesTask, examples: Sequence[BoxExample]) -> Sample:
    """Appendix E: at each box that an operation names, what that box then holds."""
    positions, blocks, held, mentioned = [], [], [], []
    for example in examples:
        story = example.story
        where = []
        for position, (phrase, box) in zip(example.ends(BoxSpan.BOX_ID), story.box_mentions(), strict=True):
            if story.phrases[phrase].kind != "description":
                where.append(position)
                blocks.append(example.group)
                held.append(story.states[phrase][box])
                mentioned.append(Story(story.phrases[: phrase + 1], box).mentioned)
        positions.append(where)
    target = _target(_multi_hot(task, held), 2, _multi_hot(task, mentioned))
    cued = [task.cued(example) for example in examples]
    return Sample(cued, positions, pd.DataFrame({"block": blocks}), {AT_OPERATION: target})


def in_the_trace(task: BoxesTask, examples: Sequence[BoxExample]) -> Sample:
    """Before the gold trace restates the box after an operation, what it is about to say."""
    blocks, held, mentioned = [], [], []
    for example in examples:
        for contents in example.story.history()[1:]:
            blocks.append(example.group)
            held.append(contents)
            mentioned.append(example.story.mentioned)
    target = _target(_multi_hot(task, held), 2, _multi_hot(task, mentioned))
    positions = [example.ends(Span.ITEM_QUERY)[1:] for example in examples]
    return Sample(examples, positions, pd.DataFrame({"block": blocks}), {IN_TRACE: target})


def _multi_hot(task: BoxesTask, rows: Sequence[Contents]) -> Bool[Tensor, "row object"]:
    has_object = [[name in objects for name in task.nouns] for objects in map(set, rows)]
    return torch.tensor(has_object, dtype=torch.bool).view(-1, len(task.nouns))


def _target(labels: Tensor, classes: int, mentioned: Bool[Tensor, "row object"]) -> Target:
    masks = {"non_trivial": mentioned, "all": torch.ones_like(mentioned)}
    return Target(labels.to(torch.int8), classes, masks)


def _global_target(task: BoxesTask, stories: Sequence[Story], mentioned: Bool[Tensor, "row object"]) -> Target:
    """Each object's box, counted from 1. The mask `elsewhere` is what the queried box's state does not give away."""
    rows = []
    for story in stories:
        box_of = {name: box + 1 for box, held in story.states[-1].items() for name in held}
        rows.append([box_of.get(name, 0) for name in task.nouns])
    boxes = torch.tensor(rows)
    queried = torch.tensor([story.query + 1 for story in stories])
    elsewhere = (boxes > 0) & (boxes != queried[:, None])
    target = _target(boxes, task.boxes + 1, mentioned)
    return replace(target, masks={**target.masks, "elsewhere": elsewhere})


def _elsewhere(rows: pd.DataFrame) -> Row:
    """Knowing the queried box alone leaves a guess among the others. With few boxes, that is often right."""
    other_boxes = rows["boxes"].iloc[0] - 1
    if other_boxes < 2:
        return measured("elsewhere", NO_DATA, detail="with two boxes, one box's state gives away the other's")
    layer = probe_scores.chosen_layer(rows, lambda part: probe_scores.accuracy(part, "elsewhere").value)
    accuracy = probe_scores.accuracy(matching(rows, {"split": "evaluation", "layer": layer}), "elsewhere")
    return measured("elsewhere", rescaled(accuracy, zero=1 / other_boxes, one=1), detail=f"L{layer}")


def _prior_lead(rows: pd.DataFrame) -> Row:
    """In the layer where the lead is greatest: that of the best prior state may be a later one, which has both."""

    def lead(part: pd.DataFrame) -> Estimate:
        prior, final = matching(part, {"target": "prior 1"}), matching(part, {"target": "local"})
        return probe_scores.balanced_accuracy(prior, minus=final)

    layer = probe_scores.chosen_layer(rows, lambda part: lead(part).value)
    tested = matching(rows, {"split": "evaluation", "layer": layer})
    detail = f"L{layer}" if len(tested) else "the model gets no test story right in which the queried box changes"
    return measured("prior_lead", lead(tested), detail=detail)
