"""How a finding is declared: as rules on a study's measures. `verdicts.py` judges them."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from enum import StrEnum
from itertools import zip_longest
from numbers import Real
from typing import Any

import pandas as pd

from toylab.errors import UserError, did_you_mean, unknown_name
from toylab.methods.intervals import Estimate
from toylab.study.measures import Measures, flat, flat_names, keys_of
from toylab.study.results import Results
from toylab.study.tables import matching

MODES = ("thinking", "nonthinking", "bullet")


class Verdict(StrEnum):
    HOLDS = "holds"
    """The whole interval of each rule is on the claimed side of its bound."""
    FAILS = "does not hold"
    """The whole interval of some rule is on the other side, or within its margin."""
    UNDECIDED = "undecided"
    """It was measured, but the data allow both. More data could decide."""
    CONFOUNDED = "confounded"
    """The rules are met, but a rival explanation does as well."""
    NOT_MEASURED = "not measured"
    """There is nothing to judge: no run, no data, or no mechanism for the claim to be about."""


class Quantity:
    """One estimate of each run: a measure, with a value for each of its keys.

    Args:
        measure: `STUDY/MEASURE`, or in a study's own claims just `MEASURE`. The keys' values may follow the former,
            as in `heads/top_score/T_h`.
        mode: The mode whose run is meant. Of several, the first that has a run. By default, the claim's.
        **keys: The keys' values by name.

    >>> toylab.Quantity("heads/top_score", mode="thinking", score="T_h").study
    'heads'
    """

    def __init__(self, measure: str, mode: str | Sequence[str] | None = None, **keys: Any) -> None:
        if not isinstance(measure, str):
            raise UserError(f"A measure is named by text, such as 'behavior/accuracy', and not by {measure!r}.")
        parts = measure.split("/")
        self.study = parts.pop(0) if len(parts) > 1 else None
        self.measure, *self.values = parts
        self.modes = _as_modes(mode)
        self.keys = keys

    def describe(self, measures: Measures) -> str:
        """The quantity in words."""
        in_order = zip_longest(keys_of(measures.get(self.measure, ""))[: len(self.values)], self.values)
        given = [*in_order, *self.keys.items()]
        # A word speaks for itself, and a number needs its key.
        keys = ", ".join(value if not key or _is_word(value) else f"{key}={value}" for key, value in given)
        words = str(measures.get(self.measure, self.measure))
        return f"{words} ({keys})" if keys else words

    def among(self, estimates: pd.DataFrame, measures: Measures) -> pd.DataFrame:
        """The rows of a study's estimates that fit."""
        names = [name for name in estimates["measure"].unique() if flat(name) == flat(self.measure)]
        rows = matching(estimates[estimates["measure"].isin(names)], self.keys)
        if not self.values:
            return rows
        start = flat(self.measure, *self.values, "")
        return rows.loc[[f"{name}/".startswith(start) for name in flat_names(rows, measures)]]

    def check(self, claim: str, study: str, measures: Measures) -> None:
        """Refuse a measure or a key that the study does not declare."""
        if self.measure not in measures:
            raise UserError(
                f"The claim '{claim}': {study} has no measure {self.measure}.{did_you_mean(self.measure, measures)} "
                f"Choose from: {', '.join(measures)}."
            )
        keys = keys_of(measures[self.measure])
        if set(self.keys) - set(keys) or len(self.values) > len(keys):
            has = f"is told apart by {', '.join(keys)}" if keys else "has no keys"
            raise UserError(f"The claim '{claim}': {study}/{self.measure} {has}. Name no others.")


@dataclass(frozen=True)
class Rule:
    """One more condition of a claim: that a measure, less another, is above or below a bound.

    Args:
        text: The rule in a short sentence.
        measure: A `Quantity`, or its measure alone.
        minus: A quantity to subtract. The two intervals are combined as if they were independent.
        above: The bound that the whole 95% interval must lie above.
        below: Or the one that it must lie below.
        margin: An effect whose whole interval falls short of the bound plus this counts as none, and so decides
            against it. Without one, no sample can refute "above 0" where the truth is 0.
        exact: The quantity is a fact about the run and no estimate from a sample, so it is judged by its value.

    >>> toylab.Rule("The trace is right too", "behavior/exact_trace", above=0.9).bound
    'above 0.9'
    """

    text: str
    measure: Quantity | str
    _: KW_ONLY
    minus: Quantity | str | None = None
    above: float | None = None
    below: float | None = None
    margin: float = 0
    exact: bool = False

    def __post_init__(self) -> None:
        bounds = [bound for bound in (self.above, self.below) if bound is not None]
        if len(bounds) != 1 or not isinstance(bounds[0], Real) or math.isnan(bounds[0]):
            raise UserError(f"'{self.text}' needs one bound, a number: above or below.")
        if not isinstance(self.margin, Real) or not 0 <= self.margin < math.inf:
            raise UserError(f"The margin of '{self.text}' must be a number, 0 or more.")
        self.quantities  # noqa: B018  A measure that is no name is refused now.

    @property
    def quantities(self) -> list[Quantity]:
        """The measure, and then the one to subtract if there is one."""
        given = [self.measure] if self.minus is None else [self.measure, self.minus]
        return [each if isinstance(each, Quantity) else Quantity(each) for each in given]

    @property
    def quantity(self) -> Quantity:
        return self.quantities[0]

    @property
    def bound(self) -> str:
        bound = f"above {self.above:g}" if self.above is not None else f"below {self.below:g}"
        return f"{bound}; refuted if shown to be within {self.margin:g} of it" if self.margin else bound

    def verdict(self, estimate: Estimate) -> Verdict:
        if math.isnan(estimate.value):
            return Verdict.NOT_MEASURED
        low, high = (estimate.value, estimate.value) if self.exact else (estimate.low, estimate.high)
        # Comparisons with NaN are false, so a missing interval decides nothing.
        if self.above is not None:
            holds, fails = low > self.above, high <= self.above + self.margin
        else:
            assert self.below is not None
            holds, fails = high < self.below, low >= self.below - self.margin
        if fails:
            return Verdict.FAILS
        return Verdict.HOLDS if holds else Verdict.UNDECIDED


