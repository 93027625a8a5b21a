"""Is the next needle read from the prompt, and the answer from the trace? Claims on the common `sources` study.

Appendix G blocks a toy model's trace with its tags, which mostly breaks the format. So that trace is also edited:

1. Drop its last item, or write that twice. The format is whole, and the trace and the prompt now disagree.
2. Resize the passage, so that the answer query stays where it was.
3. See whether the answer goes with the trace. The control has the resized passage and the true trace.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import pandas as pd

from toylab.methods.intervals import proportion
from toylab.papers.counting.methods.findings import thinking
from toylab.papers.counting.task.task import CountingTask
from toylab.studies.sources import NEEDLES, ROWS, TAGGED, TRACE, Sources
from toylab.study import (
    Block,
    Claim,
    Context,
    Measure,
    NotMeasurable,
    Results,
    Row,
    Rule,
    Table,
    Tables,
    charts,
    estimates,
    matching,
    outcomes,
    stack,
    sweep,
    wording,
)
from toylab.tasks import Span

EDITED = "sources_edited.csv"
BLOCKED = {NEEDLES: "the prompt's needles", TRACE: "the trace"}


def _is_read(text: str, assay: str, source: str, *, id: str, paper: str) -> Claim:
    """The claim that blocking a source harms an assay, and not merely its format."""
    turns_wrong = Rule("Well-formed outputs turn wrong", thinking("wrong_effect", assay=assay, source=source), above=0)
    effect = thinking("effect", assay=assay, source=source)
    phrase = f"accuracy lost by blocking {BLOCKED[source]}, beyond blocking other text"
    return Claim(text, effect, above=0, beyond=[turns_wrong], id=id, paper=paper, phrase=phrase, main=assay == "answer")


def _when_blocked(results: Results, group: str) -> str:
    def share(measure: str, source: str) -> str:
        return wording.percent(results.select(measure, group=group, assay="answer", source=source, role="blocked"))

    if not wording.has_value(results.select("accuracy", group=group, assay="answer")):
        return ""
    return (
        f"with the trace blocked, {share('accuracy', TAGGED)} are right and {share('invalid', TAGGED)} invalid, and "
        f"with its tags spared, {share('accuracy', TRACE)} are right"
    )


NEXT_FROM_PROMPT = _is_read(
    "The next needle is read from the prompt", "next needle", NEEDLES, id="next_from_prompt", paper="96% falls to 21%"
)
NEXT_FROM_TRACE = _is_read(
    "The next needle depends on the trace", "next needle", TRACE, id="next_from_trace", paper="96% falls to 79%"
)
ANSWER_FROM_TRACE = _is_read(
    "The answer is read from the trace", "answer", TRACE, id="answer_from_trace", paper="97% falls to 1%"
)
ANSWER_FOLLOWS_TRACE = replace(
    ANSWER_FROM_TRACE,
    measure=thinking("edit_effect"),
    above=0.5,
    beyond=[],
    caveat=_when_blocked,
    phrase="how much more often the answer is one more or less, once the trace is given an item more or less",
    paper="with the trace blocked, 95% falls to 59%",
)
ANSWER_NOT_FROM_PROMPT = Claim(
    "The answer does not need the prompt's needles",
    thinking("effect", assay="answer", source=NEEDLES),
    below=0.05,
    beyond=[Rule("Accuracy stays as it was", thinking("loss", assay="answer", source=NEEDLES), below=0.05)],
    needs=[replace(NEXT_FROM_PROMPT.rule, text="Blocking the needles harms the next needle")],
    id="answer_not_from_prompt",
    phrase="accuracy lost by blocking the prompt's needles, beyond blocking other text",
    paper="95% stays 95%",
)


class ToySources(Sources):
    tasks = ("counting",)
    claims = (NEXT_FROM_PROMPT, NEXT_FROM_TRACE, ANSWER_FOLLOWS_TRACE, ANSWER_NOT_FROM_PROMPT)
    in_paper: ClassVar = {"sources": "Figures 39 and 40B"}
    measures: ClassVar = {
        **Sources.measures,
        "follows_edit": Measure("how often the answer is the edited trace's number of items", by=["role"]),
        "edit_effect": "how often the answer is the edited trace's number of items, with that trace minus the true one",
    }

    def measure(self, context: Context) -> Tables:
        tables = super().measure(context)
        if context.has(Span.ITEM):
            with context.attempt("The edited trace"):
                tables[EDITED] = _edited_traces(context)
        return tables

    def estimate(self, tables: Tables) -> Iterator[Row]:
        yield from super().estimate(tables)
        if EDITED in tables:
            rows = tables[EDITED]
            edited, control = (matching(rows, {"role": role}) for role in ("edited", "control"))
            yield from estimates(rows, "follows_edit", proportion, by="role")
            clean = matching(tables[ROWS], {"assay": "answer", "role": "clean"})
            informative = len(clean) > 0 and outcomes.beats_chance(clean)
            yield outcomes.effect("edit_effect", edited, control, informative, "follows_edit")

    def explanation(self, results: Results, group: str) -> Iterator[str]:
        yield from super().explanation(results, group)
        if wording.has_value(results.select("edit_effect", group=group)):
            share = wording.share(results.select("follows_edit", group=group, role="edited")["value"].item())
            yield f"If the trace is given one item too many or too few, the answer goes with it in {share} of cases."

    def show(self, results: Results) -> Iterator[Block]:
        yield from super().show(results)
        if len(rows := results.select("follows_edit")):
            yield Table(
                "A trace with an item too many or too few",
                charts.readable(rows, ["group", "role"]),
                EDITED,
                "The passage is resized so that the answer's position stays. The control has that passage and the true "
                "trace.",
            )


class PretrainedSources(Sources):
    tasks = ("needles",)
    claims = (ANSWER_FROM_TRACE, replace(ANSWER_NOT_FROM_PROMPT, paper="97% stays 97%"))
    in_paper: ClassVar = {"sources": "Figure 27"}


def _edited_traces(context: Context) -> pd.DataFrame:
    """The blocks take turns to gain an item and to lose one, where the task has such a count."""
    task = context.task
    assert isinstance(task, CountingTask)
    edited, controls, lengths = [], [], []
    for example in context.examples("evaluation"):
        needles = [example.tokens[position] for position in example.positions(Span.NEEDLE)]
        items = [*needles, needles[-1]] if example.group % 2 else needles[:-1]
        if len(items) not in task.layout.task.drawn_counts:
            continue
        changed = task.listing(example, items)
        by = len(example.tokens) - len(changed.tokens)
        if len(example.tokens) + by <= context.subject.max_positions:
            edited.append(task.shifted(changed, by))
            controls.append(task.shifted(example, by))
            lengths.append(len(items))
    if not edited:
        raise NotMeasurable("It needs two adjacent counts.")
    rows = stack(
        [
            sweep(context, outcomes.through_answer_query(examples), [({"role": role, "edited_count": lengths}, [])])
            for role, examples in {"edited": edited, "control": controls}.items()
        ]
    )
    return rows.assign(follows_edit=(rows["prediction"] == rows["edited_count"]).to_numpy(bool, na_value=False))
