import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from toylab.errors import UserError
from toylab.methods.intervals import Estimate, across_runs, binomial, wilson
from toylab.study.claims import Claim, Quantity, Rule
from toylab.study.results import Results, RunLabel
from toylab.study.study import Study
from toylab.study.verdicts import judge_studies

NAN = math.nan
YES, NO, MAYBE = 0.5, -0.5, 0.0


class Plain(Study):
    name = "plain"
    measures = {"m": "the measure", "other": "another"}  # noqa: RUF012
    measure = estimate = show = None


def results(measure="m", **values):
    runs = [(RunLabel(f"{mode}{s}", mode, s), v) for mode, seeds in values.items() for s, v in enumerate(seeds)]
    rows = [
        {"run": run.name, "measure": measure, "value": v, "low": v - 0.03, "high": v + 0.04, "n": 9} for run, v in runs
    ]
    return Results([run for run, _ in runs], pd.DataFrame(rows), pd.DataFrame)


def judged(claim, found):
    verdicts = judge_studies([Plain().judging(claim)], {"plain": found}, found.runs)
    return verdicts.summary.iloc[0], verdicts.by_seed


def positive(**options):
    return Claim("positive", Quantity("m", "thinking"), above=0, **options)


OTHER = Rule("the other is positive", Quantity("other", "thinking"), above=0)
GAP = Claim("gap", Quantity("m", "thinking"), minus=Quantity("m", "nonthinking"), above=0)


@pytest.mark.parametrize(
    ("low", "high", "above", "below"),
    [
        (0.6, 0.7, "holds", "does not hold"),
        (0.3, 0.4, "does not hold", "holds"),
        (0.4, 0.6, "undecided", "undecided"),
        (NAN, NAN, "undecided", "undecided"),
    ],
)
def test_a_verdict_needs_the_whole_interval(low, high, above, below):
    estimate, quantity = Estimate(0.55, low, high, 1), Quantity("m", "thinking")
    assert Rule("", quantity, above=0.5).verdict(estimate) == above
    assert Rule("", quantity, below=0.5).verdict(estimate) == below
    assert Rule("", quantity, above=0.5, exact=True).verdict(estimate) == "holds"


@pytest.mark.parametrize(
    ("value", "verdict", "remark"),
    [
        (0.0, "does not hold", "any effect is within the margin of 0.1"),
        (0.05, "does not hold", "there is an effect, but it is within the margin of 0.1"),
        (0.08, "holds", ""),
        (-0.2, "does not hold", ""),
    ],
)
def test_an_effect_within_the_margin_counts_as_none(value, verdict, remark):
    row, _ = judged(positive(margin=0.1), results(thinking=[value]))
    assert (row["verdict"], row["remark"]) == (verdict, remark)
    mirrored = Estimate(-value, -value - 0.04, -value + 0.03, 9)
    assert Rule("", "m", below=0, margin=0.1).verdict(mirrored) == verdict


def test_a_margin_decides_nothing_that_the_interval_leaves_open():
    assert positive(margin=0.1).verdict(Estimate(0, -0.11, 0.11, 9)) == "undecided"
    with pytest.raises(UserError, match="margin"):
        positive(margin=-0.1)


@pytest.mark.parametrize(
    ("role", "main", "other", "verdict"),
    [
        *((role, YES, YES, "holds") for role in ("also", "beyond", "needs")),
        ("also", YES, NO, "does not hold"),
        ("also", MAYBE, NO, "does not hold"),
        ("also", YES, MAYBE, "undecided"),
        ("also", YES, NAN, "not measured"),
        ("beyond", YES, NO, "confounded"),
        ("beyond", YES, MAYBE, "confounded"),
        ("beyond", YES, NAN, "confounded"),
        ("beyond", NO, NO, "does not hold"),
        ("needs", YES, NO, "not measured"),
        ("needs", NO, NO, "not measured"),
        ("needs", NO, MAYBE, "undecided"),
        ("needs", NAN, YES, "not measured"),
    ],
)
def test_further_rules(role, main, other, verdict):
    first, second = results(thinking=[main]), results("other", thinking=[other])
    both = Results(first.runs, pd.concat([first.estimates, second.estimates]), pd.DataFrame)
    row, _ = judged(positive(**{role: (OTHER,)}), both)
    assert row["verdict"] == verdict
    assert (OTHER.text in row["remark"]) == (other != YES)
    assert ("must be above 0" in row["remark"]) == (other in (NO, MAYBE))


