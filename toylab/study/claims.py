"""A paper's finding as rules on a study's measures, and the verdict that one seed's intervals allow."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

import pandas as pd

from toylab.methods.intervals import FEWEST_GROUPS, Estimate, difference
from toylab.study.results import Results, RunLabel, as_estimate


class Verdict(StrEnum):
    HOLDS = "holds"
    """The whole interval of each rule is on the claimed side of its bound."""
    FAILS = "does not hold"
    """The whole interval of some rule is on the other side."""
    UNDECIDED = "undecided"
    """It was measured, but the data allow both. More data could decide."""
    CONFOUNDED = "confounded"
    """The rules are met, but a rival explanation does as well."""
    NOT_MEASURED = "not measured"
    """There is nothing to judge: no run, no data, or no mechanism for the claim to be about."""


class Quantity:
    """One of a study's measures, in one mode. Of several modes, the first that has a run is taken."""

    def __init__(self, mode: str | tuple[str, ...], measure: str, **keys: Any) -> None:
        self.modes = (mode,) if isinstance(mode, str) else mode
        self.measure, self.keys = measure, keys

    def run_in(self, results: Results) -> RunLabel | None:
        return next((run for mode in self.modes for run in results.runs if run.mode == mode), None)

    def rows(self, results: Results) -> pd.DataFrame:
        """Its row among one seed's results, if there is one."""
        run = self.run_in(results)
        return results.per_run(self.measure, run=run.name if run else None, **self.keys)

    def describe(self, measures: Mapping[str, str]) -> str:
        keys = ", ".join(value if isinstance(value, str) else f"{key}={value}" for key, value in self.keys.items())
        return measures.get(self.measure, self.measure) + (f" ({keys})" if keys else "")


@dataclass(frozen=True)
class Finding:
    """What one seed says of a rule or a claim."""

    verdict: Verdict
    estimate: Estimate
    remark: str = ""


@dataclass(frozen=True)
class Rule:
    """`quantity`, less `minus` if there is one, is `above` or `below` a bound. `text` says so in a short sentence.

    An `exact` quantity is a fact about the run and no estimate from a sample, so it is judged by its value.
    """

    text: str
    quantity: Quantity
    minus: Quantity | None = None
    above: float | None = None
    below: float | None = None
    exact: bool = False

    def __post_init__(self) -> None:
        if (self.above is None) == (self.below is None):
            raise ValueError(f"'{self.text}' needs one bound: above or below.")

    @property
    def quantities(self) -> list[Quantity]:
        return [self.quantity, self.minus] if self.minus else [self.quantity]

    @property
    def bound(self) -> str:
        return f"above {self.above:g}" if self.above is not None else f"below {self.below:g}"

    def describe(self, measures: Mapping[str, str]) -> str:
        """The quantity in words."""
        first = self.quantity.describe(measures)
        if self.minus is None:
            return first
        if (second := self.minus.describe(measures)) == first:
            return f"{first}, {self.quantity.modes[0]} minus {self.minus.modes[0]}"
        return f"{first} minus {second}"

    def verdict(self, estimate: Estimate) -> Verdict:
        if math.isnan(estimate.value):
            return Verdict.NOT_MEASURED
        low, high = (estimate.value, estimate.value) if self.exact else (estimate.low, estimate.high)
        # Comparisons with NaN are false, so a missing interval decides nothing.
        if self.above is not None:
            holds, fails = low > self.above, high <= self.above
        else:
            assert self.below is not None
            holds, fails = high < self.below, low >= self.below
        return Verdict.HOLDS if holds else Verdict.FAILS if fails else Verdict.UNDECIDED

    def apply(self, results: Results) -> Finding:
        """The finding on one seed's results. Its remark says why a value or an interval is missing."""
        found = [quantity.rows(results) for quantity in self.quantities]
        estimate = difference(*map(as_estimate, found)) if self.minus else as_estimate(found[0])
        remark = ""
        if absent := [quantity for quantity in self.quantities if not quantity.run_in(results)]:
            remark = f"needs a {absent[0].modes[0]} run"
        elif math.isnan(estimate.value):
            reasons = [detail for rows in found for detail in rows[rows["value"].isna()].get("detail", [])]
            remark = "; ".join(filter(pd.notna, reasons)) or "the study found no data for it"
        elif math.isnan(estimate.low) and not self.exact:
            remark = f"an interval needs {FEWEST_GROUPS} blocks"
        return Finding(self.verdict(estimate), estimate, remark)


