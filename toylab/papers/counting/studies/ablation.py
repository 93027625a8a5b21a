"""Do the retrieval heads matter? Claims on the common `ablation` study.

It adds one measure, from Appendix D.3: how far an ablation moves the count.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import ClassVar

import pandas as pd

from toylab.methods.intervals import bootstrap_mean
from toylab.papers.counting.methods.findings import MARGIN, Mode, nonthinking, thinking
from toylab.studies.ablation import Ablation, needed_heads
from toylab.study import Claim, Measure, Quantity, Results, Row, Rule, Tables, estimates, matching, outcomes, wording


def _names_the_bank(results: Results, group: str) -> str:
    """Attention chose the bank, so a verdict on it says nothing of other heads that look at the needles."""
    bank = results.per_run("bank_effect", group=group, method="zero")
    remark = f"the bank is {wording.detail(results, 'bank_effect', group=group, method='zero')}"
    if bank.empty:
        return remark
    if not (bank["low"] > 0).all():
        remark += "; a bank that does no more harm than its controls need not be idle, as those may be needed too"
    run, assay = bank[["run", "assay"]].iloc[0]
    needed = needed_heads.names(results, "needed_heads", run, assay)
    retrievers = needed_heads.names(results, "needed_retrievers", run, assay)
    if retrievers:
        remark += f"; heads that attend to the needles do matter, as the {assay} needs {wording.listed(retrievers)}"
    if others := [head for head in needed if head not in retrievers]:
        remark += f"; the {assay} {'also ' * bool(retrievers)}needs {wording.listed(others)}, with a low score"
    return remark


def _names_the_method(removed: str, results: Results, group: str) -> str:
    method = wording.detail(results, "intact_invalid", group=group, removed=removed)
    return f"zeroing breaks the format, so this is of {method} ablation" if method in ("mean", "resample") else ""


def _about_the_bank(results: Results, group: str) -> str:
    return "; ".join(filter(None, [_names_the_method("bank", results, group), _names_the_bank(results, group)]))


def _turns_wrong(quantity: Quantity) -> Rule:
    return Rule("Well-formed outputs turn wrong", quantity, above=0)


def _format_survives(invalid: Quantity) -> Rule:
    return Rule("The format survives", invalid, below=outcomes.MOST_INVALID, exact=True)


def _bank_matters(text: str, mode: Mode, assay: str, *, needs: str, id: str, paper: str) -> Claim:
    """It has no margin: controls that are needed too would make needed heads look idle."""
    return Claim(
        text,
        mode("intact_effect", removed="bank"),
        above=0,
        beyond=[
            Rule("Mean ablation does harm too", mode("bank_effect", assay=assay, method="mean"), above=0),
            _turns_wrong(mode("intact_wrong_effect", removed="bank")),
        ],
        needs=[needs, _format_survives(mode("intact_invalid", removed="bank"))],
        caveat=_about_the_bank,
        id=id,
        phrase="accuracy lost without the heads that attention ranks first, beyond other heads of their layers",
        paper=paper,
    )


BROAD_TO_ANSWER = _bank_matters(
    "Broad heads matter to the answer",
    nonthinking,
    "answer",
    needs="broad_retrieval",
    id="broad_heads_matter",
    paper="0.08 (7% against 15%)",
)
TARGETED_TO_NEXT = _bank_matters(
    "Targeted heads matter to the next needle",
    thinking,
    "next needle",
    needs="targeted_retrieval",
    id="targeted_heads_matter",
    paper="0.08 (85% against 93%)",
)
TARGETED_TO_COUNT = Claim(
    "Targeted heads matter to the count",
    thinking("bank_final_effect", assay="next needle", method="zero"),
    above=0,
    beyond=[
        Rule("Mean ablation does harm too", thinking("bank_final_effect", assay="next needle", method="mean"), above=0),
        _turns_wrong(thinking("bank_wrong_effect", assay="next needle", method="zero")),
    ],
    needs=["targeted_retrieval", _format_survives(thinking("bank_final_invalid", assay="next needle", method="zero"))],
    caveat=_names_the_bank,
    id="targeted_heads_matter_to_count",
    phrase="final accuracy lost by zeroing the heads that attention ranks first, beyond other heads of their layers",
    paper="0.63 and 0.43",
)
SUCCESSOR_TO_COUNT = Claim(
    "The successor-like head matters to the count",
    thinking("intact_effect", removed="successor"),
    above=0,
    margin=MARGIN,
    beyond=[_turns_wrong(thinking("intact_wrong_effect", removed="successor"))],
    needs=["successor_attention", _format_survives(thinking("intact_invalid", removed="successor"))],
    caveat=partial(_names_the_method, "successor"),
    id="successor_head_matters",
    phrase="accuracy lost without the top head by U_h, beyond another head of its layer",
    paper="45% against 79% to 94%",
)


class CountingAblation(Ablation):
    measures: ClassVar = {
        **Ablation.measures,
        "count_change": Measure("the change in the answer, over the count", by=["assay", "method", "k", "role"]),
    }

    def estimate(self, tables: Tables) -> Iterator[Row]:
        yield from super().estimate(tables)
        rows = matching(tables.get("ablation.csv", pd.DataFrame()), {"assay": "answer"})
        if rows.empty:
            return
        clean_answers = rows[rows["role"] == "clean"].set_index("input")["prediction"]
        ablated = rows[rows["k"] > 0]
        change = ablated["prediction"] - ablated["input"].map(clean_answers)
        ablated = ablated.assign(count_change=change.abs() / ablated["count"])
        yield from estimates(ablated, "count_change", bootstrap_mean, by=["assay", "method", "k", "role"])


class ToyAblation(CountingAblation):
    tasks = ("counting",)
    claims = (BROAD_TO_ANSWER, TARGETED_TO_NEXT, SUCCESSOR_TO_COUNT)
    in_paper: ClassVar = {"ablation": "Figure 36", "ablation_successor": "Appendix G.4"}


class PretrainedAblation(CountingAblation):
    tasks = ("needles",)
    claims = (
        replace(BROAD_TO_ANSWER, paper="Figure 3C"),
        replace(TARGETED_TO_NEXT, paper="0.50 and 0.73"),
        TARGETED_TO_COUNT,
    )
    in_paper: ClassVar = {"ablation": "Figures 17 and 25"}
