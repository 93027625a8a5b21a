"""Judges claims.

1. The runs are split into seeds: each run of the claim's mode, with its partner in each other mode.
2. In each seed, every rule of the claim gets a verdict from its interval, and those give the claim's.
3. The seeds are counted, for one verdict on the recipe that trained them.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import pandas as pd

from toylab.errors import UserError, unknown_name
from toylab.methods.intervals import FEWEST_GROUPS, NO_DATA, Estimate, across_runs, binomial, difference
from toylab.study import wording
from toylab.study.claims import Claim, Quantity, Rule, Verdict, id_of
from toylab.study.measures import flat, flat_names
from toylab.study.results import Results, RunLabel, as_estimate
from toylab.study.study import Study
from toylab.study.tables import Row, matching

MOST_NAMED = 6
HOW_TO_READ = (
    "Each seed gets a verdict of its own. A claim holds if the whole 95% interval of each of its rules is on the "
    "claimed side of the bound, does not hold if one is wholly on the other side, and is undecided otherwise. If a "
    "rule has a margin, an effect that is shown to be within it counts as none. A claim is confounded if a rival "
    "explanation does as well, and not measured if there are no data, or no mechanism for it to be about. Several "
    "seeds share a verdict if all have it, or so many that the exact binomial interval of their share lies above one "
    "half."
)


@dataclass(frozen=True)
class Verdicts:
    summary: pd.DataFrame
    """A row for each variant of the settings and each claim."""
    by_seed: pd.DataFrame
    """A row for each of those and each seed."""

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        return {"claims.csv": self.summary, "claims_by_seed.csv": self.by_seed} if len(self.summary) else {}


@dataclass(frozen=True)
class Finding:
    """What one seed says of a rule or a claim."""

    verdict: Verdict
    estimate: Estimate
    remark: str = ""


def judge_studies(studies: Sequence[Study], found: Mapping[str, Results], runs: Sequence[RunLabel]) -> Verdicts:
    """The verdicts on the claims of the studies that were run. A user's claim gets a row in any case.

    `found` has their results by name: `Results.empty(runs)` for a study that was run and measured nothing.
    `studies` are all of the task's, because a claim may need one of a study that was not run.
    """
    judge = _Judge({study.name: study for study in studies}, found)
    claims = [(study.name, claim) for study in studies for claim in study.claims]
    claims = [(home, claim) for home, claim in claims if home in found or not claim.paper]
    summary: list[Row] = []
    by_seed: list[Row] = []
    for variant in dict.fromkeys(run.variant for run in runs):
        for home, claim in claims:
            for label, seeds in _seeds_by_label(claim, variant, runs).items():
                findings = [judge.claim(claim, home, seed) for seed in seeds] or [judge.claim(claim, home, [])]
                name = {"variant": label, "claim": claim.text}
                by_seed += [name | _seed_row(seed[0], finding) for seed, finding in zip(seeds, findings, strict=False)]
                counted = _counted(findings, [seed[0].seed for seed in seeds])
                about = {"study": home, "quantity": claim.phrase or judge.describe(claim, home)}
                summary.append(name | {"paper": claim.paper, "rule": claim.bound} | counted | about)
    columns = ["variant", "claim", "seed", "run", "value", "low", "high", "n", "verdict", "remark"]
    return Verdicts(pd.DataFrame(summary), pd.DataFrame(by_seed, columns=columns))


Seed = Sequence[RunLabel]
"""The run that a claim is about, and then its partner in each other mode."""


@dataclass(frozen=True)
class _Judge:
    """`home` is the study of the claim at hand, whose measures need no study's name."""

    studies: Mapping[str, Study]
    found: Mapping[str, Results]
    _by_seed: dict[tuple[str, frozenset[RunLabel]], Results] = field(default_factory=dict)

    def claim(self, claim: Claim, home: str, seed: Seed, needed_by: Sequence[str] = ()) -> Finding:
        """The finding on one seed, with the main rule's estimate."""
        if claim.key in needed_by:
            raise UserError(f"The claim '{claim.text}' needs itself, through its needs. Take one of them out.")
        if home not in self.found:
            return Finding(Verdict.NOT_MEASURED, NO_DATA, f"run study={home}")
        if (run := _run_in(seed, claim.modes)) is None:
            return Finding(Verdict.NOT_MEASURED, NO_DATA, f"needs a {claim.modes[0]} run")
        seed = [run, *(other for other in seed if other != run)]
        main = self.rule(claim, home, seed)
        if claim.unless and (reason := claim.unless(self._of_seed(home, seed), run.group)):
            return Finding(Verdict.NOT_MEASURED, main.estimate, reason)
        needed = [self._need(need, home, seed, [*needed_by, claim.key]) for need in claim.needs]
        for need, finding in needed:
            if finding.verdict in (Verdict.FAILS, Verdict.NOT_MEASURED):
                return Finding(Verdict.NOT_MEASURED, main.estimate, _remark("needs", need, finding))
        if main.verdict == Verdict.NOT_MEASURED:
            return main

        further = [(rule, self.rule(rule, home, seed)) for rule in claim.also]
        rivals = [(rule, self.rule(rule, home, seed)) for rule in claim.beyond]
        verdict = _combined({main.verdict} | _verdicts(further), _verdicts(rivals), _verdicts(needed))
        remarks = [main.remark]
        for role, parts in (("needs", needed), ("also asks", further), ("rival not excluded", rivals)):
            remarks += [_remark(role, part, finding) for part, finding in parts if finding.verdict != Verdict.HOLDS]
        if claim.modes and run.mode != claim.modes[0]:
            remarks.append(f"judged on mode={run.mode}")
        if claim.caveat:
            remarks.append(claim.caveat(self._of_seed(home, seed), run.group))
        return replace(main, verdict=verdict, remark="; ".join(filter(None, remarks)))

    def rule(self, rule: Rule, home: str, seed: Seed) -> Finding:
        """The finding on one seed. Its remark says why a value or an interval is missing, or that a margin decided."""
        selections = []
        for quantity in rule.quantities:
            study = quantity.study or home
            if study not in self.found:
                return Finding(Verdict.NOT_MEASURED, NO_DATA, f"run study={study}")
            if (run := _run_in(seed, quantity.modes)) is None:
                return Finding(Verdict.NOT_MEASURED, NO_DATA, f"needs a {quantity.modes[0]} run")
            rows = self._rows(quantity, study, run)
            if len(rows) > 1:
                names = [f"{study}/{name}" for name in flat_names(rows, self.studies[study].measures)]
                remark = f"its measure has {len(rows)} values, so name one, such as {', '.join(names[:MOST_NAMED])}"
                return Finding(Verdict.NOT_MEASURED, NO_DATA, remark)
            selections.append(rows)

        estimates = [as_estimate(rows) for rows in selections]
        estimate = estimates[0] if rule.minus is None else difference(*estimates)
        remark = ""
        if math.isnan(estimate.value):
            reasons = [detail for rows in selections for detail in rows[rows["value"].isna()].get("detail", [])]
            remark = "; ".join(filter(pd.notna, reasons)) or "the study found no data for it"
        elif math.isnan(estimate.low) and not rule.exact:
            remark = f"an interval needs {FEWEST_GROUPS} blocks"
        verdict = rule.verdict(estimate)
        if rule.margin and verdict != (without_margin := replace(rule, margin=0).verdict(estimate)):
            effect = "there is an effect, but it" if without_margin == Verdict.HOLDS else "any effect"
            remark = f"{effect} is within the margin of {rule.margin:g}"
        return Finding(verdict, estimate, remark)

    def describe(self, rule: Rule, home: str) -> str:
        """A rule's quantity in words."""
        words = [quantity.describe(self.studies[quantity.study or home].measures) for quantity in rule.quantities]
        modes = [quantity.modes[0] for quantity in rule.quantities if quantity.modes]
        if len(modes) == 2 and words[0] == words[1]:
            return f"{words[0]}, {modes[0]} minus {modes[1]}"
        return " minus ".join(words)

    def _of_seed(self, study: str, seed: Seed) -> Results:
        """They are kept, as pooling them takes time."""
        key = study, frozenset(seed)
        if key not in self._by_seed:
            self._by_seed[key] = self.found[study].only(seed)
        return self._by_seed[key]

    def _need(self, need: Rule | str, home: str, seed: Seed, needed_by: Sequence[str]) -> tuple[Rule, Finding]:
        if not isinstance(need, Claim | str):
            return need, self.rule(need, home, seed)
        claims = {claim.key: (claim, name) for name, study in self.studies.items() for claim in study.claims}
        claim, its_home = claims[id_of(need)]
        return claim, self.claim(claim, its_home, seed, needed_by)

    def _rows(self, quantity: Quantity, study: str, run: RunLabel) -> pd.DataFrame:
        """The run's estimates that fit the quantity."""
        estimates = self.found[study].estimates
        measures = self.studies[study].measures
        known = {flat(name) for name in (*measures, *estimates["measure"].unique())}
        if len(estimates) and flat(quantity.measure) not in known:
            raise unknown_name(f"measure of {study}, in a claim:", quantity.measure, known)
        return matching(quantity.among(estimates, measures), {"run": run.name})