@dataclass(frozen=True)
class Claim:
    """A finding. Its main rule is that `quantity`, less `minus`, is `above` or `below` a bound.

    `paper` is the paper's own figure, or its place in the paper. All rules are on measures of the claim's study.
    """

    text: str
    paper: str
    quantity: Quantity
    minus: Quantity | None = None
    above: float | None = None
    below: float | None = None
    exact: bool = False
    also: tuple[Rule, ...] = ()
    """Further rules. The claim holds only if all do, and fails if any does."""
    beyond: tuple[Rule, ...] = ()
    """Rules that exclude a rival explanation. Short of them, a claim that would hold is confounded."""
    needs: tuple["Claim | Rule", ...] = ()
    """What must hold for the question to arise: a claim of any study, or a rule such as a positive control."""
    caveat: Callable[[Results, str], str] | None = None
    """Given one seed's results and the quantity's group, a warning to print beside the verdict."""
    unless: Callable[[Results, str], str] | None = None
    """Given the same, a reason why the claim is not measured."""

    @property
    def rule(self) -> Rule:
        return Rule(self.text, self.quantity, self.minus, self.above, self.below, self.exact)

    def rules(self) -> Iterator[Rule]:
        yield from (self.rule, *self.also, *self.beyond)
        yield from (need for need in self.needs if isinstance(need, Rule))

    def apply(self, results: Results, of_another: Callable[["Claim"], Finding]) -> Finding:
        """The finding on one seed's results, with the main rule's estimate."""
        main, run = self.rule.apply(results), self.quantity.run_in(results)
        if run is None:
            return main
        if self.unless and (reason := self.unless(results, run.group)):
            return Finding(Verdict.NOT_MEASURED, main.estimate, reason)
        needed = [(need, of_another(need) if isinstance(need, Claim) else need.apply(results)) for need in self.needs]
        for need, finding in needed:
            if finding.verdict in (Verdict.FAILS, Verdict.NOT_MEASURED):
                return Finding(Verdict.NOT_MEASURED, main.estimate, _remark("needs", need, finding))
        if main.verdict == Verdict.NOT_MEASURED:
            return main

        further = [(rule, rule.apply(results)) for rule in self.also]
        rivals = [(rule, rule.apply(results)) for rule in self.beyond]
        verdict = _combined([main, *(f for _, f in further)], [f for _, f in rivals], [f for _, f in needed])
        remarks = [main.remark]
        for role, parts in (("needs", needed), ("also asks", further), ("rival not excluded", rivals)):
            remarks += [_remark(role, part, finding) for part, finding in parts if finding.verdict != Verdict.HOLDS]
        if run.mode != self.quantity.modes[0]:
            remarks.append(f"judged on mode={run.mode}")
        if self.caveat:
            remarks.append(self.caveat(results, run.group))
        return replace(main, verdict=verdict, remark="; ".join(filter(None, remarks)))


def _combined(rules: list[Finding], rivals: list[Finding], needs: list[Finding]) -> Verdict:
    verdicts, needed = {finding.verdict for finding in rules}, {finding.verdict for finding in needs}
    if Verdict.UNDECIDED in needed:
        return Verdict.UNDECIDED
    if Verdict.FAILS in verdicts:
        return Verdict.FAILS
    if Verdict.NOT_MEASURED in verdicts:
        return Verdict.NOT_MEASURED
    if Verdict.UNDECIDED in verdicts:
        return Verdict.UNDECIDED
    if Verdict.CONFOUNDED in needed or any(finding.verdict != Verdict.HOLDS for finding in rivals):
        return Verdict.CONFOUNDED
    return Verdict.HOLDS


def _remark(role: str, part: Claim | Rule, finding: Finding) -> str:
    detail = finding.remark if math.isnan(finding.estimate.value) else f"at {finding.estimate.value:.3g}"
    if isinstance(part, Rule) and not math.isnan(finding.estimate.value):
        detail += f", and must be {part.bound}"
    return f"{role}: “{part.text}” ({finding.verdict}, {detail})"
