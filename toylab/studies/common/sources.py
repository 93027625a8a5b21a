"""What do the next needle and the answer read: the prompt, the latest item, or the whole trace? Appendix G.3."""

from collections.abc import Callable, Iterator, Sequence

import pandas as pd

from toylab.methods.controls import control_positions
from toylab.methods.patching import block_tokens
from toylab.report import Block, Chart
from toylab.studies import charts, outcomes
from toylab.studies.claims import Claim, Quantity
from toylab.studies.results import Results, Tables
from toylab.studies.study import Context, Row, Study, stack
from toylab.subject import Condition
from toylab.tasks.example import Example
from toylab.tasks.haystack import background

ASSAYS = ("next needle", "answer")


def _latest_item(example: Example) -> list[int]:
    return list(example.spans["item"][-1]) if example.spans["item"] else []


def _trace(example: Example) -> list[int]:
    """The finished trace; in one that is cut short, all up to the end of its last whole item."""
    return example.outside("trace", "answer_query") or list(
        range(example.prompt_length, max(example.ends("item"), default=0) + 1)
    )


SOURCES: dict[str, Callable[[Example], list[int]]] = {
    "prompt needles": lambda example: example.positions("needle"),
    "latest item": _latest_item,
    "whole trace": _trace,
}


def _effect(assay: str, source: str) -> Quantity:
    return Quantity("thinking", "effect", assay=assay, source=source)


class Sources(Study):
    name = "sources"
    title = "Sources of the next needle and of the answer"
    spans = ("passage", "needle", "answer_query")
    claims = (
        Claim(
            "The next needle is read from the prompt",
            "96% falls to 21%",
            _effect("next needle", "prompt needles"),
            above=0,
        ),
        Claim(
            "The next needle depends on the trace",
            "96% falls to 79%",
            _effect("next needle", "whole trace"),
            above=0,
        ),
        Claim("The answer is read from the trace", "95% falls to 59%", _effect("answer", "whole trace"), above=0),
        Claim(
            "The answer does not need the prompt's needles",
            "95% stays 95%",
            _effect("answer", "prompt needles"),
            below=0.05,
        ),
    )

    def measure(self, context: Context) -> Tables:
        examples, frames = context.examples("evaluation"), []
        if context.has("item_content"):
            middles = [max(1, min(len(e.spans["needle"]), len(e.spans["item"])) // 2) for e in examples]
            halfway = [e.through(e.ends("item_query")[k - 1]) for e, k in zip(examples, middles, strict=True)]
            frames.append(self._block(context, halfway, outcomes.next_needles).assign(assay="next needle"))
        with context.attempt("What the answer reads"):
            asked = outcomes.through_answer_query(context.own_examples("evaluation"))
            frames.append(self._block(context, asked, outcomes.answers).assign(assay="answer"))
            if len(asked) < len(examples):
                context.notes.append(
                    f"{len(examples) - len(asked)} of {len(examples)} outputs never reach the answer, and are left out."
                )
        return {"sources.csv": stack(frames)}

    def _block(
        self,
        context: Context,
        asked: Sequence[Example],
        ask: Callable[[Context, Sequence[Example], Sequence[Condition]], list[pd.DataFrame]],
    ) -> pd.DataFrame:
        """Each source blocked, and beside it as many background positions of the passage."""
        plans: list[tuple[str, str, list[list[int]]]] = [("nothing", "clean", [[] for _ in asked])]
        for index, source in enumerate(SOURCES if context.has("item") else ["prompt needles"]):
            blocked = [SOURCES[source](example) for example in asked]
            control = [
                control_positions(background(example), len(positions), [index, example.labels["input"]])
                for example, positions in zip(asked, blocked, strict=True)
            ]
            plans += [(source, "blocked", blocked), (source, "control", control)]
        frames = ask(context, asked, [block_tokens(context.subject, positions) for _, _, positions in plans])
        return stack(
            [
                frame.assign(source=source, role=role, tokens_blocked=[len(row) for row in positions])
                for frame, (source, role, positions) in zip(frames, plans, strict=True)
            ]
        )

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
                yield outcomes.effect("effect", control, blocked, informative, assay=assay, source=source)

    def show(self, results: Results) -> Iterator[Block]:
        figure, panels = charts.grid(len(results.groups), len(ASSAYS), height=2.5)
        for group, row in zip(results.groups, panels, strict=True):
            for assay, axes in zip(ASSAYS, row, strict=True):
                charts.bars(axes, results.select("accuracy", group=group, assay=assay), "source", "role")
                charts.label(axes, f"{assay}: {group}", y="accuracy")
        yield Chart(
            "sources",
            "Blocking a source (the paper's Figures 39 and 40B)",
            "A source's states are zeroed in every layer, and its control is as many background tokens. A "
            "blocked bar below its control means that the source is read. The next needle is asked halfway "
            "through the trace, and the answer after it.",
            "sources_summary.csv",
            figure,
        )
