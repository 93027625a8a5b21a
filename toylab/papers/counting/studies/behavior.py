"""How accuracy falls with the count and with the length: Section 2."""

from collections.abc import Iterator
from typing import ClassVar

from toylab.methods.intervals import difference, exactly
from toylab.studies.behavior import Behavior
from toylab.study import Row, Tables, measured


class CountingBehavior(Behavior):
    measures: ClassVar = {
        **Behavior.measures,
        "over_constant": "accuracy minus that of the best constant answer",
        "fall_with_count": "accuracy in the smallest third of the counts minus in the largest",
        "fall_with_length": "accuracy in the shortest third of the lengths minus in the longest",
    }

    def estimate(self, tables: Tables) -> Iterator[Row]:
        yield from super().estimate(tables)
        rows = tables["behavior.csv"]
        constant = rows["count"].value_counts(normalize=True).max()
        yield measured("over_constant", difference(self.share(rows, "correct"), exactly(constant)))
        for label in rows.columns.intersection(["count", "length"]):
            if len(levels := sorted(rows[label].unique())) > 1:
                third = max(1, len(levels) // 3)
                low, high = (rows[rows[label].isin(end)] for end in (levels[:third], levels[-third:]))
                yield measured(
                    f"fall_with_{label}", difference(self.share(low, "correct"), self.share(high, "correct"))
                )
