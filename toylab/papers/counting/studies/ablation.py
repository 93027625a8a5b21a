"""How far an ablation moves the count: Appendix D.3."""

from collections.abc import Iterator
from typing import ClassVar

import pandas as pd

from toylab.methods.intervals import bootstrap_mean
from toylab.studies.ablation import Ablation
from toylab.study import Row, Tables, matching, measured


class CountingAblation(Ablation):
    measures: ClassVar = {**Ablation.measures, "count_change": "the change in the answer, over the count"}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        yield from super().estimate(tables)
        if (rows := matching(tables.get("ablation.csv", pd.DataFrame()), {"assay": "answer"})).empty:
            return
        before = rows[rows["role"] == "clean"].set_index("input")["prediction"]
        for (method, k, role), part in rows[rows["k"] > 0].groupby(["method", "k", "role"], sort=False):
            change = ((part["prediction"] - part["input"].map(before)).abs() / part["count"]).astype(float)
            keys = {"assay": "answer", "method": method, "k": k, "role": role}
            yield measured("count_change", bootstrap_mean(change, part["block"]), **keys)
