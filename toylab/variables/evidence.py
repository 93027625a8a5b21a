"""What a learnt subspace is held against, on pairs that its search did not see, and the rules of its verdict.

A high interchange accuracy has cheaper explanations than a variable, and each has a control:

- The input gives the expected tokens anyway, or its source does: `no_swap`, `source_alone`.
- Any subspace would do: `random_subspace`.
- The search can make a model say anything: `arbitrary_labels`, `untrained`.
- The subspace wakes a pathway that the model never uses: `natural_change`.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool

from toylab.methods import class_mean_directions
from toylab.study import Measure, Quantity, Row, Rule, as_estimate, estimates, intervals, measured
from toylab.study.claims import Verdict
from toylab.subject import Edit, Replace
from toylab.subject.resuming import CleanRuns
from toylab.variables.alignment import NATURAL_SHARE, WORKS, Interchange, Sample, Subspace, gives_expected, learn

CONTROLS = (
    *("no_swap", "source_alone", "whole_state", "random_subspace"),
    *("mean_difference", "natural_change", "arbitrary_labels", "untrained"),
)
MUST_BE_BEATEN = ("random_subspace", "arbitrary_labels", "untrained")

MEASURES = Measure.each(
    ["variable"],
    interchange_accuracy="share of pairs in which the swap gives what the algorithm expects",
    telling_accuracy="the same, on pairs in which neither input gives that by itself",
    lead="interchange accuracy less that of the best of a random subspace, arbitrary labels and the untrained model",
    natural_margin="accuracy of the natural change, less a third of the interchange accuracy",
) | {"control_accuracy": Measure("share of pairs in which a control gives the same", by=["variable", "control"])}


def rules(variable: str) -> list[Rule]:
    """The rule that a model holds a variable, and then those that exclude other explanations."""

    def rule(text: str, measure: str, above: float) -> Rule:
        return Rule(text, Quantity(f"variables/{measure}", variable=variable), above=above)

    return [
        rule("The swap gives what the algorithm expects", "interchange_accuracy", WORKS),
        rule("It does so where neither input would by itself", "telling_accuracy", WORKS),
        rule("A random subspace, arbitrary labels and an untrained model do worse", "lead", 0.1),
        rule("It works without waking a dormant pathway", "natural_margin", 0),
    ]


def judged(rule: Rule, found: pd.DataFrame) -> Verdict:
    """A rule's verdict on one variable's estimates in one run."""
    return rule.verdict(as_estimate(found[found["measure"] == rule.quantity.measure]))


def verdict(found: pd.DataFrame) -> tuple[Verdict, str]:
    """The verdict on one variable's estimates, as a claim with its `rules` would get it; and the rules left unmet."""
    main, *rivals = [(rule, judged(rule, found)) for rule in rules("")]
    unmet = [rule.text for rule, outcome in rivals if outcome != Verdict.HOLDS]
    if main[1] != Verdict.HOLDS or not unmet:
        return main[1], ""
    return Verdict.CONFOUNDED, f"Not shown: {'. '.join(unmet)}."


def trials(
    subspace: Subspace,
    training: Sample,
    evaluation: Sample,
    steps: int,
    values: Sequence[tuple[Hashable, Hashable]] | None,
    untrained: CleanRuns | None,
) -> pd.DataFrame:
    """For each evaluation pair, whether the `learned` swap gives what is expected, and whether each control does.

    `values` has the base's and the source's for each training pair. A control is left out if what it needs is None.
    """
    spot, pairs = subspace.spot, evaluation.pairs
    random = Subspace(spot, torch.randn(subspace.basis.shape, generator=torch.Generator().manual_seed(1)))
    subspaces = {"learned": subspace, "random_subspace": random}
    if values is not None:
        subspaces["mean_difference"] = _between_means(subspace, training, values)
    edits: dict[str, Edit] = {name: evaluation.swap(each) for name, each in subspaces.items()}
    edits["no_swap"] = evaluation.no_swap(spot)
    edits["whole_state"] = Replace(spot.site, evaluation.where(spot), spot.layer, evaluation.sources[spot])
    edits["natural_change"] = evaluation.natural_change(subspace, training)
    columns = dict(zip(edits, gives_expected(evaluation, list(edits.values())).numpy(), strict=True))

    sources = [replace(pair, base=pair.source, in_base=pair.in_source) for pair in pairs]
    alone = Sample.read(evaluation.runs, sources, [spot])
    columns["source_alone"] = gives_expected(alone, [alone.no_swap(spot)])[0].numpy()
    columns["arbitrary_labels"] = _relearnt(subspace, training.mismatched(), evaluation.mismatched(), steps)
    if untrained is not None:
        to_learn, to_report = (Sample.read(untrained, sample.pairs, [spot]) for sample in (training, evaluation))
        columns["untrained"] = _relearnt(subspace, to_learn, to_report, steps)
    return pd.DataFrame({"block": [pair.block for pair in pairs], **columns})


def stays_put(runs: CleanRuns, subspace: Subspace, alike: Sequence[Interchange]) -> pd.DataFrame:
    """For pairs whose inputs have the same value, and whose base gives what is expected: whether it still does."""
    if not alike:
        return pd.DataFrame()
    sample = Sample.read(runs, alike, [subspace.spot])
    clean, swapped = gives_expected(sample, [sample.no_swap(subspace.spot), sample.swap(subspace)]).numpy()
    return pd.DataFrame({"block": [pair.block for pair in alike], "stays_put": swapped})[clean]


def _between_means(like: Subspace, training: Sample, values: Sequence[tuple[Hashable, Hashable]]) -> Subspace:
    """As many of the main directions between the mean states of the variable's values."""
    in_order = pd.Series([*(base for base, _ in values), *(source for _, source in values)])
    states, classes = training.both(like.spot).flatten(1), torch.tensor(in_order.factorize()[0])
    return Subspace(like.spot, class_mean_directions(states, classes, len(like.basis)))


def _relearnt(like: Subspace, training: Sample, evaluation: Sample, steps: int) -> Bool[np.ndarray, " pair"]:
    """Whether a subspace that is learnt afresh, at the same spot and rank, gives what is expected."""
    subspace = learn(training, like.spot, len(like.basis), steps)
    return gives_expected(evaluation, [evaluation.swap(subspace)])[0].numpy()


def estimates_of(rows: pd.DataFrame, variable: str, is_output: bool) -> Iterator[Row]:
    """`MEASURES`, from one variable's `trials`. A source gives by itself a variable that `is_output`."""
    rows = rows.dropna(axis="columns", how="all").astype({"learned": float})
    yield from estimates(rows, {"interchange_accuracy": "learned"}, intervals.proportion, variable=variable)
    for control in (name for name in CONTROLS if name in rows):
        yield from estimates(
            rows, {"control_accuracy": control}, intervals.proportion, variable=variable, control=control
        )

    leads = [rows["learned"] - rows[control].astype(float) for control in MUST_BE_BEATEN if control in rows]
    least = intervals.least([intervals.paired_change(lead, rows["block"]) for lead in leads])
    yield measured("lead", replace(least, n=len(rows)), variable=variable)

    telling = rows[~rows[["no_swap"] if is_output else ["no_swap", "source_alone"]].astype(bool).any(axis="columns")]
    margin = telling["natural_change"].astype(float) - NATURAL_SHARE * telling["learned"]
    yield measured("telling_accuracy", intervals.proportion(telling["learned"], telling["block"]), variable=variable)
    yield measured("natural_margin", intervals.paired_change(margin, telling["block"]), variable=variable)
