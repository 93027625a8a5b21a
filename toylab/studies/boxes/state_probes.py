"""Is the state built up as the story goes, or gathered at the query? Section 3 and Appendices D to F."""

from collections.abc import Iterator, Sequence

import pandas as pd
import torch
from torch import Tensor

from toylab.methods.readout import last_tokens
from toylab.report import Block, Chart
from toylab.studies import charts
from toylab.studies.boxes import probing
from toylab.studies.boxes.common import boxes_of, nonthinking, over_guessing, stories_of, too_weak
from toylab.studies.boxes.probing import Sample, Target
from toylab.studies.claims import Claim
from toylab.studies.results import Results, Tables, matching
from toylab.studies.study import Context, Row, Study, measured, stack
from toylab.tasks.boxes.task import BoxesTask, BoxExample
from toylab.tasks.boxes.world import Contents, Story

PRIOR = {"local": 0, "prior 1": 1, "prior 2": 2, "prior 3": 3}
"""How many of the queried box's operations before its final state."""
SHOWN = ("local", "global", "mention", "after an operation", "in the trace")
MAIN = dict.fromkeys((*PRIOR, *SHOWN), "non_trivial") | {"mention": "all"}


def _holding(task: BoxesTask, rows: Sequence[Contents]) -> Tensor:
    return torch.tensor([[name in held for name in task.nouns] for held in map(set, rows)]).view(-1, len(task.nouns))


def _target(labels: Tensor, classes: int, mentioned: Tensor, labelled: Tensor | None = None) -> Target:
    masks = {"non_trivial": mentioned, "all": torch.ones_like(mentioned)}
    return Target(labels.to(torch.int8), classes, masks, labelled)


def at_the_query(task: BoxesTask, examples: Sequence[BoxExample], correct: Sequence[bool]) -> Sample:
    stories, cued = [example.story for example in examples], list(map(task.cued, examples))
    mentioned, histories = _holding(task, [story.mentioned for story in stories]), [s.history() for s in stories]
    places = [{name: box + 1 for box, held in story.states[-1].items() for name in held} for story in stories]
    where = torch.tensor([[place.get(name, 0) for name in task.nouns] for place in places])
    targets = {"global": _target(where, task.boxes + 1, mentioned), "mention": _target(mentioned, 2, mentioned)}
    for name, back in PRIOR.items():
        held = _holding(task, [history[-1 - back] if back < len(history) else () for history in histories])
        targets[name] = _target(held, 2, mentioned, torch.tensor([back < len(history) for history in histories]))
    keys = pd.DataFrame({"block": [e.group for e in examples], "operations": [len(h) - 1 for h in histories]})
    return Sample(cued, last_tokens(cued), keys.assign(correct=correct), targets)


def after_operations(task: BoxesTask, examples: Sequence[BoxExample]) -> Sample:
    """Appendix E: at each box that an operation names, what that box then holds."""
    positions, blocks, held, mentioned = [], [], [], []
    for example in examples:
        story, where = example.story, []
        for end, (index, box) in zip(example.ends("box_id"), story.box_mentions(), strict=True):
            if story.phrases[index].kind != "description":
                where.append(end)
                blocks.append(example.group)
                held.append(story.states[index][box])
                mentioned.append(Story(story.phrases[: index + 1], box).mentioned)
        positions.append(where)
    target = _target(_holding(task, held), 2, _holding(task, mentioned).bool())
    prompts = [example.prompt() for example in examples]
    return Sample(prompts, positions, pd.DataFrame({"block": blocks}), {"after an operation": target})


def in_the_trace(task: BoxesTask, examples: Sequence[BoxExample]) -> Sample:
    """Before the gold trace restates the box after an operation, what it is about to say."""
    steps = [(example, held) for example in examples for held in example.story.history()[1:]]
    mentioned = _holding(task, [example.story.mentioned for example, _ in steps]).bool()
    target = _target(_holding(task, [held for _, held in steps]), 2, mentioned)
    keys = pd.DataFrame({"block": [example.group for example, _ in steps]})
    return Sample(examples, [example.ends("step_query")[1:] for example in examples], keys, {"in the trace": target})


