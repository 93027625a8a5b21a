"""How long a chain can the model follow? It adds to the common `behavior` study what holds over all lengths.

A mean would hide a model that is right at 18 swaps and at 25, and wrong at 21.
"""

from collections.abc import Iterator
from typing import ClassVar

from toylab.studies.behavior import Behavior
from toylab.study import Claim, Quantity, Results, Row, Rule, Tables, intervals, measured, wording

MASTERED = 0.95


class SwapsBehavior(Behavior):
    measures: ClassVar = {
        **Behavior.measures,
        "worst_accuracy": "accuracy at the worst length",
        "long_accuracy": "accuracy on the longest third of the lengths",
        "longest_mastered": f"the length up to which every length has an accuracy of {MASTERED:.0%}",
    }
    run_columns = (*Behavior.run_columns, "worst_accuracy", "longest_mastered")
    swept_columns = ("accuracy", "longest_mastered")
    claims = (
        Claim(
            "Thinking follows the ball through long chains",
            "long_accuracy",
            above=0.9,
            also=[Rule("There is no length at which it mostly fails", "worst_accuracy", above=0.5)],
            mode="thinking",
            id="thinking_follows",
        ),
        Claim(
            "On long chains, Thinking is far better than Non-thinking",
            Quantity("long_accuracy", "thinking"),
            minus=Quantity("long_accuracy", "nonthinking"),
            above=0.5,
            id="thinking_is_better",
        ),
    )

    def estimate(self, tables: Tables) -> Iterator[Row]:
        # Each swap is a needle, so accuracy by count would repeat that by length.
        yield from (row for row in super().estimate(tables) if row["measure"] != "accuracy_by_count")

        rows = tables["behavior.csv"]
        lengths = sorted(set(rows["length"]))
        by_length = {length: intervals.wilson(rows.loc[rows["length"] == length, "correct"]) for length in lengths}
        yield measured("worst_accuracy", intervals.least(list(by_length.values())))

        is_long = rows["length"] > rows["length"].max() * 2 / 3
        yield measured("long_accuracy", intervals.wilson(rows.loc[is_long, "correct"]))

        # It cannot be told unless every length was tested.
        if len(by_length) == max(by_length):
            failed = [length for length, accuracy in by_length.items() if accuracy.value < MASTERED]
            longest = min(failed) - 1 if failed else max(by_length)
            yield measured("longest_mastered", intervals.without_interval(longest, len(rows)))

    def explanation(self, results: Results, group: str) -> Iterator[str]:
        yield from super().explanation(results, group)
        worst = results.select("worst_accuracy", group=group)
        if wording.has_value(worst):
            yield f"At its worst length, it is right in {wording.percent(worst)}."
