"""Do the top heads matter more than other heads of their layers?"""

from collections.abc import Iterator
from typing import ClassVar

import pandas as pd

from toylab.methods.intervals import NO_DATA, bootstrap_mean, proportion
from toylab.studies.ablation.assays import HeadAblations
from toylab.study import (
    Block,
    Chart,
    Context,
    Note,
    Results,
    Row,
    Study,
    Table,
    Tables,
    charts,
    matching,
    measured,
    outcomes,
    stack,
    wording,
)
from toylab.study.outcomes import MOST_INVALID
from toylab.tasks.spans import Span

METHODS = ("zero", "mean")


class Ablation(Study):
    name = "ablation"
    title = "Head ablation"
    spans = (Span.NEEDLE, Span.ANSWER_QUERY)
    measures: ClassVar = {
        **outcomes.RATES,
        "effect": "accuracy without control heads minus without the top k",
        "bank_effect": "accuracy without control heads minus without the top bank",
        "bank_wrong_effect": "well-formed wrong outputs without the top bank minus without control heads",
        "bank_final_effect": "final accuracy without control heads minus without the top bank",
        "bank_accuracy": "accuracy without the top bank, or without its controls",
        "bank_invalid": "the share of invalid outputs without the top bank",
        "bank_final_invalid": "the share of outputs with no final answer without the top bank",
        "invalid_when_zeroed": "the share of outputs made invalid by zeroing the head",
        "restored_by_constant": "the share of predictions restored by a constant",
        "repair": "summed attention score",
        "successor": "the share of outputs",
        "successor_effect": "accuracy without another head of its layer minus without the top head by U_h",
        "successor_wrong_effect": "well-formed wrong outputs without the top head by U_h minus without another",
    }

    def measure(self, context: Context) -> Tables:
        ablations, tables = HeadAblations(context), {}
        with context.attempt("Ablation of the top heads"):
            tables["ablation.csv"], tables["ablation_format.csv"] = ablations.banks()
        with context.attempt("Self-repair"):
            tables["ablation_repair.csv"] = ablations.repair()
        if context.has(Span.ITEM) and context.has(Span.ITEM_QUERY):
            with context.attempt("Ablation of the successor-like head"):
                tables["ablation_successor.csv"] = stack(list(ablations.successor()))
        return tables

    def estimate(self, tables: Tables) -> Iterator[Row]:
        if "ablation.csv" in tables:
            yield from _dose_estimates(tables["ablation.csv"])
            yield from _bank_estimates(tables["ablation.csv"])
        if "ablation_format.csv" in tables:
            yield from _format_estimates(tables["ablation_format.csv"])
        if "ablation_repair.csv" in tables:
            for k, rows in tables["ablation_repair.csv"].groupby("k"):
                for part, values in {"lost": rows["removed"], "regained": rows["ablated"] - rows["clean"]}.items():
                    yield measured("repair", bootstrap_mean(values, rows["block"]), k=k, part=part)
        if "ablation_successor.csv" in tables:
            yield from _successor_estimates(tables["ablation_successor.csv"])

    def findings(self, results: Results, group: str) -> Iterator[str]:
        keys = {"group": group, "method": "zero"}
        if not wording.has_value(effect := results.select("bank_effect", **keys)):
            return
        zeroed, zeroed_control, at_mean, at_mean_control = (
            wording.percent(results.select("bank_accuracy", group=group, method=method, role=role))
            for method in METHODS
            for role in ("selected", "control")
        )
        sentence = (
            f"With {wording.detail(results, 'bank_effect', **keys)} zeroed, the {effect['assay'].item()} is right in "
            f"{zeroed} of cases, against {zeroed_control} with as many other heads zeroed. Holding them at their mean "
            f"instead gives {at_mean} against {at_mean_control}."
        )
        if (invalid := results.select("bank_invalid", **keys))["value"].item() >= MOST_INVALID:
            sentence += f" Zeroing breaks the format too: {wording.percent(invalid)} of outputs are invalid."
        yield sentence

    def show(self, results: Results) -> Iterator[Block]:
        if groups := results.groups_with("accuracy"):
            yield _dose_chart(results, groups, self.cited("ablation", "Removing the top heads"))
            shown = ("bank_effect", "bank_wrong_effect", "bank_final_effect", "bank_invalid")
            banks = pd.concat(map(results.select, shown))
            banks = banks.sort_values("group", kind="stable").rename(columns={"detail": "bank"})
            yield Table(
                "The largest bank with controls of its own",
                charts.readable(banks, ["group", "assay", "method", "bank"], self.measures),
                "ablation_summary.csv",
                "The bank is the most top heads that all show some retrieval, and for which each layer still has as "
                "many others to be their controls. "
                "Zeroing also moves the stream off its usual values, so an effect that is gone under mean ablation "
                "need not be the heads' own.",
            )
            yield self._format_table(results)
        if len(repair := results.select("repair")):
            yield Table(
                "Self-repair",
                charts.readable(repair, ["group", "k", "part"], self.measures),
                "ablation_repair.csv",
                "The summed score that the top k heads had (lost), and the change in the summed score of the "
                "remaining heads in later layers once those are zeroed (regained), teacher-forced.",
            )
        if groups := results.groups_with("successor"):
            figure, panels = charts.grid(len(groups), 1)
            for group, (axes,) in zip(groups, panels, strict=True):
                charts.bars(axes, results.select("successor", group=group), "outcome", "role")
                charts.label(axes, group, "outcome", "share of outputs")
            yield Chart(
                "ablation_successor",
                self.cited("ablation_successor", "The successor-like head"),
                "Free-running outputs with the head of highest U_h zeroed in each generated item, against each "
                "other head of its layer. If it does work of its own, its bars are the lowest.",
                "ablation_summary.csv",
                figure,
            )

    def _format_table(self, results: Results) -> Block:
        rows = pd.concat([results.per_run("invalid_when_zeroed"), results.per_run("restored_by_constant")])
        if rows.empty:
            if matching(results.table("ablation_format.csv"), {"clean_valid": True}).empty:
                return Note("No clean output is valid, so heads that break the format cannot be told apart.")
            return Note("No single head breaks the format when zeroed.")
        rows = rows.sort_values(["run", "head"]).rename(columns={"detail": "serves"})
        return Table(
            "Heads that break the format",
            charts.readable(rows, ["run", "head", "serves"], self.measures),
            "ablation_format.csv",
            "Zeroing one of these spoils most outputs. If a constant value vector restores the clean predictions, the "
            "head serves the format only, and no control set includes it.",
        )