def test_a_claim_needs_that_of_another_study_in_the_same_seed():
    mechanism, second = positive(), Plain()
    second.name = "second"
    about_it = Claim("about it", Quantity("other", "thinking"), above=0, needs=(mechanism,))
    studies = [Plain().judging(mechanism), second.judging(about_it)]
    found = {"plain": results(thinking=[YES, NO]), "second": results("other", thinking=[YES, YES])}
    seeds = judge_studies(studies, found, found["plain"].runs).by_seed
    assert list(seeds["verdict"]) == ["holds", "does not hold", "holds", "not measured"]
    unrun, row = judge_studies(studies, {"second": found["second"]}, found["plain"].runs).summary.to_dict("records")
    assert row["verdict"] == "not measured" and "run study=plain" in row["remark"]
    assert (unrun["verdict"], unrun["remark"]) == ("not measured", "run study=plain")


@pytest.mark.parametrize(
    ("values", "verdict", "holding"),
    [
        ([YES] * 3, "holds", 3),
        ([YES] * 4 + [NO], "undecided", 4),
        ([YES] * 9 + [NO], "holds", 9),
        ([NO] * 2, "does not hold", 0),
        ([YES, NAN, NAN], "undecided", 1),
        ([NAN] * 2, "not measured", 0),
    ],
)
def test_seeds_are_judged_one_by_one_and_then_counted(values, verdict, holding):
    row, seeds = judged(positive(), results(thinking=values))
    assert (row["verdict"], row["holds_in"]) == (verdict, f"{holding} of {len(values)} seeds")
    assert list(seeds["verdict"] == "holds") == [value == YES for value in values]
    assert row["share_high"] == pytest.approx(stats.beta.ppf(0.975, holding + 1, max(len(values) - holding, 1e-9)))


@pytest.mark.parametrize("seeds", [2, 5, 10])
def test_the_interval_over_seeds_covers_what_it_says(seeds):
    intervals = [binomial(k, seeds) for k in range(seeds + 1)]
    for share in np.linspace(0.02, 0.98, 25):
        covering = [k for k, interval in enumerate(intervals) if interval.low <= share <= interval.high]
        assert stats.binom.pmf(covering, seeds, share).sum() >= 0.95


def test_a_share_over_bimodal_seeds_stays_a_share():
    seeds = [wilson(np.arange(100) < right) for right in (100, 99, 100, 12, 98)]
    assert across_runs(seeds) == Estimate(pytest.approx(0.818), seeds[3].low, 1, 500)
    assert results(thinking=[0.4, NAN, 0.6]).pooled[["value", "runs"]].to_numpy().tolist() == [[0.5, 2]]


def test_modes_are_compared_seed_by_seed():
    row, seeds = judged(GAP, results(thinking=[0.9, 0.5, 0.7], nonthinking=[0.8, 0.48]))
    assert list(seeds["verdict"]) == ["holds", "undecided", "not measured"]
    assert seeds[["low", "high"]].to_numpy()[1] == pytest.approx([-0.03, 0.07])
    assert row["remark"] == "seed 2: needs a nonthinking run"
    assert row["quantity"] == "the measure, thinking minus nonthinking"


def test_a_missing_mode_is_named_and_a_second_choice_is_too():
    row, seeds = judged(positive(), results(nonthinking=[YES]))
    assert (row["verdict"], row["remark"], len(seeds)) == ("not measured", "needs a thinking run", 0)
    row, _ = judged(Claim("", Quantity("m", ("thinking", "bullet")), above=0), results(bullet=[YES]))
    assert (row["verdict"], row["remark"]) == ("holds", "judged on mode=bullet")


def test_a_mistyped_measure_is_an_error():
    mistyped = positive(also=(Rule("", Quantity("otter", "thinking"), above=0),))
    with pytest.raises(UserError, match=r"no measure otter\. Did you mean other"):
        Plain().judging(mistyped)
    with pytest.raises(UserError, match="no measure otter"):
        type("Mistaken", (Plain,), {"claims": (mistyped,)})
