"""What a learnt subspace is held against, on pairs that its search did not see, and the rules of its verdict.

A high interchange accuracy has cheaper explanations than a variable, and each has a control:

- The input gives the expected tokens anyway, or its source does: `no_swap`, `source_alone`.
- Any subspace would do: `random_subspace`.
- The search can make a model say anything: `arbitrary_labels`, `untrained`.
- The subspace wakes a dormant pathway (Makelov et al., "Is This the Subspace You Are Looking For?"). It then reads a
  direction that the model ignores, and writes to one along which no real state moves. `natural_change` reads the same
  coordinates, but moves the state as real states move with them, by least squares. That leaves such a pathway asleep.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from random import Random
from typing import Any

import pandas as pd
import torch

from toylab.study import Measure, Quantity, Row, Rule, as_estimate, estimates, intervals, measured
from toylab.study.claims import Verdict
from toylab.subject import Add, Edit, Replace, Subject
from toylab.variables.alignment import (
    Interchange,
    Spot,
    States,
    Subspace,
    base_states,
    gives_expected,
    learn,
    places_in_bases,
    source_states,
)

CONTROLS = (
    *("no_swap", "source_alone", "whole_state", "random_subspace"),
    *("mean_difference", "natural_change", "arbitrary_labels", "untrained"),
)
MUST_BE_BEATEN = ("random_subspace", "arbitrary_labels", "untrained")
NATURAL_SHARE = 1 / 3
"""In Makelov et al., the difference of means keeps 0.7 of a real subspace's accuracy, and the part of an illusory one
that the model reads keeps 0.16."""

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
        rule("The swap gives what the algorithm expects", "interchange_accuracy", 0.5),
        rule("It does so where neither input would by itself", "telling_accuracy", 0.5),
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
    subject: Subject,
    subspace: Subspace,
    training: Sequence[Interchange],
    evaluation: Sequence[Interchange],
    others: Mapping[str, Subspace] | None = None,
) -> pd.DataFrame:
    """For each evaluation pair, whether the `learned` swap gives what is expected, and whether each control does.

    `others` are further subspaces at the same spot, by the names of their columns.
    """
    spot, basis = subspace
    sources, bases = source_states(subject, evaluation, [spot])[spot], base_states(subject, evaluation, [spot])[spot]
    seen = torch.cat([read(subject, training, [spot])[spot] for read in (base_states, source_states)])
    random = Subspace(spot, torch.randn(basis.shape, generator=torch.Generator().manual_seed(1)))
    where = places_in_bases(evaluation, spot)

    subspaces = {"learned": subspace, "random_subspace": random, **(others or {})}
    conditions: dict[str, list[Edit]] = {name: [each.swap(evaluation, sources)] for name, each in subspaces.items()}
    conditions["no_swap"] = []
    conditions["whole_state"] = [Replace(spot.site, where, spot.layer, sources)]
    conditions["natural_change"] = [Add(spot.site, where, spot.layer, _natural(sources - bases, subspace, seen))]
    columns = dict(zip(conditions, gives_expected(subject, evaluation, list(conditions.values())).numpy(), strict=True))

    alone = [replace(pair, base=pair.source, in_base=pair.in_source) for pair in evaluation]
    columns["source_alone"] = gives_expected(subject, alone, [[]])[0].numpy()
    columns["arbitrary_labels"] = relearnt(subject, spot, len(basis), _mismatched(training), _mismatched(evaluation))
    return pd.DataFrame({"block": [pair.block for pair in evaluation], **columns})


def relearnt(
    subject: Subject, spot: Spot, rank: int, training: Sequence[Interchange], evaluation: Sequence[Interchange]
) -> Any:
    """For each evaluation pair, whether a subspace that is learnt afresh at this spot gives what is expected."""
    (subspace,) = learn(subject, training, [spot], [rank])
    swap = subspace.swap(evaluation, source_states(subject, evaluation, [spot])[spot])
    return gives_expected(subject, evaluation, [[swap]])[0].numpy()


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


def _natural(differences: States, subspace: Subspace, seen: States) -> States:
    """The change of state that goes, among the states `seen`, with each difference's coordinates in the subspace."""
    basis, states = subspace.basis.double(), seen.flatten(0, 1).flatten(1).double()
    states = states - states.mean(dim=0)
    directions = torch.linalg.pinv(states @ basis.T, rtol=1e-4) @ states
    return (differences.flatten(2).double() @ basis.T @ directions).float().view_as(differences)


def _mismatched(pairs: Sequence[Interchange]) -> list[Interchange]:
    """Each pair with another's source. What is expected still suits the base, but labels the source at random."""
    others = Random(0).sample(list(pairs), len(pairs))
    return [
        replace(pair, source=other.source, in_source=other.in_source) for pair, other in zip(pairs, others, strict=True)
    ]
