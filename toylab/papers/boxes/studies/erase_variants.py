"""Does a remove tag give way to more force? Appendix H.11: several layers at once, and pushes past the boundary."""

import itertools
import math
from collections.abc import Iterator
from typing import ClassVar

from toylab.papers.boxes.methods import nulling
from toylab.papers.boxes.methods.nulling import Tagged
from toylab.papers.boxes.methods.tags import TOKEN_NAMES, TOKENS, Readers, Token, fit_readers
from toylab.papers.boxes.methods.trials import DesignedStudy, layer_ranges
from toylab.papers.boxes.studies.erase import OPERATION_NAMES, single_operations
from toylab.study import Block, Chart, Conditions, Context, Measure, Results, Row, Tables, facets

ROWS = "erase_variants.csv"
SUMMARY = "erase_variants_summary.csv"
KEYS = ["operation", "token", "method", "strength", "layer"]
OPERATIONS = ("remove", "move_out")
STRENGTHS = (1.0, 1.5, 2.0, 3.0)
PUSHES = {
    "remove tag negated": ("tag", -1),
    "random push as large": ("random", -1),
    "exist tag boosted": ("other tag", 1),
}
"""Each is a method of nulling, and the sign of the push that follows it."""


class EraseVariants(DesignedStudy):
    name = "erase_variants"
    title = "Erasing a remove tag with more force"
    spans = TOKENS
    measures: ClassVar = Measure.each(KEYS, **nulling.OUTCOMES)

    def measure(self, context: Context) -> Tables:
        layers = context.swept_layers(context.subject.reaching_layers)
        solved = single_operations(context, OPERATIONS, ["evaluation"])
        frames = []
        for token in TOKENS:
            readers = fit_readers(context, token, layers)
            for (operation, _), candidates in solved.items():
                tagged = candidates.known_to(context, readers)
                if not tagged.cases:
                    continue
                conditions = _in_ranges_of_layers(tagged, token, readers)
                if operation == "remove":
                    conditions += _pushes(tagged, token, readers)
                rows = tagged.undone(context, conditions).assign(operation=operation)
                context.publish(rows)
                frames.append(rows)
        return {ROWS: nulling.stack_trials(frames)}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        rows = tables[ROWS]
        is_push = rows["strength"].notna()
        yield from nulling.outcome_shares(rows[is_push], by=KEYS)
        yield from nulling.outcome_shares(
            rows[~is_push], by=["operation", "token", "method", "layer"], strength=math.nan
        )

    def show(self, results: Results) -> Iterator[Block]:
        for index, group in enumerate(results.groups_with("success"), start=1):
            rows = results.select("success", group=group).drop(columns="group")
            rows = rows.replace({"operation": OPERATION_NAMES, "token": TOKEN_NAMES})
            nulled = rows[rows["strength"].isna()]
            yield Chart(
                f"erase_variants_{index}",
                f"Nulling a remove tag in several layers: {group} (the paper's Figures 36 and 37)",
                "Success is that the removed object returns while the box's others stay. Each token is the other's "
                "positive control. The table has the two parts of success apart.",
                SUMMARY,
                facets(nulled, "success", x="layer", hue="method", row="token", col="operation", share=True),
            )
            if len(pushed := rows[rows["strength"].notna()]):
                yield Chart(
                    f"erase_variants_pushes_{index}",
                    f"Pushing past the boundary: {group} (the paper's Figures 36 and 37)",
                    "After a REMOVE, a push puts the state so many times as far from the direction's null space as it "
                    "was. Success is as above.",
                    SUMMARY,
                    facets(pushed, "success", x="layer", hue="strength", row="token", col="method", share=True),
                )


def _in_ranges_of_layers(tagged: Tagged, token: Token, readers: Readers) -> Conditions:
    edits = {layer: tagged.edit(token, layer, reader, "tag") for layer, reader in readers.items()}
    return [
        ({"token": token, **labels, "strength": math.nan}, [edits[layer] for layer in edited])
        for labels, edited in layer_ranges(list(readers))
    ]


def _pushes(tagged: Tagged, token: Token, readers: Readers) -> Conditions:
    conditions: Conditions = []
    for layer, push, strength in itertools.product(readers, PUSHES, STRENGTHS):
        method, sign = PUSHES[push]
        edit = tagged.edit(token, layer, readers[layer], method, sign * strength)
        conditions.append(({"token": token, "method": push, "layer": layer, "strength": strength}, [edit]))
    return conditions
