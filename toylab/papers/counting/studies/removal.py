"""Does the answer need the count's subspace, more than another of the same size? Appendix D.3.

1. In each layer, take the three directions in which the counts' mean states at the answer query differ most.
2. Remove them, or as a control as much along three orthogonal directions, and let the model answer.
3. The excess error is the first removal's error less the control's.
"""

from collections.abc import Iterator
from typing import ClassVar

import pandas as pd

from toylab.methods import holm, mean_is_zero
from toylab.methods.intervals import NO_DATA, bootstrap_mean, proportion
from toylab.papers.counting.methods.findings import nonthinking
from toylab.papers.counting.methods.pathway import LEAST_ERROR, TRIAL, PathwayStudy, answer_subspaces, possible_counts
from toylab.papers.counting.methods.states import with_more_blocks
from toylab.study import (
    Block,
    Chart,
    Claim,
    Conditions,
    Context,
    Measure,
    NotMeasurable,
    Results,
    Row,
    Rule,
    Table,
    Tables,
    estimates,
    facets,
    measured,
    outcomes,
    stack,
    sweep,
)
from toylab.tasks import Span

ROWS = "removal.csv"
TESTS = "removal_tests.csv"
SIGNIFICANCE = 0.05

NEEDS_SUBSPACE = Claim(
    "The answer needs the count's subspace",
    nonthinking("late_excess_error"),
    above=LEAST_ERROR,
    needs=[Rule("The format survives", nonthinking("late_invalid"), below=outcomes.MOST_INVALID, exact=True)],
    id="answer_needs_subspace",
    phrase="the error added by removing the count's subspace, beyond removing another",
    paper="Figure 19B",
)


class Removal(PathwayStudy):
    name = "removal"
    title = "Removing the count subspace"
    claims = (NEEDS_SUBSPACE,)
    measures: ClassVar = {
        "excess_error": Measure(
            "the error without the count's subspace minus without an orthogonal one", by=["inputs", "layer"]
        ),
        "invalid": Measure("the share of invalid outputs", by=["layer", "removed"]),
        "late_excess_error": "the error without the count's subspace minus without an orthogonal one, in late layers",
        "late_invalid": "the share of invalid outputs without the count's subspace, in late layers",
    }

    def measure(self, context: Context) -> Tables:
        counts = possible_counts(context)
        prefixes = outcomes.through_answer_query(with_more_blocks(context).examples("evaluation"))
        prefixes = [example for example in prefixes if example.labels["count"] > min(counts)]
        conditions: Conditions = [
            ({"layer": layer, "removed": removed}, [subspace.removal("resid_post", Span.ANSWER_QUERY, layer, aligned)])
            for layer, subspace in answer_subspaces(context, context.swept_layers()).items()
            for removed, aligned in {"aligned": True, "orthogonal": False}.items()
        ]
        rows = sweep(
            context,
            prefixes,
            conditions,
            against_clean=lambda _, clean: {"clean_correct": clean["correct"], "clean_valid": clean["valid"]},
        )
        if not rows.pop("clean_valid").any():
            raise NotMeasurable("None of the model's clean answers is a number.")

        # As in the paper, an output that is no number is as far off as the largest count.
        distance = (rows["prediction"] - rows["count"]).abs().fillna(max(counts)).astype(float)
        rows["error"] = distance / rows["count"]
        return {ROWS: rows, TESTS: stack([_tests(_excess(kept), inputs) for inputs, kept in _populations(rows)])}

    def estimate(self, tables: Tables) -> Iterator[Row]:
        rows = tables[ROWS].assign(invalid=lambda rows: ~rows["valid"])
        for inputs, kept in _populations(rows):
            yield from estimates(_excess(kept), "excess_error", bootstrap_mean, by="layer", inputs=inputs)
        yield from estimates(rows, "invalid", proportion, by=["layer", "removed"], sort=True)

        # The later half of the layers is averaged, so that none is picked for its effect.
        late = rows[rows["layer"] >= rows["layer"].drop_duplicates().median()]
        yield from estimates(late[late["removed"] == "aligned"], {"late_invalid": "invalid"}, proportion)
        clean = rows.drop_duplicates("input").assign(correct=lambda rows: rows["clean_correct"])
        if outcomes.beats_chance(clean):
            by_trial = _excess(late).groupby(TRIAL, as_index=False)["excess_error"].mean()
            yield from estimates(by_trial, {"late_excess_error": "excess_error"}, bootstrap_mean)
        else:
            yield measured("late_excess_error", NO_DATA, detail=outcomes.AT_CHANCE)

    def show(self, results: Results) -> Iterator[Block]:
        rows = results.select("excess_error")
        rows = rows.assign(inputs=rows["inputs"] + " inputs")
        yield Chart(
            "removal",
            "Removal at the answer query (the paper's Figure 19B)",
            "The error when the three leading directions of the counts' means are removed, less that when as much "
            "is removed along orthogonal directions. Above zero, the answer uses that subspace.",
            "removal_summary.csv",
            facets(rows, "excess_error", x="layer", hue="inputs", ylabel="excess error, over the count"),
        )
        surviving = pd.DataFrame(
            {"run": run, "inputs": inputs, "layers": _surviving(tests), "n": f"{tests['n'].max()} blocks"}
            for (run, inputs), tests in results.table(TESTS).groupby(["run", "inputs"], sort=False)
        )
        yield Table(
            "Layers whose excess error survives Holm's correction",
            surviving,
            TESTS,
            "Two-sided t tests over the blocks' means, corrected across layers, at 5%.",
        )


def _populations(rows: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """All inputs, and then those that the clean run gets right, if there are any."""
    yield "all", rows
    if rows["clean_correct"].any():
        yield "correct", rows[rows["clean_correct"]]


def _excess(rows: pd.DataFrame) -> pd.DataFrame:
    """The `excess_error` of each input in each layer."""
    errors = rows.pivot(index=[*TRIAL, "layer"], columns="removed", values="error")
    return (errors["aligned"] - errors["orthogonal"]).reset_index(name="excess_error")


def _tests(excess: pd.DataFrame, inputs: str) -> pd.DataFrame:
    """For each layer, a t test of the blocks' mean excess errors."""
    means = excess.pivot_table("excess_error", index="block", columns="layer")
    p = [mean_is_zero(means[layer]) for layer in means]
    tests = pd.DataFrame({"inputs": inputs, "layer": means.columns, "excess_error": means.mean().to_numpy()})
    return tests.assign(p=p, p_holm=holm(p), n=len(means))


def _surviving(tests: pd.DataFrame) -> str | None:
    if tests["p_holm"].isna().all():
        return None
    layers = tests.loc[(tests["p_holm"] < SIGNIFICANCE) & (tests["excess_error"] > 0), "layer"]
    return " ".join(f"L{layer}" for layer in layers) or "none"
