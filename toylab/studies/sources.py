"""What do the next needle and the answer read: the prompt, the latest item, or the whole trace?

1. Stop halfway through the trace, to ask for the next needle; and at the answer query, to ask for the answer.
2. Block one source: zero its tokens' states in every layer. As a control, block as many tokens of background.
3. A source is read if blocking it costs more accuracy than its control does.

For the answer, `whole trace` spares the trace's opening and closing tags, and `trace and tags` blocks them too.
Outputs that never reach the answer are left out, and the report counts them.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import pandas as pd

from toylab.methods import block_tokens, control_positions
from toylab.study import (
    Block,
    Chart,
    Conditions,
    Context,
    Measure,
    Results,
    Row,
    Study,
    Tables,
    charts,
    facets,
    outcomes,
    stack,
    sweep,
    wording,
)
from toylab.study.study import COARSE
from toylab.tasks import Example, Span, background

__all__ = ["LATEST", "NEEDLES", "ROWS", "TAGGED", "TRACE", "Sources"]

ROWS = "sources.csv"
NEEDLES = "prompt needles"
LATEST = "latest item"
TRACE = "whole trace"
TAGGED = "trace and tags"
SLIGHT_LOSS = 0.05


def _needles(example: Example) -> list[int]:
    return example.positions(Span.NEEDLE)


def _latest_item(example: Example) -> list[int]:
    items = example.spans[Span.ITEM]
    return list(items[-1]) if items else []


def _trace(example: Example) -> list[int]:
    """The finished trace; in one that is cut short, all up to the end of its last whole item."""
    so_far = range(example.prompt_length, max(example.ends(Span.ITEM), default=0) + 1)
    return example.outside(Span.TRACE, Span.ANSWER_QUERY) or list(so_far)


def _trace_and_tags(example: Example) -> list[int]:
    """From the token that opens the trace to the one before the answer query."""
    return list(range(example.prompt_length - 1, len(example.tokens) - 1))


SOURCES: dict[str, Callable[[Example], list[int]]] = {
    NEEDLES: _needles,
    LATEST: _latest_item,
    TRACE: _trace,
    TAGGED: _trace_and_tags,
}


class Sources(Study):
    name = "sources"
    title = "Sources of the next needle and of the answer"
    spans = (Span.NEEDLE, Span.ANSWER_QUERY)
    measures: ClassVar = {
        **Measure.each(["assay", "source", "role"], **outcomes.RATES),
        **Measure.each(
            ["assay", "source"],
            effect="accuracy with background blocked minus with the source blocked",
            wrong_effect="well-formed wrong outputs with the source blocked minus with background blocked",
            loss="accuracy with nothing blocked minus with the source blocked",
        ),
    }

    def measure(self, context: Context) -> Tables:
        examples = context.examples("evaluation")
        frames = []
        if context.has(Span.ITEM_CONTENT):
            halfway = [_through_middle_item(example) for example in examples if example.spans[Span.ITEM]]
            conditions = _blockings(context, halfway, [NEEDLES, LATEST, TRACE])
            frames.append(sweep(context, halfway, conditions, outcomes.next_needles).assign(assay="next needle"))
        with context.attempt("What the answer reads"):
            prefixes = outcomes.through_answer_query(context.own_examples("evaluation"))
            conditions = _blockings(context, prefixes, list(SOURCES) if context.has(Span.ITEM) else [NEEDLES])
            frames.append(sweep(context, prefixes, conditions, outcomes.answers).assign(assay="answer"))
            if lost := len(examples) - len(prefixes):
                context.notes.append(f"{lost} of {len(examples)} outputs never reach the answer, and are left out.")
        return {ROWS: stack(frames)}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        if ROWS not in tables:
            return
        for assay, rows in tables[ROWS].groupby("assay", sort=False):
            clean = rows[rows["role"] == "clean"]
            informative = outcomes.beats_chance(clean)
            for source, part in rows[rows["role"] != "clean"].groupby("source", sort=False):
                blocked = part[part["role"] == "blocked"]
                control = part[part["role"] == "control"]
                for role, trials in {"blocked": blocked, "control": control, "clean": clean}.items():
                    if len(trials):
                        yield from outcomes.rates(trials, assay=assay, source=source, role=role)
                yield from outcomes.damage(blocked, control, informative, assay=assay, source=source)
                yield outcomes.effect("loss", clean, blocked, informative, assay=assay, source=source)

    def explanation(self, results: Results, group: str) -> Iterator[str]:
        # Only a trace gives the answer two sources to choose from. A seed at chance has no loss.
        losses = _of_the_answer(results, group, "loss", TRACE)["value"]
        if losses.empty or losses.isna().any():
            return
        left = {
            source: wording.share(_of_the_answer(results, group, "accuracy", source, role="blocked")["value"].mean())
            for source in (NEEDLES, TRACE)
        }
        lead = "no longer needs the prompt's needles: it is" if _is_spare(results, group, NEEDLES) else "is"
        yield (
            f"Once the trace is written, the answer {lead} right in {left[NEEDLES]} of cases with the needles "
            f"blocked, and in {left[TRACE]} with the trace's items blocked."
        )

    def doubts(self, results: Results, group: str) -> Iterator[str]:
        if _is_spare(results, group, NEEDLES) and _is_spare(results, group, TRACE):
            yield (
                "The answer survives the blocking of the needles, and of the items. It may use whichever is left, the "
                "token that closes the trace, or the trace's length, which blocking keeps."
            )

    def findings(self, results: Results, group: str) -> Iterator[str]:
        def select(measure: str, source: str, role: str = "blocked") -> pd.DataFrame:
            return results.select(measure, group=group, assay="answer", source=source, role=role)

        def accuracy(source: str, role: str = "blocked") -> str:
            return wording.percent(select("accuracy", source, role))

        if not wording.has_value(results.select("effect", group=group, assay="answer")):
            return
        if wording.has_value(select("accuracy", TAGGED)):
            sentence = (
                f"After the trace, the answer is right in {accuracy(NEEDLES, 'clean')} of cases: in "
                f"{accuracy(NEEDLES)} with the prompt's needles blocked, in {accuracy(TRACE)} with the trace blocked, "
                f"and in {accuracy(TAGGED)} with its tags blocked too."
            )
            invalid = select("invalid", TAGGED)
        else:
            sentence = (
                f"With the needles blocked, the answer is right in {accuracy(NEEDLES)} of cases, against "
                f"{accuracy(NEEDLES, 'control')} with as many other tokens blocked, and {accuracy(NEEDLES, 'clean')} "
                "with none."
            )
            invalid = select("invalid", NEEDLES)
        if invalid["value"].item() >= outcomes.MOST_INVALID:
            sentence += f" The format then breaks: {wording.percent(invalid)} of outputs are invalid."
        yield sentence

    def show(self, results: Results) -> Iterator[Block]:
        invalid = results.select("invalid", role="blocked").assign(measure="accuracy", role="invalid when blocked")
        rows = pd.concat([results.select("accuracy"), invalid])
        yield Chart(
            "sources",
            self.cited("sources", "Blocking a source"),
            "A source's states are zeroed in every layer, and its control is as many background tokens. A "
            "blocked bar below its control means that the source is read, unless the outputs have only turned "
            "invalid. The next needle is asked halfway through the trace, and the answer after it. The tags are the "
            f"tokens that open and close the trace. For each bar, {charts.sizes(rows)}.",
            "sources_summary.csv",
            facets(
                rows,
                "accuracy",
                "source",
                "role",
                col=["group", "assay"],
                kind="bars",
                share=True,
                ylabel="accuracy, or share invalid",
            ),
        )


def _through_middle_item(example: Example) -> Example:
    """Up to the query of the item that is halfway through the trace."""
    steps = max(len(example.spans[Span.NEEDLE]), len(example.ends(Span.ITEM_SOURCE)))  # A needle may be read twice.
    items = min(steps, len(example.spans[Span.ITEM]))
    middle = max(1, items // 2) - 1
    return example.through(example.ends(Span.ITEM_QUERY)[middle])


def _blockings(context: Context, prefixes: Sequence[Example], sources: Sequence[str]) -> Conditions:
    """Nothing blocked; then each source, and beside it as many background positions of the passage."""

    def blocking(source: str, role: str, positions: list[list[int]]) -> tuple[Row, list]:
        labels = {"source": source, "role": role, "tokens_blocked": [len(own) for own in positions]}
        return labels, block_tokens(context.subject, positions) if any(positions) else []

    backgrounds = [background(prefix) for prefix in prefixes]
    conditions: Conditions = [blocking("nothing", "clean", [[] for _ in prefixes])]
    for index, source in enumerate(sources):
        blocked = [SOURCES[source](prefix) for prefix in prefixes]
        control = [
            control_positions(candidates, len(positions), seed=[index, prefix.labels["input"]])
            for prefix, candidates, positions in zip(prefixes, backgrounds, blocked, strict=True)
        ]
        if 2 * sum(map(len, control)) < sum(map(len, blocked)):
            context.notes.append(f"The prompts have so little background that the control for '{source}' is smaller.")
        conditions.append(blocking(source, "blocked", blocked))
        if source in (LATEST, TAGGED) and context.saves_work:  # A control lies in the passage, and costs a whole pass.
            context.notes.append(COARSE)
        else:
            conditions.append(blocking(source, "control", control))
    return conditions


def _of_the_answer(results: Results, group: str, measure: str, source: str, **keys: str) -> pd.DataFrame:
    return results.per_run(measure, group=group, assay="answer", source=source, **keys)


def _is_spare(results: Results, group: str, source: str) -> bool:
    """Whether blocking a source is shown to cost the answer next to nothing, in every seed."""
    losses = _of_the_answer(results, group, "loss", source)["high"]
    return bool(len(losses) and (losses < SLIGHT_LOSS).all())
