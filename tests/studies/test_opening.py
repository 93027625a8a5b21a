"""The opening names the heads that were planted, and says no more than the tables do."""

import re
from collections import Counter
from dataclasses import replace

import pandas as pd
import pytest
from planted import broad_counter, found, targeted_counter, untrained_counter
from support import STUDIES

from toylab.report import Account, Note, Table
from toylab.studies import ablation
from toylab.study import Results, stack
from toylab.study.description import Description
from toylab.study.page import claims, opening
from toylab.study.results import RunFacts, RunLabel
from toylab.study.verdicts import judge_studies
from toylab.study.worked_example import worked_example
from toylab.suite import suite_of


def seeds(*runs):
    """The results of several planted models, as if they were seeds of one recipe."""
    labels = [RunLabel(f"run{seed}", run.results.runs[0].mode, seed) for seed, run in enumerate(runs, start=1)]
    named = list(zip(labels, runs, strict=True))
    estimates = stack([run.estimates.assign(run=label.name) for label, run in named])
    return Results(labels, estimates, lambda name: stack([run.tables[name].assign(run=of.name) for of, run in named]))


def blocks_of(results):
    description = Description("title", "counting", [RunFacts(label, {}) for label in results.runs], {})
    return list(opening.in_brief(description, pd.DataFrame(), list(STUDIES.values()), {"ablation": results}))


def paragraph(results):
    (account,) = (block for block in blocks_of(results) if isinstance(block, Account))
    return " ".join(sentence for sentence, _ in account.sentences)


def test_the_planted_head_is_named_and_no_other():
    text = paragraph(found(broad_counter, "ablation").results)
    assert text.startswith("The answer relies on head L2H2: without it, 20% of cases are right.")
    # L2H4 breaks the format when zeroed, but it writes a constant.
    assert set(re.findall(r"L\dH\d", text)) == {"L2H2"}


@pytest.mark.parametrize(
    ("model", "needs", "decoy"),
    [
        (broad_counter, "The answer relies on head L2H2:", "B_h points at L3H2"),
        (targeted_counter, "The next needle relies most on head L", "T_h points at L3H1"),
    ],
)
def test_a_decoy_with_the_top_score_is_called_spare(model, needs, decoy):
    result = found(model, "ablation", decoy=True)
    text = paragraph(result.results)
    assert text.startswith(needs) and f"{decoy}, which is not needed by itself: without it, 100% are right." in text
    assert text.count(decoy[-4:]) == 1
    if model is targeted_counter:
        needed = result.rows("needed_heads").set_index("assay")["detail"].str.split()
        assert set(needed["next needle"]) == {"L2H2", "L3H3"} and needed["answer"] == ["L1H2"]


def test_a_verdict_on_a_decoy_bank_names_the_broad_head_that_matters():
    results = found(broad_counter, "ablation", decoy=True).results
    (claim,) = (claim for claim in STUDIES["ablation"].claims if claim.id == "broad_heads_matter")
    assert "attend to the needles do matter, as the answer needs L2H2" in claim.caveat(results, "nonthinking")


def test_heads_are_chosen_on_the_selection_split():
    rows = found(broad_counter, "ablation").tables["ablation_heads.csv"]
    estimates = pd.DataFrame(ablation.needed_heads.estimate(rows.assign(selection_loss=0.0)))
    assert estimates.loc[estimates["measure"] == "needed_heads", "value"].item() == 0


def test_an_untrained_model_has_no_head_named():
    text = paragraph(found(untrained_counter, "ablation", mode="nonthinking").results)
    assert "not shown to beat a constant guess" in text and not re.search(r"L\dH\d", text)


def test_seeds_keep_their_own_heads_and_a_failed_one_is_counted():
    runs = [found(broad_counter, "ablation"), found(broad_counter, "ablation", decoy=True)]
    text = paragraph(seeds(*runs, found(untrained_counter, "ablation", mode="nonthinking")))
    assert "In 2 of 3 seeds (1 did not beat a constant guess" in text
    assert "L2H2 (20%) in seed 1; L2H2 (20%) in seed 2." in text
    assert "is needed in 1 seed and is not needed by itself in 1 seed" in text


def test_a_large_model_is_described_by_its_top_heads_and_that_is_said(monkeypatch):
    monkeypatch.setattr(ablation, "FEW_HEADS", 0)
    context = broad_counter()
    tables, estimates = STUDIES["ablation"].run(replace(context, settings=replace(context.settings, heads=1)))
    results = Results([RunLabel("run", "nonthinking", 0)], estimates.assign(run="run"), tables.get)
    assert paragraph(results).startswith(
        "Without the heads that attention ranks first (L2H2), the answer is right in 20%"
    )
    assert "Others may matter more" in next(STUDIES["ablation"].doubts(results, "nonthinking"))


def test_the_opening_says_which_studies_would_explain_more():
    note = blocks_of(found(broad_counter, "ablation").results)[-1]
    assert isinstance(note, Note) and "study=discovery" in note.text and "study=ablation" not in note.text


@pytest.mark.parametrize("task", ["counting", "needles", "boxes"])
def test_a_paper_leads_with_five_or_six_findings(task):
    assert sum(claim.main for study in suite_of(task).studies.values() for claim in study.claims) in (5, 6)


def test_the_other_claims_are_folded_and_none_is_lost():
    results = found(broad_counter, "heads").results
    verdicts = judge_studies(list(STUDIES.values()), {"heads": results}, results.runs)
    main = {claim.text for claim in STUDIES["heads"].claims if claim.main}
    tables = [block for block in claims.show(verdicts, None, main) if isinstance(block, Table)]
    (shown,) = (table for table in tables if not table.folded)
    assert list(shown.rows["claim"]) == ["Non-thinking develops broad retrieval"]
    assert sorted(claim for table in tables for claim in table.rows["claim"]) == sorted(verdicts.summary["claim"])


def test_the_worked_example_has_varied_needles_whatever_the_model_answers():
    rows = [worked_example(context, True) for context in (broad_counter(), untrained_counter("nonthinking"))]
    assert rows[0]["prompt"] == rows[1]["prompt"] and rows[0]["correct"] and not rows[1]["correct"]
    assert Counter("".join(text for text, is_needle in rows[0]["prompt"] if is_needle)) == Counter("abc")
