"""Judges every claim on every seed, and then counts the seeds."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import pandas as pd

from toylab.methods.intervals import NO_DATA, across_runs, binomial
from toylab.study.claims import Claim, Finding, Verdict
from toylab.study.results import Results, RunLabel
from toylab.study.study import Row, Study

HOW_TO_READ = (
    "Each seed gets a verdict of its own. A claim holds if the whole 95% interval of each of its rules is on the "
    "claimed side of the bound, does not hold if one is wholly on the other side, and is undecided otherwise. It is "
    "confounded if a rival explanation does as well, and not measured if there are no data, or no mechanism for it to "
    "be about. Several seeds share a verdict if all have it, or so many that the exact binomial interval of their "
    "share lies above one half."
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


def judge_studies(studies: Sequence[Study], found: Mapping[str, Results], runs: Sequence[RunLabel]) -> Verdicts:
    """The verdicts on the claims of the studies that were run.

    `found` has their results by name: `Results.empty(runs)` for a study that was run and measured nothing.
    `studies` are all of the task's, because a claim may need one of a study that was not run.
    """
    homes = {claim.text: study.name for study in studies for claim in study.claims}

    def apply(claim: Claim, seed: Sequence[RunLabel]) -> Finding:
        if (home := homes[claim.text]) not in found:
            return Finding(Verdict.NOT_MEASURED, NO_DATA, f"run study={home}")
        return claim.apply(found[home].only(seed), partial(apply, seed=seed))

    summary: list[Row] = []
    by_seed: list[Row] = []
    claims = [(study, claim) for study in studies if study.name in found for claim in study.claims]
    for variant in dict.fromkeys(run.variant for run in runs):
        for study, claim in claims:
            seeds = list(_seeds(claim, [run for run in runs if run.variant == variant]))
            findings = [apply(claim, seed) for seed in seeds] or [apply(claim, [])]
            name = {"variant": variant, "claim": claim.text}
            by_seed += [name | _seed_row(seed[0], finding) for seed, finding in zip(seeds, findings, strict=False)]
            summary.append(
                name
                | {"paper": claim.paper, "rule": claim.rule.bound}
                | _counted(findings, [seed[0].seed for seed in seeds])
                | {"study": study.name, "quantity": claim.rule.describe(study.measures)}
            )
    columns = ["variant", "claim", "seed", "run", "value", "low", "high", "n", "verdict", "remark"]
    return Verdicts(pd.DataFrame(summary), pd.DataFrame(by_seed, columns=columns))


def _seeds(claim: Claim, runs: Sequence[RunLabel]) -> Iterator[list[RunLabel]]:
    """Each run of the claim's mode, followed by its partner in each other mode.

    Runs of one seed share their initial weights and their examples, so they are partners. The rest pair up in order.
    """
    mode = next((mode for mode in claim.quantity.modes if any(run.mode == mode for run in runs)), None)
    own = [run for run in runs if run.mode == mode]
    others = [[run for run in runs if run.mode == other] for other in {run.mode for run in runs} - {mode}]
    spare = [iter([run for run in other if run.seed not in {run.seed for run in own}]) for other in others]
    for run in own:
        partners = [
            next((partner for partner in other if partner.seed == run.seed), None) or next(rest, None)
            for other, rest in zip(others, spare, strict=True)
        ]
        yield [run, *filter(None, partners)]


def _seed_row(run: RunLabel, finding: Finding) -> Row:
    outcome = {"verdict": finding.verdict.value, "remark": finding.remark}
    return {"seed": run.seed, "run": run.name, **vars(finding.estimate), **outcome}


def _counted(findings: Sequence[Finding], seeds: Sequence[int]) -> Row:
    """A seed that could not be measured still counts among the n: a claim is about the recipe, failures included."""
    estimate = across_runs([finding.estimate for finding in findings if not math.isnan(finding.estimate.value)])
    verdicts = Counter(finding.verdict for finding in findings)
    ((commonest, times),) = verdicts.most_common(1)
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
        "holds_in": f"{verdicts[Verdict.HOLDS]} of {len(seeds)} seed{'s' * (len(seeds) != 1)}",
        "seeds_holding": verdicts[Verdict.HOLDS],
        "seeds": len(seeds),
        "share_low": share.low,
        "share_high": share.high,
        "n": estimate.n,
    }
