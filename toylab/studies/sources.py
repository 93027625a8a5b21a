"""What do the next needle and the answer read: the prompt, the latest item, or the whole trace?"""

from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import pandas as pd

from toylab.methods.controls import control_positions
from toylab.methods.patching import block_tokens
from toylab.study import Block, Chart, Context, Results, Row, Study, Tables, charts, outcomes, stack, wording
from toylab.subject import Condition
from toylab.tasks.example import Example
from toylab.tasks.spans import Span, background

NEEDLES, LATEST, TRACE, TAGGED = "prompt needles", "latest item", "whole trace", "trace and tags"


def _latest_item(example: Example) -> list[int]:
    return [position for item in example.spans[Span.ITEM][-1:] for position in item]


def _trace(example: Example) -> list[int]:
    """The finished trace; in one that is cut short, all up to the end of its last whole item."""
    so_far = range(example.prompt_length, max(example.ends(Span.ITEM), default=0) + 1)
    return example.outside(Span.TRACE, Span.ANSWER_QUERY) or list(so_far)


def _trace_and_tags(example: Example) -> list[int]:
    """From the token that opens the trace to the one before the answer query."""
    return list(range(example.prompt_length - 1, len(example.tokens) - 1))


SOURCES: dict[str, Callable[[Example], list[int]]] = {
    NEEDLES: lambda example: example.positions(Span.NEEDLE),
    LATEST: _latest_item,
    TRACE: _trace,
    TAGGED: _trace_and_tags,
}


class Sources(Study):
    name = "sources"
    title = "Sources of the next needle and of the answer"
    spans = (Span.NEEDLE, Span.ANSWER_QUERY)
    measures: ClassVar = {
        **outcomes.RATES,
        "effect": "accuracy with background blocked minus with the source blocked",
        "wrong_effect": "well-formed wrong outputs with the source blocked minus with background blocked",
        "loss": "accuracy with nothing blocked minus with the source blocked",
    }

    def measure(self, context: Context) -> Tables:
        examples, frames = context.examples("evaluation"), []
        if context.has(Span.ITEM_CONTENT):
            halfway = [e.through(e.ends(Span.ITEM_QUERY)[_middle_item(e)]) for e in examples if e.spans[Span.ITEM]]
            rows = _blocked(context, halfway, outcomes.next_needles, [NEEDLES, LATEST, TRACE])
            frames.append(rows.assign(assay="next needle"))
        with context.attempt("What the answer reads"):
            asked = outcomes.through_answer_query(context.own_examples("evaluation"))
            rows = _blocked(context, asked, outcomes.answers, list(SOURCES) if context.has(Span.ITEM) else [NEEDLES])
            frames.append(rows.assign(assay="answer"))
            if lost := len(examples) - len(asked):
                context.notes.append(f"{lost} of {len(examples)} outputs never reach the answer, and are left out.")
        return {"sources.csv": stack(frames)}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        if "sources.csv" not in tables:
            return
        for assay, rows in tables["sources.csv"].groupby("assay", sort=False):
            clean = rows[rows["role"] == "clean"]
            informative = outcomes.beats_chance(clean)
            for source, part in rows[rows["role"] != "clean"].groupby("source", sort=False):
                blocked, control = (part[part["role"] == role] for role in ("blocked", "control"))
                for role, trials in (("blocked", blocked), ("control", control), ("clean", clean)):
                    yield from outcomes.rates(trials, assay=assay, source=source, role=role)
                yield from outcomes.damage(blocked, control, informative, assay=assay, source=source)
                yield outcomes.effect("loss", clean, blocked, informative, assay=assay, source=source)

    def findings(self, results: Results, group: str) -> Iterator[str]:
        def share(source: str, role: str = "blocked", measure: str = "accuracy") -> pd.DataFrame:
            return results.select(measure, group=group, assay="answer", source=source, role=role)

        if not wording.has_value(results.select("effect", group=group, assay="answer")):
            return
        clean, needles = wording.percent(share(NEEDLES, "clean")), wording.percent(share(NEEDLES))
        if wording.has_value(share(TAGGED)):
            sentence = (
                f"After the trace, the answer is right in {clean} of cases: in {needles} with the prompt's needles "
                f"blocked, in {wording.percent(share(TRACE))} with the trace blocked, and in "
                f"{wording.percent(share(TAGGED))} with its tags blocked too."
            )
            invalid = share(TAGGED, measure="invalid")
        else:
            control = wording.percent(share(NEEDLES, "control"))
            sentence = (
                f"With the needles blocked, the answer is right in {needles} of cases, against {control} with as many "
                f"other tokens blocked, and {clean} with none."
            )
            invalid = share(NEEDLES, measure="invalid")
        if invalid["value"].item() >= outcomes.MOST_INVALID:
            sentence += f" The format then breaks: {wording.percent(invalid)} of outputs are invalid."
        yield sentence

    def show(self, results: Results) -> Iterator[Block]:
        invalid = results.select("invalid", role="blocked").assign(role="invalid when blocked")
        rows = pd.concat([results.select("accuracy"), invalid])
        parts = list(rows.groupby(["group", "assay"], sort=False))
        figure, panels = charts.wrapped_grid(len(parts), height=2.7)
        for ((group, assay), own), axes in zip(parts, panels, strict=True):
            charts.bars(axes, own, "source", "role")
            charts.label(axes, f"{group}: {assay} (n = {own['n'].max():.0f})", "source", "accuracy, or share invalid")
        yield Chart(
            "sources",
            self.cited("sources", "Blocking a source"),
            "A source's states are zeroed in every layer, and its control is as many background tokens. A "
            "blocked bar below its control means that the source is read, unless the outputs have only turned "
            "invalid. The next needle is asked halfway through the trace, and the answer after it. The tags are the "
            "tokens that open and close the trace.",
            "sources_summary.csv",
            figure,
        )


def _middle_item(example: Example) -> int:
    return max(1, min(len(example.spans[Span.NEEDLE]), len(example.spans[Span.ITEM])) // 2) - 1


def _blocked(
    context: Context,
    asked: Sequence[Example],
    ask: Callable[[Context, Sequence[Example], Sequence[Condition]], list[pd.DataFrame]],
    sources: Sequence[str],
) -> pd.DataFrame:
    """Each source blocked, and beside it as many background positions of the passage."""
    spare = list(map(background, asked))
    plans: list[tuple[str, str, list[list[int]]]] = [("nothing", "clean", [[] for _ in asked])]
    for index, source in enumerate(sources):
        blocked = list(map(SOURCES[source], asked))
        control = [
            control_positions(candidates, len(positions), [index, example.labels["input"]])
            for example, candidates, positions in zip(asked, spare, blocked, strict=True)
        ]
        if 2 * sum(map(len, control)) < sum(map(len, blocked)):
            context.notes.append(f"The prompts have so little background that the control for '{source}' is smaller.")
        plans += [(source, "blocked", blocked), (source, "control", control)]
    conditions = [block_tokens(context.subject, positions) if any(positions) else [] for _, _, positions in plans]
    return stack(
        [
            frame.assign(source=source, role=role, tokens_blocked=list(map(len, positions)))
            for frame, (source, role, positions) in zip(ask(context, asked, conditions), plans, strict=True)
        ]
    )
