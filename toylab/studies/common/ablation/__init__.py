"""Do the top heads matter more than other heads of their layers?"""

from collections.abc import Iterator

import pandas as pd

from toylab.methods.intervals import bootstrap_mean, proportion
from toylab.report import Block, Chart, Note, Table
from toylab.studies import charts, outcomes
from toylab.studies.claims import Claim, Quantity
from toylab.studies.common.ablation.assays import BREAKS_FORMAT, HeadAblations
from toylab.studies.results import Results, Tables, matching
from toylab.studies.study import Context, Row, Study, measured, stack

METHODS = ("zero", "mean")


def _bank_caveat(results: Results, group: str) -> str:
    """What makes the top four against their controls a weaker test than it sounds."""
    rows = matching(results.table("ablation.csv"), {"method": "zero", "k": 4})
    rows = rows[rows["run"].isin([run.name for run in results.runs if run.group == group])]
    selected, remarks = rows[rows["role"] == "selected"], []
    if shared := rows.loc[rows["role"] == "control", "selected"].max():
        remarks.append(f"controls share up to {shared:.0f} of the 4 heads")
    if selected["format_only"].max() or selected["valid"].mean() < 1 - BREAKS_FORMAT:
        remarks.append(f"the format breaks too: {1 - selected['valid'].mean():.0%} of outputs are invalid")
    return "; ".join(remarks)


class Ablation(Study):
    name = "ablation"
    title = "Head ablation"
    spans = ("passage", "needle", "answer_query")
    claims = (
        Claim(
            "Broad heads matter to the answer",
            "0.08 (7% against 15%)",
            Quantity("nonthinking", "effect", assay="answer", method="zero", k=4),
            above=0,
            caveat=_bank_caveat,
        ),
        Claim(
            "Targeted heads matter to the next needle",
            "0.08 (85% against 93%)",
            Quantity("thinking", "effect", assay="next needle", method="zero", k=4),
            above=0,
            caveat=_bank_caveat,
        ),
        Claim(
            "The successor-like head matters to the count",
            "45% against 79% to 94%",
            Quantity("thinking", "successor_effect"),
            above=0,
        ),
    )

    def measure(self, context: Context) -> Tables:
        ablations, tables = HeadAblations(context), {}
        with context.attempt("Ablation of the top heads"):
            tables["ablation.csv"], tables["ablation_format.csv"] = ablations.banks()
        with context.attempt("Self-repair"):
            tables["ablation_repair.csv"] = ablations.repair()
        if context.has("item"):
            tables["ablation_successor.csv"] = stack(list(ablations.successor()))
        return tables

    def estimate(self, tables: Tables) -> Iterator[Row]:
        if "ablation.csv" in tables:
            yield from _bank_estimates(tables["ablation.csv"])
            yield from _format_estimates(tables["ablation_format.csv"])
        if "ablation_repair.csv" in tables:
            for k, rows in tables["ablation_repair.csv"].groupby("k"):
                for part, values in (
                    ("lost", rows["removed"]),
                    ("regained", rows["ablated"] - rows["clean"]),
                ):
                    yield measured("repair", bootstrap_mean(values, rows["block"]), k=k, part=part)
        if "ablation_successor.csv" in tables:
            yield from _successor_estimates(tables["ablation_successor.csv"])

    def show(self, results: Results) -> Iterator[Block]:
        if groups := results.groups_with("accuracy"):
            yield _bank_chart(results, groups)
            yield _format_table(results)
        if groups := results.groups_with("repair"):
            yield Table(
                "Self-repair",
                charts.readable(results.select("repair"), ["group", "k", "part"]),
                "ablation_repair.csv",
                "The summed score that the top k heads had (lost), and the change in the summed score of the "
                "remaining heads in later layers once those are zeroed (regained), teacher-forced.",
            )
        if groups := results.groups_with("successor"):
            figure, panels = charts.grid(len(groups), 1)
            for group, (axes,) in zip(groups, panels, strict=True):
                charts.bars(axes, results.select("successor", group=group), "outcome", "role")
                charts.label(axes, group, y="share of outputs")
            yield Chart(
                "ablation_successor",
                "The successor-like head (the paper's Appendix G.4)",
                "Free-running outputs with the head of highest U_h zeroed in each generated item, against each "
                "other head of its layer. If it does work of its own, its bars are the lowest.",
                "ablation_summary.csv",
                figure,
            )