class StateProbes(Study):
    name = "state_probes"
    title = "Probes of the state"
    teacher_forced = True
    claims = (
        Claim(
            "The last token holds the queried box's state",
            "non-trivial accuracy 0.89",
            nonthinking("gain", target="local"),
            above=0,
            unless=too_weak,
        ),
        Claim(
            "It does not hold the state of all boxes",
            "under 0.3",
            nonthinking("chosen", target="global", metric="non_trivial", readout="probe"),
            below=0.5,
            unless=too_weak,
        ),
        Claim(
            "An operation's box does not hold that box's state",
            "F1 0.18 (recall 29%, precision 13%)",
            nonthinking("chosen", target="after an operation", metric="F1", readout="probe"),
            below=0.5,
            unless=too_weak,
        ),
        Claim(
            "No layer holds the prior state better than the final one",
            "Figure 2",
            nonthinking("prior_lead"),
            below=0.05,
            unless=too_weak,
        ),
    )

    def measure(self, context: Context) -> Tables:
        probing.check_worlds(context)
        task, selection, evaluation = boxes_of(context), *(stories_of(context, s) for s in ("selection", "evaluation"))
        outputs = context.subject.generate([example.prompt() for example in evaluation], task.decoding)
        correct = [task.score(example, output).correct for example, output in zip(evaluation, outputs, strict=True)]
        known = at_the_query(task, selection, [True] * len(selection))
        frames = [probing.probe(context, known, at_the_query(task, evaluation, correct))]
        if not context.brief:
            with context.attempt("The state after each operation"):
                frames.append(
                    probing.probe(context, after_operations(task, selection), after_operations(task, evaluation))
                )
        if context.has("step_query") and not context.brief:
            with context.attempt("The state in the trace"):
                frames.append(probing.probe(context, in_the_trace(task, selection), in_the_trace(task, evaluation)))
        return {"state_probes.csv": stack(frames), "state_probes_competence.csv": probing.tested_competence(context)}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        table = tables["state_probes.csv"]
        yield from probing.estimates(table, MAIN)
        yield over_guessing(tables.get("state_probes_competence.csv"))
        solved = matching(table, {"split": "evaluation", "readout": "probe", "correct": True})
        solved = solved[solved["target"].isin(PRIOR)]
        for (operations, target, layer), rows in solved.groupby(["operations", "target", "layer"]):
            if operations < len(PRIOR):
                estimate = probing.accuracy(rows, "non_trivial")
                yield measured("prior", estimate, operations=operations, target=target, layer=layer)
        if len(prior := table[table["target"] == "prior 1"]):
            layer = probing.chosen_layer(prior)
            changed = solved[(solved["layer"] == layer) & (solved["operations"] > 0)]
            before, final = (changed[changed["target"] == target] for target in ("prior 1", "local"))
            yield measured("prior_lead", probing.lead(before, final, "non_trivial"), detail=f"L{layer}")

    def show(self, results: Results) -> Iterator[Block]:
        groups, shown = results.groups_with("by_layer"), [t for t in SHOWN if len(results.select("by_layer", target=t))]
        figure, panels = charts.grid(len(shown), len(groups), height=2.3)
        for target, row in zip(shown, panels, strict=True):
            for group, axes in zip(groups, row, strict=True):
                probing.draw_by_layer(axes, results, group, target, MAIN[target], [MAIN[target], "precision", "recall"])
        yield Chart(
            "state_probes",
            "What can be read off the stream (the paper's Figure 1 and Appendix E)",
            "The first three are read at the prompt's last token, before any trace. Non-trivial accuracy counts only "
            "the objects that the story names, and is not balanced: hold it against the dashed baselines.",
            "state_probes_summary.csv",
            figure,
        )
        yield from probing.summary_tables(results, "state_probes_summary.csv")
        figure, panels = charts.grid(len(groups), len(PRIOR) - 1, height=2.4)
        for group, row in zip(groups, panels, strict=True):
            for operations, axes in enumerate(row, start=1):
                charts.lines(axes, results.select("prior", group=group, operations=operations), "layer", "target")
                charts.label(axes, f"{operations} on the box: {group}", "layer", "non-trivial accuracy")
        yield Chart(
            "state_probes_prior",
            "Prior states at the last token (the paper's Figure 2)",
            "For stories that the model gets right, by the number of operations on the queried box. If layers applied "
            "the operations in turn, earlier states would peak in earlier layers than the final, local one.",
            "state_probes_summary.csv",
            figure,
        )
