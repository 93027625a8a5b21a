"""A paper's finding as a quantity and a bound, and the verdict that an interval allows."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import pandas as pd

from toylab.methods.intervals import Estimate, across_runs, difference
from toylab.studies.results import Results, RunLabel, as_estimate


class Quantity:
    """One of a study's figures, in one mode."""

    def __init__(self, mode: str, measure: str, **keys: Any) -> None:
        self.mode, self.measure, self.keys = mode, measure, keys

    def group(self, variant: str) -> str:
        return RunLabel("", self.mode, 0, variant).group

    def pooled(self, results: Results, variant: str) -> pd.DataFrame:
        return results.select(self.measure, group=self.group(variant), **self.keys)

    def by_seed(self, results: Results, variant: str) -> dict[int, Estimate]:
        rows = results.per_run(self.measure, group=self.group(variant), **self.keys).dropna(subset="value")
        return {seed: as_estimate(run) for seed, run in rows.groupby("seed") if len(run) == 1}


@dataclass(frozen=True)
class Claim:
    """`quantity`, less `minus` if there is one, is `above` or `below` a bound. `paper` is the paper's figure."""

    text: str
    paper: str
    quantity: Quantity
    minus: Quantity | None = None
    above: float | None = None
    below: float | None = None
    caveat: Callable[[Results, str], str] | None = None
    """Given the results and the quantity's group, a warning to print beside the verdict."""
    unless: Callable[[Results, str], str] | None = None
    """Given the same, a reason why there can be no verdict."""

    def estimate(self, results: Results, variant: str) -> Estimate:
        first = as_estimate(self.quantity.pooled(results, variant))
        if self.minus is None:
            return first
        # For one seed the modes share their initial weights and their examples, so seeds pair them.
        ours, theirs = (quantity.by_seed(results, variant) for quantity in (self.quantity, self.minus))
        if len(ours) > 1 and ours.keys() == theirs.keys():
            return across_runs([difference(ours[seed], theirs[seed]) for seed in ours])
        return difference(first, as_estimate(self.minus.pooled(results, variant)))

    def verdict(self, estimate: Estimate) -> str:
        # Comparisons with NaN are false, so a missing interval decides nothing.
        if self.above is not None:
            holds, fails = estimate.low > self.above, estimate.high <= self.above
        else:
            assert self.below is not None
            holds, fails = estimate.high < self.below, estimate.low >= self.below
        return "holds" if holds else "does not hold" if fails else "undecided"

    def remark(self, results: Results, variant: str, estimate: Estimate) -> str:
        quantities = [quantity for quantity in (self.quantity, self.minus) if quantity]
        if absent := [q.mode for q in quantities if q.group(variant) not in results.groups]:
            return f"needs a {absent[0]} run"
        if math.isnan(estimate.value):
            return "; ".join(self.quantity.pooled(results, variant)["detail"].dropna()) or "could not be measured"
        remarks = []
        for quantity in quantities:
            found = quantity.pooled(results, variant)["runs"].item()
            if found < (runs := sum(run.group == quantity.group(variant) for run in results.runs)):
                remarks.append(f"measured in {found} of {runs} {quantity.mode} runs")
        if math.isnan(estimate.low):
            remarks.append("needs more seeds or more blocks for an interval")
        if self.caveat:
            remarks.append(self.caveat(results, self.quantity.group(variant)))
        return "; ".join(dict.fromkeys(filter(None, remarks)))


def judge(claims: Sequence[Claim], results: Results) -> Iterator[dict[str, Any]]:
    """A row for each claim and each variant of the settings."""
    for variant in dict.fromkeys(run.variant for run in results.runs):
        for claim in claims:
            estimate = claim.estimate(results, variant)
            void = claim.unless(results, claim.quantity.group(variant)) if claim.unless else ""
            yield {
                "variant": variant,
                "claim": claim.text,
                "paper": claim.paper,
                "rule": f"above {claim.above:g}" if claim.above is not None else f"below {claim.below:g}",
                **{key: value for key, value in asdict(estimate).items() if key != "n"},
                "verdict": "undecided" if void else claim.verdict(estimate),
                "remark": void or claim.remark(results, variant, estimate),
            }