def _run_in(seed: Seed, modes: Sequence[str]) -> RunLabel | None:
    """The run of the first of these modes that has one. With no mode, the run that the claim is about."""
    if not modes:
        return seed[0]
    return next((run for mode in modes for run in seed if run.mode == mode), None)


def _verdicts(parts: Sequence[tuple[Rule, Finding]]) -> set[Verdict]:
    return {finding.verdict for _, finding in parts}


def _combined(rules: set[Verdict], rivals: set[Verdict], needs: set[Verdict]) -> Verdict:
    if Verdict.UNDECIDED in needs:
        return Verdict.UNDECIDED
    for verdict in (Verdict.FAILS, Verdict.NOT_MEASURED, Verdict.UNDECIDED):
        if verdict in rules:
            return verdict
    if Verdict.CONFOUNDED in needs or rivals - {Verdict.HOLDS}:
        return Verdict.CONFOUNDED
    return Verdict.HOLDS


def _remark(role: str, part: Rule, finding: Finding) -> str:
    if math.isnan(finding.estimate.value):
        detail = finding.remark
    elif isinstance(part, Claim):
        detail = f"at {finding.estimate.value:.3g}"
    else:
        detail = f"at {finding.estimate.value:.3g}, and must be {part.bound}"
    return f"{role}: “{part.text}” ({finding.verdict}, {detail})"


