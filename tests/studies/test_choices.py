from dataclasses import replace

import pandas as pd
import pytest
from planted import position_counter, targeted_counter
from scipy import stats
from support import STUDIES

from toylab.methods.intervals import paired_change
from toylab.papers.counting.studies import dynamics
from toylab.papers.counting.studies.transplant import choose_layer
from toylab.study.tables import matching


def test_a_score_that_never_rises_has_no_onset():
    rows = [
        {"study": "heads", "measure": "top_score", "score": score, "step": step, "value": value}
        for score, values in (("T_h", [0, 0.1, 0.8]), ("U_h", [0.01] * 3))
        for step, value in enumerate(values)
    ]
    estimates = pd.DataFrame(STUDIES["dynamics"].estimate({"dynamics.csv": pd.DataFrame(rows)}))
    assert matching(estimates, {"measure": "lag"})["value"].isna().tolist() == [True]


def test_two_checkpoints_say_nothing_of_what_came_first():
    rows = pd.DataFrame({"study": "heads", "measure": "top_score", "score": ["T_h", "U_h"] * 2})
    rows = rows.assign(step=[0, 0, 500, 500], value=[0, 0, 0.8, 0.5])
    lags = matching(pd.DataFrame(STUDIES["dynamics"].estimate({"dynamics.csv": rows})), {"measure": "lag"})
    assert lags["value"].isna().tolist() == [True, True]
    assert lags["detail"].str.contains("no checkpoint between").all()


def test_no_change_in_few_trials_is_not_certainty():
    bound = stats.binomtest(0, 20).proportion_ci(method="wilson").high
    estimate = paired_change([0] * 20, range(20))
    assert (estimate.low, estimate.value, estimate.high) == pytest.approx((-bound, 0, bound))


def test_the_top_head_is_chosen_on_the_selection_split():
    def table(first, second):
        rows = [{"block": i, "input": i, "head": h, "value": v} for i in range(4) for h, v in ((1, first), (2, second))]
        return pd.DataFrame(rows).assign(score="B_h", layer=1, chance=0.1, control=0.1, needles=3, coverage=1)

    estimates = pd.DataFrame(
        STUDIES["heads"].estimate({"heads.csv": table(0.2, 0.9), "heads_selection.csv": table(0.6, 0.5)})
    )
    assert matching(estimates, {"measure": "top_score"})[["detail", "value"]].to_numpy().tolist() == [
        ["L1H1", pytest.approx(0.2)]
    ]


@pytest.mark.parametrize(
    ("shifts", "expected"),
    [
        ({1: (1, 1), 2: (9.6, 9.6), 3: (10, 10)}, (2, True)),
        ({1: (30, -1), 2: (2, 2), 3: (1, 1)}, (2, True)),
        ({1: (-3, -3), 2: (4, -1)}, (2, False)),
    ],
)
def test_the_transplant_layer_follows_the_papers_rule(shifts, expected):
    rows = [
        {"layer": layer, "input": 0, "d": 6, "k": k, "shift": s}
        for layer, pair in shifts.items()
        for k, s in zip((5, 7), pair, strict=True)
    ]
    assert choose_layer(pd.DataFrame(rows)) == expected


def test_dynamics_keeps_the_final_layer_and_picks_its_peak_on_the_selection_split():
    def curve(values, **keys):
        return [{"step": 100 * i, "value": v, "low": v, "high": v, "n": 1, **keys} for i, v in enumerate(values)]

    running = {"study": "geometry", "target": "running index"}
    rows = [
        *curve([0, 0.1, 0.2, 0.8], study="heads", measure="top_score", score="T_h"),
        *curve([0, 0.4, 0.5, 0.6], study="heads", measure="top_score", score="U_h"),
        *curve([0.9, 0.9, 0.9, 0.1], **running, measure="by_layer", layer=1),
        *curve([0.1, 0.6, 0.8, 0.5], **running, measure="by_layer", layer=2),
        *curve([0.1, 0.7, 0.6, 0.9], **running, measure="cross_validated", layer=2),
        *curve([1, 1, 1, 0], **running, measure="is_chosen", layer=1),
        *curve([0, 0, 0, 1], **running, measure="is_chosen", layer=2),
    ]
    estimates = pd.DataFrame(STUDIES["dynamics"].estimate({"dynamics.csv": pd.DataFrame(rows)}))
    assert matching(estimates, {"measure": "ncc_at_final_layer"})["value"].tolist() == [0.1, 0.6, 0.8, 0.5]
    assert matching(estimates, {"measure": "lag"})["value"].tolist() == [200]

    def fall(at_the_end):
        counter = targeted_counter()
        checkpoints = {100: lambda: counter.subject, 300: lambda: at_the_end.subject}
        tokens = dynamics._index_readouts(replace(counter, checkpoints=checkpoints), pd.DataFrame(rows))
        return next(dynamics._fall_from_peak(tokens))

    assert fall(position_counter())["low"] > 0.3 and fall(position_counter())["detail"] == "from step 100"
    assert fall(targeted_counter())["value"] == 0
