"""Does a state copied from elsewhere take the count with it?"""

from collections.abc import Iterator

import pandas as pd

from toylab.methods.intervals import NO_DATA, paired_change, proportion
from toylab.report import Block, Chart
from toylab.studies import charts, outcomes
from toylab.studies.claims import Claim, Quantity
from toylab.studies.counting.transplant import counter
from toylab.studies.counting.transplant.answer import answer_transplants
from toylab.studies.results import Results, Tables
from toylab.studies.study import Context, Row, Study, measured, stack

PAIRS = ("all pairs", "same character")


def _over(control: str) -> Quantity:
    return Quantity("thinking", "counter_effect", pairs="all pairs", horizon=1, condition=control, scope="item")


class Transplant(Study):
    name = "transplant"
    title = "State transplants"
    spans = ("needle", "answer_query")
    counts_needles = True
    claims = (
        Claim("A counter state steers the trace", "0.383 [0.100, 0.660]", _over("self"), above=0),
        Claim("It does so beyond a random push", "0.160 [0.042, 0.290]", _over("orthogonal"), above=0),
        Claim(
            "A late answer state carries the answer, with Thinking",
            "1.00 (0% to 100%)",
            Quantity("thinking", "late_effect"),
            above=0,
        ),
        Claim(
            "A late answer state carries the answer, without Thinking",
            "0.55 (20% to 75%)",
            Quantity("nonthinking", "late_effect"),
            above=0,
        ),
    )

    def measure(self, context: Context) -> Tables:
        tables = {}
        if context.has("item_content"):
            with context.attempt("The counter-state transplant"):
                shifts = counter.logit_shifts(context)
                layer, qualified = counter.choose_layer(shifts)
                if not qualified:
                    context.notes.append(
                        f"No layer shifts the logits towards the source both ways. The best, L{layer}, is used."
                    )
                tables["transplant_selection.csv"] = shifts
                tables["transplant_counter.csv"] = stack(list(counter.continuations(context, layer)))
        with context.attempt("The answer-state transplant"):
            tables["transplant_answer.csv"] = stack(list(answer_transplants(context)))
            if tables["transplant_answer.csv"].empty:
                context.notes.append("The answer-state transplant was not measured. No source gives a valid answer.")
        return tables

    def estimate(self, tables: Tables) -> Iterator[Row]:
        if "transplant_counter.csv" in tables:
            rows = tables["transplant_counter.csv"]
            clean = rows.query("condition == 'clean' and horizon == 1")
            informative = len(clean) > 0 and outcomes.beats_chance(clean.assign(correct=clean["follows_target"]))
            yield from _counter_estimates(rows, PAIRS[0], informative)
            yield from _counter_estimates(rows[rows["same_character"]], PAIRS[1], informative)
        if "transplant_answer.csv" in tables:
            yield from _answer_estimates(tables["transplant_answer.csv"])

    def show(self, results: Results) -> Iterator[Block]:
        if groups := results.groups_with("follows_source"):
            figure, panels = charts.grid(len(groups), len(PAIRS), height=2.5)
            for group, row in zip(groups, panels, strict=True):
                for pairs, axes in zip(PAIRS, row, strict=True):
                    rows = results.select("follows_source", group=group, pairs=pairs, scope="item")
                    charts.lines(axes, rows, "horizon", "condition")
                    layers = ", ".join(rows["detail"].dropna()[:1])
                    charts.label(axes, f"{pairs}: {group} ({layers})", "items generated", "follows the source")
            yield Chart(
                "transplant_counter",
                "Counter-state transplants (the paper's Figure 40A)",
                "How often the trace goes on from the source item, where that differs from going on as before. A "
                "transplant moves content and progress together; on the right both items are the same character, "
                "so only progress moves.",
                "transplant_summary.csv",
                figure,
            )
        if groups := results.groups_with("agreement"):
            figure, panels = charts.grid(len(groups), 2, height=2.5)
            for group, row in zip(groups, panels, strict=True):
                for donor, axes in zip(("adjacent count", "same count"), row, strict=True):
                    charts.lines(axes, results.select("agreement", group=group, donor=donor), "layer", "scope")
                    charts.label(axes, f"donor of the {donor}: {group}", "layer", "agreement with the source")
            yield Chart(
                "transplant_answer",
                "Answer-state transplants (the paper's Figure 40C)",
                "How often the target takes on the source's clean prediction, teacher-forced. The last layer is "
                "trivial: the copied state goes straight to the output. For a one-token answer, copying all layers "
                "so far (cumulative) must equal copying the last of them (state); attention only shows which block "
                "brings the answer in. On the right the donor has the target's own count, so agreement should "
                "not rise.",
                "transplant_summary.csv",
                figure,
            )


def _counter_estimates(rows: pd.DataFrame, pairs: str, informative: bool) -> Iterator[Row]:
    """Replicates are averaged within a pair, pairs within an input, and then inputs."""
    for (scope, horizon), trials in rows.groupby(["scope", "horizon"], sort=False):
        shares = trials.pivot_table("follows_source", ["input", "d", "k"], "condition", sort=False).astype(float)
        inputs, keys = shares.index.get_level_values("input"), {"pairs": pairs, "scope": scope, "horizon": horizon}
        layer = f"L{trials['layer'].iloc[0]}"
        for condition in shares:
            share = proportion(shares[condition], inputs, within_groups=True)
            yield measured("follows_source", share, **keys, condition=condition, detail=layer)
        for control in shares.columns.intersection(["self", "orthogonal"]):
            change = paired_change(shares["transplant"] - shares[control], inputs, within_groups=True)
            reason = None if informative else outcomes.AT_CHANCE
            yield measured(
                "counter_effect", change if informative else NO_DATA, **keys, condition=control, detail=reason
            )


def _answer_estimates(rows: pd.DataFrame) -> Iterator[Row]:
    clean = rows[rows["donor"] == "none"]
    unpatched = proportion(clean["agrees"], clean["block"])
    for (donor, scope, layer), trials in rows[rows["donor"] != "none"].groupby(["donor", "scope", "layer"], sort=False):
        yield measured(
            "agreement", proportion(trials["agrees"], trials["block"]), donor=donor, scope=scope, layer=layer
        )
        if scope == "state" and len(correct := trials[trials["both_correct"]]):  # Eq. 6
            yield measured(
                "source_count_match", proportion(correct["agrees"], correct["block"]), donor=donor, layer=layer
            )
        if scope == "attention only":
            yield measured("agreement", unpatched, donor=donor, scope="clean", layer=layer)
    late = rows.query("donor == 'adjacent count' and scope == 'state' and layers_above == 1")
    informative = outcomes.beats_chance(clean.drop_duplicates("input"))
    yield outcomes.effect("late_effect", late, clean, informative, "agrees", ("block", "input", "source_count"))