def _seeds_by_label(claim: Claim, variant: str, every_run: Sequence[RunLabel]) -> dict[str, list[Seed]]:
    """The seeds behind each of the claim's rows for this variant, by what the row's `variant` says.

    That is one row, unless the claim names no mode and the analysis has several.
    """
    runs = [run for run in every_run if run.variant == variant]
    if not claim.modes and len({run.mode for run in every_run}) > 1:
        return {run.group: list(_seeds(run.mode, runs)) for run in runs}
    lead = _run_in(runs, claim.modes)
    return {variant: list(_seeds(lead.mode, runs)) if lead else []}


def _seeds(mode: str, runs: Sequence[RunLabel]) -> Iterator[Seed]:
    """Each run of one mode, followed by its partner in each other mode.

    Runs of one seed share their initial weights and their examples, so they are partners. The rest pair up in order.
    """
    own = [run for run in runs if run.mode == mode]
    own_seeds = {run.seed for run in own}
    others = [[run for run in runs if run.mode == other] for other in {run.mode for run in runs} - {mode}]
    unpaired = [iter([run for run in other if run.seed not in own_seeds]) for other in others]
    for run in own:
        partners = [
            next((partner for partner in other if partner.seed == run.seed), None) or next(rest, None)
            for other, rest in zip(others, unpaired, strict=True)
        ]
        yield [run, *filter(None, partners)]


def _seed_row(run: RunLabel, finding: Finding) -> Row:
    outcome = {"verdict": finding.verdict.value, "remark": finding.remark}
    return {"seed": run.seed, "run": run.name, **vars(finding.estimate), **outcome}


def _counted(findings: Sequence[Finding], seeds: Sequence[int]) -> Row:
    """A seed that could not be measured still counts among the n: a claim is about the recipe, failures included."""
    estimate = across_runs([finding.estimate for finding in findings if not math.isnan(finding.estimate.value)])
    verdicts = Counter(finding.verdict for finding in findings)
    commonest, times = verdicts.most_common(1)[0]
    agreed = times == len(findings) or binomial(times, len(findings)).low > 0.5
    share = binomial(verdicts[Verdict.HOLDS], len(seeds))
    remarks = [finding.remark for finding in findings]
    if len(set(remarks)) > 1:
        remarks = [f"seed {seed}: {remark}" for seed, remark in zip(seeds, remarks, strict=True) if remark]
    return {
        "value": estimate.value,
        "low": estimate.low,
        "high": estimate.high,
        "verdict": (commonest if agreed else Verdict.UNDECIDED).value,
        "remark": ". ".join(dict.fromkeys(remarks)),
        "holds_in": f"{verdicts[Verdict.HOLDS]} of {wording.counted(len(seeds), 'seed')}",
        "seeds_holding": verdicts[Verdict.HOLDS],
        "seeds": len(seeds),
        "share_low": share.low,
        "share_high": share.high,
        "n": estimate.n,
    }