def _by_role(rows: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    return rows[rows["role"] == "selected"], rows[rows["role"] == "control"]


def _dose_estimates(rows: pd.DataFrame) -> Iterator[Row]:
    """Every size of bank, with the controls that overlap it least."""
    assay, clean = rows["assay"].iloc[0], rows[rows["role"] == "clean"]
    informative, clean_rates = outcomes.beats_chance(clean), list(outcomes.rates(clean, role="clean"))
    for (method, k), bank in rows[rows["k"] > 0].groupby(["method", "k"], sort=False):
        keys = {"assay": assay, "method": method, "k": k}
        for role, part in bank.groupby("role", sort=False):
            yield from outcomes.rates(part, **keys, role=role)
        yield from (rate | keys for rate in clean_rates)
        selected, control = _by_role(bank)
        yield outcomes.effect("effect", control, selected, informative, **keys)


def _bank_estimates(rows: pd.DataFrame) -> Iterator[Row]:
    """The largest bank of retrieval heads whose controls share no head with it.

    Other heads would bring damage of their own, to the bank or to its controls.
    """
    assay, informative = rows["assay"].iloc[0], outcomes.beats_chance(rows[rows["role"] == "clean"])
    apart = rows[((rows["role"] == "selected") | (rows["selected"] == 0)) & (rows["k"] <= rows["retrievers"])]
    largest = apart.loc[apart["role"] == "control", "k"].max()
    for method in METHODS:
        keys = {"assay": assay, "method": method}
        if pd.isna(largest):
            yield measured("bank_effect", NO_DATA, **keys, detail="the top head's layer has no other head")
            continue
        selected, control = _by_role(matching(apart, {"k": largest, "method": method}))
        heads = _listed(selected["heads"].iloc[0].split()) if largest <= 8 else f"the top {largest} heads"
        yield from ({"detail": heads} | row for row in outcomes.damage(selected, control, informative, "bank_", **keys))
        if "final_correct" in rows:
            yield outcomes.effect("bank_final_effect", control, selected, informative, "final_correct", **keys)
            yield measured("bank_final_invalid", proportion(~selected["final_valid"], selected["block"]), **keys)
        yield measured("bank_invalid", proportion(~selected["valid"], selected["block"]), **keys)
        for role, part in (("selected", selected), ("control", control)):
            yield next(outcomes.rates(part, **keys, role=role)) | {"measure": "bank_accuracy"}


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _format_estimates(rows: pd.DataFrame) -> Iterator[Row]:
    breaking = rows[(rows["kind"] != "ordinary") & rows["clean_valid"]]
    for (head, method), part in breaking.groupby(["head", "method"]):
        measure, hits = (
            ("invalid_when_zeroed", ~part["valid"]) if method == "zero" else ("restored_by_constant", part["unchanged"])
        )
        yield measured(measure, proportion(hits.astype(float), part["block"]), head=head, detail=part["kind"].iloc[0])


def _successor_estimates(rows: pd.DataFrame) -> Iterator[Row]:
    shown = ["correct", "exact_trace", "valid"]
    for role, part in rows.groupby("role", sort=False):
        shares = part.groupby(["block", "input"])[shown].mean().astype(float).reset_index()
        for outcome in shown:
            yield measured("successor", proportion(shares[outcome], shares["block"]), role=role, outcome=outcome)
    selected, control = _by_role(rows)
    yield from outcomes.damage(selected, control, outcomes.beats_chance(rows[rows["role"] == "clean"]), "successor_")


def _dose_chart(results: Results, groups: list[str], title: str) -> Chart:
    figure, panels = charts.grid(len(groups), len(METHODS) + 1, height=2.5)
    for group, (*accuracies, invalid) in zip(groups, panels, strict=True):
        for method, axes in zip(METHODS, accuracies, strict=True):
            rows = results.select("accuracy", group=group, method=method)
            charts.lines(axes, rows, "k", "role")
            charts.label(axes, f"{group}: {method} ablation", "heads removed", f"{rows['assay'].iloc[0]} accuracy")
        rows = results.select("invalid", group=group, role="selected")
        charts.lines(invalid, rows.assign(method=rows["method"] + " ablation"), "k", "method")
        charts.label(invalid, f"{group}: selected heads", "heads removed", "share of invalid outputs")
    return Chart(
        "ablation",
        title,
        "Heads are ranked by T_h if the trace names the needles, and otherwise by B_h. Controls have as many heads "
        "in each layer, and overlap a large bank where they must. Where outputs turn invalid, the format broke.",
        "ablation_summary.csv",
        figure,
    )
