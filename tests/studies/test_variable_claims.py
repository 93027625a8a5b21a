"""Each paper's claims about variables, on stated estimates. test_variables.py holds those to planted models."""

import pandas as pd
import pytest
from proofs import results_of, verdict_on

from toylab.methods.intervals import Estimate
from toylab.study import measured
from toylab.suite import suite_of

STUDIES = {task: suite_of(task).studies["variables"] for task in ("counting", "needles", "boxes")}
TRUE = {
    **{"interchange_accuracy": 0.9, "telling_accuracy": 0.9, "lead": 0.8, "natural_margin": 0.3},
    **{"goes_on": 0.9, "beyond_text": 0.8, "goes_back": 0.9},
}
HELD = {
    "interchange_accuracy": "does not hold",
    **dict.fromkeys(("telling_accuracy", "lead", "natural_margin"), "confounded"),
}
CARRIED = {"goes_on": "does not hold", "beyond_text": "confounded"}
# What each claim is about, and the verdict that it must get when one measure fails.
ABOUT = {
    "holds_index": ("thinking", "index", HELD),
    "carries_index": ("thinking", "index", CARRIED),
    "recomputes_index": ("thinking", "index", {"goes_back": "does not hold"}),
    "holds_running_count": ("nonthinking", "index", HELD),
    "holds_count_thinking": ("thinking", "count", HELD),
    "holds_count_nonthinking": ("nonthinking", "count", HELD),
    "holds_box": ("thinking", "box", HELD),
    "holds_final_contents": ("nonthinking", "contents", HELD),
    "holds_running_contents": ("thinking", "contents", HELD),
}


def verdict(study, claim, mode, variable, **changes):
    rows = [
        measured(measure, Estimate(value, value - 0.05, value + 0.05, 300), variable=variable)
        for measure, value in (TRUE | changes).items()
    ]
    case = results_of(study, {mode: ({}, pd.DataFrame(rows))})
    return verdict_on(case, claim.text, {study.name: study})["verdict"]


@pytest.mark.parametrize(
    ("study", "claim"),
    [pytest.param(study, claim, id=f"{task} {claim.id}") for task, study in STUDIES.items() for claim in study.claims],
)
def test_a_claim_holds_where_it_is_true_and_on_no_decoy(study, claim):
    mode, variable, decoys = ABOUT[claim.id]
    assert verdict(study, claim, mode, variable) == "holds"
    assert verdict(study, claim, mode, "another variable") == "not measured"
    assert {measure: verdict(study, claim, mode, variable, **{measure: -0.2}) for measure in decoys} == decoys