def _bank_estimates(rows: pd.DataFrame) -> Iterator[Row]:
    assay, clean = rows["assay"].iloc[0], rows[rows["role"] == "clean"]
    informative = outcomes.beats_chance(clean)
    for (method, k), bank in rows[rows["k"] > 0].groupby(["method", "k"], sort=False):
        keys = {"assay": assay, "method": method, "k": k}
        selected, control = (bank[bank["role"] == role] for role in ("selected", "control"))
        for role, part in (("selected", selected), ("control", control), ("clean", clean)):
            if len(part):
                yield from outcomes.rates(part, **keys, role=role)
            if len(part) and assay == "answer" and role != "clean" and "solution" not in part:
                before = part["input"].map(clean.set_index("input")["prediction"])
                change = ((part["prediction"] - before).abs() / part["count"]).astype(float)
                yield measured("count_change", bootstrap_mean(change, part["block"]), **keys, role=role)
        yield outcomes.effect("effect", control, selected, informative, **keys)


def _format_estimates(rows: pd.DataFrame) -> Iterator[Row]:
    breaking = rows[(rows["kind"] != "ordinary") & rows["clean_valid"]]
    for (head, method), part in breaking.groupby(["head", "method"]):
        measure, hits = (
            ("invalid_when_zeroed", ~part["valid"]) if method == "zero" else ("restored_by_constant", part["unchanged"])
        )
        yield measured(measure, proportion(hits.astype(float), part["block"]), head=head, detail=part["kind"].iloc[0])


def _successor_estimates(rows: pd.DataFrame) -> Iterator[Row]:
    clean, selected, control = (rows[rows["role"] == role] for role in ("clean", "selected", "control"))
    for role, part in rows.groupby("role", sort=False):
        shares = (
            part.groupby(["block", "input"])[["correct", "exact_trace", "valid"]].mean().astype(float).reset_index()
        )
        for outcome in ("correct", "exact_trace", "valid"):
            yield measured("successor", proportion(shares[outcome], shares["block"]), role=role, outcome=outcome)
    yield outcomes.effect("successor_effect", control, selected, outcomes.beats_chance(clean))


def _bank_chart(results: Results, groups: list[str]) -> Chart:
    figure, panels = charts.grid(len(groups), len(METHODS) + 1, height=2.5)
    for group, (*accuracies, invalid) in zip(groups, panels, strict=True):
        for method, axes in zip(METHODS, accuracies, strict=True):
            rows = results.select("accuracy", group=group, method=method)
            charts.lines(axes, rows, "k", "role")
            charts.label(axes, f"{group}: {method} ablation", "heads removed", f"{rows['assay'].iloc[0]} accuracy")
        rows = results.select("invalid", group=group, role="selected")
        charts.lines(invalid, rows, "k", "method")
        charts.label(invalid, "invalid outputs, selected heads", "heads removed", "share")
    return Chart(
        "ablation",
        "Removing the top heads (the paper's Figure 36)",
        "Heads are ranked by T_h if the trace names the needles, and otherwise by B_h. Controls have as many heads "
        "in each layer, with the least overlap. Where outputs turn invalid, the format broke, and not only the count.",
        "ablation_summary.csv",
        figure,
    )


def _format_table(results: Results) -> Block:
    rows = pd.concat([results.per_run("invalid_when_zeroed"), results.per_run("restored_by_constant")])
    if rows.empty:
        valid = matching(results.table("ablation_format.csv"), {"clean_valid": True})
        return Note(
            "No single head breaks the format when zeroed."
            if len(valid)
            else "No clean output is valid, so heads that break the format cannot be told apart."
        )
    return Table(
        "Heads that break the format",
        charts.readable(rows.sort_values(["run", "head"]), ["run", "head", "detail", "measure"]),
        "ablation_format.csv",
        "Zeroing one of these spoils most outputs. If a constant value vector restores the clean predictions, the "
        "head serves the format only, and no control set includes it.",
    )
