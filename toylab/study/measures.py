"""What a study measures: each measure is declared with its keys, and each estimate has one flat name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from toylab.errors import UserError, did_you_mean

ESTIMATE = ["value", "low", "high", "n"]
NOT_KEYS = {"measure", "run", "trace", "detail", *ESTIMATE}
"""The columns of a table of estimates that do not tell one estimate of a measure from another."""


@dataclass(frozen=True)
class Measure:
    """A quantity in words, and the keys that tell its estimates apart, in the order of their flat names.

    >>> Measure("share of the difference that is restored", by=["place", "layer"]).by
    ['place', 'layer']
    """

    text: str
    by: Sequence[str] = ()

    def __post_init__(self) -> None:
        if isinstance(self.by, str):
            object.__setattr__(self, "by", [self.by])

    def __str__(self) -> str:
        return self.text

    @classmethod
    def each(cls, by: Sequence[str], **texts: str) -> dict[str, "Measure"]:
        """Several measures with the same keys, by name."""
        return {name: cls(text, by) for name, text in texts.items()}


Measures = Mapping[str, Measure | str]
"""By name. A measure that has no keys needs only its words."""


def keys_of(measure: Measure | str) -> Sequence[str]:
    return measure.by if isinstance(measure, Measure) else ()


def flat(*parts: object) -> str:
    """A name of several parts, with no space in it."""
    return "/".join(map(str, parts)).replace(" ", "_")


def flat_names(estimates: pd.DataFrame, measures: Measures) -> list[str]:
    """Each row's measure and then its keys' values, such as `top_score/T_h` or `accuracy_by_count/3`.

    These are the names in `metrics.jsonl`, wandb, `plot` and claims. Undeclared keys follow in the table's order.
    """
    if estimates.empty:
        return []
    columns = [column for column in estimates if column not in NOT_KEYS]
    names = []
    for row in estimates[["measure", *columns]].convert_dtypes().to_dict("records"):
        keys = dict.fromkeys(["measure", *keys_of(measures.get(row["measure"], "")), *columns])
        values = [row[key] for key in keys if pd.notna(row.get(key))]
        names.append(flat(*values))
    return names


def check_declared(estimates: pd.DataFrame, measures: Measures, study: str) -> None:
    """Refuse an estimate whose measure, or one of whose keys, the study does not declare."""
    if estimates.empty:
        return
    has_key = estimates.drop(columns=list(NOT_KEYS), errors="ignore").notna().groupby(estimates["measure"]).any()
    for name, keys in has_key.iterrows():
        if name not in measures:
            hint = did_you_mean(str(name), measures)
            raise UserError(f"The study {study} estimates '{name}', which is not among its measures.{hint}")
        if undeclared := [key for key, is_used in keys.items() if is_used and key not in keys_of(measures[name])]:
            by = [*keys_of(measures[name]), *undeclared]
            raise UserError(
                f"The study {study} estimates '{name}' by {undeclared[0]}. Declare it as Measure(..., by={by})."
            )
