"""Proves a claim's rule: it holds on a case where it is true, and gets another verdict on each decoy.

A case is a function, best cached, that returns what `measured_on` or `estimated_from` does. Join the cases of several
studies with `|`, for a claim that needs another study's.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import pandas as pd

from toylab.study.results import Results, RunLabel
from toylab.study.verdicts import judge_studies


def results_of(study, found):
    """`found` has, for each mode, the tables and the estimates."""
    labels = [RunLabel(mode, mode, 0) for mode in found]
    estimates = pd.concat([rows.assign(run=mode) for mode, (_, rows) in found.items()], ignore_index=True)
    own = estimates[estimates["study"].isna()] if "study" in estimates else estimates
    assert set(own["measure"]) <= set(study.measures), f"{study.name} must declare its measures"

    def table(name):
        frames = [tables[name].assign(run=mode) for mode, (tables, _) in found.items() if name in tables]
        return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()

    return {study.name: Results(labels, estimates, table)}


def measured_on(study, **contexts):
    """Runs the study on a model for each mode: `measured_on(study, thinking=context)`."""
    return results_of(study, {mode: study.run(context) for mode, context in contexts.items()})


def estimated_from(study, **tables):
    """Lets the study estimate from its raw tables: `estimated_from(study, thinking={"heads.csv": rows})`."""
    return results_of(study, {mode: (own, pd.DataFrame(study.estimate(own))) for mode, own in tables.items()})


def verdict_on(case, claim, studies):
    """The claim's row of claims.csv. `studies` are all of the task's, by name."""
    runs = list(dict.fromkeys(run for results in case.values() for run in results.runs))
    (row,) = [row for row in _summary(tuple(studies.values()), _Case(case), tuple(runs)) if row["claim"] == claim]
    return row


class _Case(dict):
    """Cases with the very same results are judged once."""

    def __hash__(self):
        return hash(tuple(map(id, self.values())))

    def __eq__(self, other):
        return list(map(id, self.values())) == list(map(id, other.values()))


@functools.cache
def _summary(studies, case, runs):
    return judge_studies(studies, case, runs).summary.to_dict("records")


@dataclass(frozen=True)
class Proof:
    """`decoys` gives the verdict that each must get, so that none passes by being broken."""

    claim: str
    holds: Callable
    decoys: Mapping[Callable, str]

    def __str__(self):
        return self.claim

    def check(self, studies):
        assert self.decoys and "holds" not in self.decoys.values()
        for case, expected in {self.holds: "holds", **self.decoys}.items():
            row = verdict_on(case(), self.claim, studies)
            assert row["verdict"] == expected, (getattr(case, "__name__", case), row)


def unproven(studies, proofs):
    """The claims of these studies, given by name, that lack a proof. test_variable_claims.py has its study's."""
    claims = [claim.text for name, study in studies.items() if name != "variables" for claim in study.claims]
    return [claim for claim in claims if claim not in {proof.claim for proof in proofs}]