@dataclass(frozen=True, kw_only=True)
class Claim(Rule):
    """A finding, which an analysis judges for each seed and then over the seeds, in `claims.csv`.

    Give it to `register`, or list it among a study's `claims`.

    Args:
        text: The finding in a short sentence.
        measure: What it is about, such as `behavior/accuracy` or `heads/top_score/T_h`; or a `Quantity`.
        minus: A measure to subtract. The two intervals are combined as if they were independent.
        above: The bound that the whole 95% interval must lie above.
        below: Or the one that it must lie below.
        margin: An effect whose whole interval falls short of the bound plus this counts as none, and so decides
            against it. Without one, no sample can refute "above 0" where the truth is 0.
        exact: The measure is a fact about the run and no estimate from a sample, so it is judged by its value.
        mode: The mode that it is about. By default, it is judged in each.
        id: The name by which other claims need it. By default, its text.
        paper: The paper's own figure, or its place in the paper.
        phrase: Its number as a person would say it. By default, the words of its measures.
        main: It is one of the few that a paper leads with. The report folds the paper's others.
        also: Further rules. The claim holds only if all do, and fails if any does.
        beyond: Rules that exclude a rival explanation. Short of them, a claim that would hold is confounded.
        needs: What must hold for the question to arise: a rule such as a positive control, or a claim or its id.
        caveat: Given one seed's results and its group's name, a warning to print beside the verdict.
        unless: Given the same, a reason why the claim is not measured.
        tasks: The names of the tasks that it is about. By default, all.

    >>> claim = toylab.register(toylab.Claim("It is mostly right", measure="behavior/accuracy", above=0.9))
    >>> report = toylab.analyze("reference/counting/nonthinking", study="behavior", out="judged")
    >>> "It is mostly right" in (report.parent / "claims.csv").read_text()
    True
    """

    mode: str | Sequence[str] | None = None
    id: str = ""
    paper: str = ""
    phrase: str = ""
    main: bool = False
    also: Sequence[Rule] = ()
    beyond: Sequence[Rule] = ()
    needs: Sequence[Rule | str] = ()
    caveat: Callable[[Results, str], str] | None = None
    unless: Callable[[Results, str], str] | None = None
    tasks: Sequence[str] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        for role in ("also", "beyond", "needs", "tasks"):
            if isinstance(given := getattr(self, role), Rule | str):
                object.__setattr__(self, role, (given,))
        if self.id and not re.fullmatch(r"\w+", self.id):
            raise UserError(f"A claim's id has letters, digits and underscores, unlike '{self.id}'.")
        _as_modes(self.mode)

    @property
    def key(self) -> str:
        return self.id or self.text

    @property
    def modes(self) -> tuple[str, ...]:
        """Those of the runs that it is judged on: the first that has a run. With none, each mode is judged apart."""
        return self.quantity.modes or _as_modes(self.mode)

    @property
    def rule(self) -> Rule:
        """The main rule alone."""
        return Rule(**{field.name: getattr(self, field.name) for field in fields(Rule)})

    def rules(self) -> Iterator[Rule]:
        """All its rules, but for the claims that it needs."""
        yield from (self, *self.also, *self.beyond)
        yield from (need for need in self.needs if not isinstance(need, Claim | str))

    def check(self, home: str, measures: Measures | None) -> None:
        """Refuse what its own study, `home`, does not declare. `measures` is None if that is known only after a run."""
        self._check_quantities(home, {home: measures})

    def check_among(self, claims: Sequence["Claim"], home: str, measures: Mapping[str, Measures | None]) -> None:
        """Refuse what cannot be judged, given all of a task's claims and the measures of each of its studies."""
        for rule in self.rules():
            for quantity in rule.quantities:
                if quantity.study and quantity.study not in measures:
                    raise unknown_name(f"study in the claim '{self.text}':", quantity.study, measures)
        self._check_quantities(home, measures)
        if sum(other.key == self.key or other.text == self.text for other in claims) > 1:
            raise UserError(f"Another claim has the same text or id as '{self.text}'. Give each its own.")
        ids = [other.key for other in claims]
        for key in (id_of(need) for need in self.needs if isinstance(need, Claim | str)):
            if key not in ids:
                raise UserError(
                    f"The claim '{self.text}' needs '{key}', which is no claim of this task.{did_you_mean(key, ids)}"
                )

    def _check_quantities(self, home: str, measures: Mapping[str, Measures | None]) -> None:
        for rule in self.rules():
            for quantity in rule.quantities:
                study = quantity.study or home
                if (declared := measures.get(study)) is not None:
                    quantity.check(self.text, study, declared)


def id_of(claim: Claim | str) -> str:
    return claim if isinstance(claim, str) else claim.key


def _is_word(value: object) -> bool:
    return isinstance(value, str) and not value.lstrip("-").isdigit()


def _as_modes(mode: str | Sequence[str] | None) -> tuple[str, ...]:
    modes = (mode,) if isinstance(mode, str) else tuple(mode or ())
    for each in modes:
        if each not in MODES:
            raise unknown_name("mode", each, MODES)
    return modes
