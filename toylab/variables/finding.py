"""`find_variable`: checks a user's pairs, holds some out, searches on the rest, and judges what it found."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any

import pandas as pd

from toylab.circuits.pairs import Metric, TokenIds, before_answers
from toylab.errors import UserError
from toylab.methods.intervals import FEWEST_GROUPS
from toylab.study import as_estimate
from toylab.study.claims import Verdict
from toylab.subject import EVERYWHERE, Positions, Read, Subject
from toylab.subject.arguments import is_many, listed, require_subject, token_ids, whole_number, whole_numbers
from toylab.subject.checks import checked_examples, checked_reads
from toylab.subject.places import Places
from toylab.subject.sites import PATTERN_SITES
from toylab.tasks.example import Example
from toylab.tasks.task import Decoding
from toylab.variables.alignment import RANKS, STEPS, Basis, Interchange, Sample, Spot, search
from toylab.variables.evidence import estimates_of, stays_put, trials, verdict

EVALUATION_SHARE, SELECTION_SHARE = 0.25, 0.15
FEWEST_PAIRS, MOST_STEPS = 20, 100_000
OUTPUT_SHARE = 0.8
"""If sources give what is expected by themselves in so many pairs, the hypothesis is about the output itself."""
NEEDED_FOR = {"values": "mean_difference", "untrained": "untrained"}

Passage = tuple[int, ...]


@dataclass(frozen=True, repr=False)
class FoundVariable:
    """The subspace that a search chose, and how it did on pairs that the search did not see."""

    site: str
    layer: int
    rank: int
    basis: Basis
    """Orthonormal rows, as `Swap` takes them."""
    accuracy: float
    interval: tuple[float, float]
    verdict: Verdict
    remark: str
    controls: dict[str, float]
    """The accuracy of each control, on the same pairs."""
    stays_put: float | None
    """The share of held-out bases whose output outlasts a swap from another input with the same value, if known."""
    search: pd.DataFrame
    """A row for each layer and rank, with its `accuracy` on the pairs that chose among them."""
    trials: pd.DataFrame
    """A row for each held-out `pair`: whether the `learned` swap gave what was expected, and each control."""

    def __repr__(self) -> str:
        low, high = self.interval
        lines = [
            f"Rank {self.rank} in {self.site} of L{self.layer}: {self.verdict}. {self.remark}".strip(),
            f"interchange accuracy  {self.accuracy:.2f} [{low:.2f}, {high:.2f}] on {len(self.trials)} held-out pairs",
            *(f"{name.replace('_', ' '):20}  {accuracy:.2f}" for name, accuracy in self.controls.items()),
        ]
        if self.stays_put is not None:
            lines.append(f"{'all else stays put':20}  {self.stays_put:.2f}")
        if lacking := [name for name, control in NEEDED_FOR.items() if control not in self.controls]:
            lines.append(f"For more controls, give {' and '.join(lacking)}.")
        return "\n".join(lines)


def find_variable(
    subject: Subject,
    base: Iterable[Example],
    source: Iterable[Example],
    expected: TokenIds,
    where: Positions = "answer_query",
    site: str = "resid_post",
    layers: Iterable[int] | int | None = None,
    ranks: Iterable[int] | int | None = None,
    *,
    values: Iterable[tuple[Hashable, Hashable]] | None = None,
    untrained: Subject | None = None,
    steps: int = STEPS,
) -> FoundVariable:
    """Find the smallest subspace that holds a variable, by distributed alignment search.

    A quarter of the pairs are held out, and no subspace is learnt or chosen on their prompts. The variable holds if
    the swap works in over half of them, and is confounded if a control explains that as well.

    Args:
        subject: The model.
        base: The inputs that are edited, each cut after the token from which the prediction is made. One that holds
            its whole output is cut at its answer query. A few hundred make a good search.
        source: For each, the input that gives its value of the variable, cut likewise. It may have another length.
        expected: For each pair, the token id that base should give once it has source's value; or several in a row.
        where: A span's name, for the last token that has it in each input. Or positions for each pair, in both.
        site: The activation to search. `embed` is the token itself, and `state` a recurrent layer's.
        layers: By default, all that have the site.
        ranks: By default 1, 2, 3, 4, 8 and 16.
        values: For each pair, the variable's value in its base and in its source. They add two controls: the
            difference of means, and whether all else `stays_put`.
        untrained: The model before training, as `run.untrained` or `lm.untrained()` is. The search must do worse on it.
        steps: Of gradient descent, for the subspace and for each control that is learnt.

    Returns:
        The `layer`, the `rank` and the `basis`; the held-out `accuracy`, by the argmax over the whole vocabulary; the
        `verdict`; and the `controls`.

    >>> run = toylab.load_run("reference/counting/nonthinking")
    >>> examples = run.task.examples("evaluation")[:200]
    >>> base, source = examples[:100], examples[:99:-1]
    >>> counts = [example.output[0] for example in source]
    >>> found = toylab.find_variable(run.subject, base, source, counts, layers=4, ranks=4)
    >>> found.basis.shape, found.accuracy > found.controls["random_subspace"]
    (torch.Size([4, 64]), True)
    """
    require_subject(subject)
    pairs = _checked_pairs(subject, base, source, expected, where)
    (place,) = pairs[0].in_base
    spots = [Spot(site, place, layer) for layer in _checked_layers(subject, site, layers)]
    rows = _split(pairs)
    ranks = _checked_ranks(subject, pairs[0], spots[0], ranks)
    values, steps = _checked_values(values, len(pairs)), _checked_steps(steps)
    _check_untrained(untrained, subject, site)
    sites = [(site, spot.layer) for spot in spots]
    runs = subject.clean_runs(sites)
    training, selection, evaluation = (Sample.read(runs, [pairs[row] for row in part], spots) for part in rows)

    subspace, tried = search(training, selection, ranks, steps)
    of_training = values and [values[row] for row in rows[0]]
    untrained_runs = untrained.clean_runs(sites) if untrained else None
    tested = trials(subspace, training, evaluation, steps, of_training, untrained_runs)
    alike = _alike(subject, evaluation.pairs, [values[row] for row in rows[2]]) if values else []
    unmoved = stays_put(runs, subspace, alike)
    is_output = bool(tested["source_alone"].mean() >= OUTPUT_SHARE)
    table = pd.DataFrame(estimates_of(tested, "", is_output))
    of_controls = table["control"].notna()
    outcome, remark = verdict(table)
    if is_output:
        remark += " The sources give what is expected by themselves, so the variable cannot be told from the output."
    accuracy = as_estimate(table[table["measure"] == "interchange_accuracy"])
    return FoundVariable(
        site=site,
        layer=subspace.spot.layer,
        rank=len(subspace.basis),
        basis=subspace.basis,
        accuracy=float(accuracy.value),
        interval=(float(accuracy.low), float(accuracy.high)),
        verdict=outcome,
        remark=remark.strip(),
        controls=table[of_controls].set_index("control")["value"].astype(float).to_dict(),
        stays_put=float(unmoved["stays_put"].mean()) if len(unmoved) else None,
        search=tried,
        trials=tested.assign(pair=rows[2]),
    )


def _checked_pairs(subject: Subject, base: Any, source: Any, expected: Any, where: Any) -> list[Interchange]:
    bases, sources = (
        checked_examples(base, subject.backend, "base"),
        checked_examples(source, subject.backend, "source"),
    )
    due = listed(expected, "expected") if is_many(expected) else [expected] * len(bases)
    if not len(bases) == len(sources) == len(due):
        raise UserError(f"There are {len(bases)} bases, {len(sources)} sources and {len(due)} expected. Pair them up.")
    if len(bases) < FEWEST_PAIRS:
        raise UserError(f"{len(bases)} pairs are too few to hold some out. Give {FEWEST_PAIRS}, or better hundreds.")
    due = [tuple(token_ids(tokens, "expected", subject.vocabulary_size)) for tokens in due]
    if not all(due):
        raise UserError(f"expected[{due.index(())}] is empty. Give each pair a token id, or several in a row.")

    bases = before_answers(bases, Metric.of(subject, len(bases), [tokens[0] for tokens in due], None, "expected"))
    sources = before_answers(sources)
    where = Read("embed", where).where
    place = str(where) if isinstance(where, str) else "the given positions"
    columns = (
        bases,
        sources,
        due,
        _positions(bases, where, "base"),
        _positions(sources, where, "source"),
        _blocks(bases),
    )
    return [
        Interchange(base, source, tokens, {place: in_base}, {place: in_source}, block)
        for base, source, tokens, in_base, in_source, block in zip(*columns, strict=True)
    ]


def _positions(examples: Sequence[Example], where: Any, name: str) -> list[list[int]]:
    if where == EVERYWHERE or not isinstance(where, str | Sequence):
        raise UserError("A variable is looked for at a span's name, or at positions for each pair.")
    rows = [[position for position in row if position >= 0] for row in Places(examples).table(where).tolist()]
    if not all(rows):
        raise UserError(f"{name}[{rows.index([])}] has no token at that place. Leave out such pairs.")
    if isinstance(where, str):
        return [[max(row)] for row in rows]
    if len({len(row) for row in rows}) > 1:
        raise UserError("where must give every pair the same number of positions.")
    return rows


def _blocks(bases: Sequence[Example]) -> list[int]:
    """The bases' own groups, if the held-out pairs will have enough for an interval; or else one for each prompt."""
    if len({base.group for base in bases}) >= 2 * FEWEST_GROUPS / EVALUATION_SHARE:
        return [base.group for base in bases]
    numbers: dict[Passage, int] = {}
    return [numbers.setdefault(_passage(base), len(numbers)) for base in bases]


def _checked_layers(subject: Subject, site: str, layers: Any) -> list[int]:
    if site in (*PATTERN_SITES, "logits"):
        raise UserError(f"The site '{site}' has no subspace to swap. Use one such as resid_post, z or neurons.")
    if layers is None:
        # A site that no layer has is still asked for, so that it is refused with the reason.
        layers = (subject.layers_with(site) if isinstance(site, str) else []) or [1]
    chosen = sorted(set(whole_numbers(layers, "layers")))
    if not chosen:
        raise UserError("layers is empty. Name at least one, or leave it out for all.")
    checked_reads({str(layer): Read(site, EVERYWHERE, layer) for layer in chosen}, subject.backend)
    return chosen


def _checked_ranks(subject: Subject, pair: Interchange, spot: Spot, ranks: Any) -> Sequence[int]:
    if ranks is None:
        return RANKS
    chosen = sorted(set(whole_numbers(ranks, "ranks")))
    size = subject.run([pair.base], {"state": Read(spot.site, [[0]], spot.layer)})["state"].numel()
    if not chosen or not 1 <= chosen[0] <= chosen[-1] <= size:
        raise UserError(f"The site '{spot.site}' has {size} numbers, so ranks go from 1 to {size}, unlike {chosen}.")
    return chosen


def _checked_values(values: Any, pairs: int) -> list[tuple[Hashable, Hashable]] | None:
    if values is None:
        return None
    rows = [listed(row, "values") for row in listed(values, "values")]
    if len(rows) != pairs or any(len(row) != 2 for row in rows):
        raise UserError(f"values needs the base's and the source's for each of the {pairs} pairs, as zip gives them.")
    if not all(isinstance(value, Hashable) and pd.notna(value) for row in rows for value in row):
        raise UserError("Each of the values must be a number, a string or a tuple.")
    return [(base, source) for base, source in rows]


def _checked_steps(steps: Any) -> int:
    if not 1 <= (count := whole_number(steps, "steps")) <= MOST_STEPS:
        raise UserError(f"steps goes from 1 to {MOST_STEPS:,}, unlike {count}.")
    return count


def _check_untrained(untrained: Any, subject: Subject, site: str) -> None:
    def shape(model: Subject) -> tuple[object, ...]:
        return model.layers_with(site), model.width, model.heads_per_layer, model.vocabulary_size, model.max_positions

    if untrained is not None and not (isinstance(untrained, Subject) and shape(untrained) == shape(subject)):
        raise UserError("untrained must be a Subject of the same shape as the model, such as run.untrained.")


def _alike(
    subject: Subject, pairs: Sequence[Interchange], values: Sequence[tuple[Hashable, Hashable]]
) -> list[Interchange]:
    """Each base with another pair's source of the same value, if there is one. Its own output is then expected."""
    givers = defaultdict(list)
    for pair, (_, of_source) in zip(pairs, values, strict=True):
        givers[of_source].append(pair)
    outputs = subject.generate([pair.base for pair in pairs], Decoding(max(len(pair.expected) for pair in pairs)))
    rng, alike = Random(0), []
    for pair, (of_base, _), output in zip(pairs, values, outputs, strict=True):
        if others := [giver for giver in givers[of_base] if _passage(giver.source) != _passage(pair.base)]:
            giver = rng.choice(others)
            alike.append(
                replace(pair, source=giver.source, in_source=giver.in_source, expected=output[: len(pair.expected)])
            )
    return alike


def _split(pairs: Sequence[Interchange]) -> tuple[list[int], list[int], list[int]]:
    """The pairs to learn on, to choose on and to report on. The last have no prompt in common with the others.

    A pair with only one of its prompts held out fits neither side, and so is not used.
    """
    ends = [(_passage(pair.base), _passage(pair.source)) for pair in pairs]
    touching = defaultdict(list)
    for row, passages in enumerate(ends):
        for passage in set(passages):
            touching[passage].append(row)

    held_out: set[Passage] = set()
    evaluation: list[int] = []
    for passage in _neighbours_first(ends, touching):
        if len(evaluation) >= EVALUATION_SHARE * len(pairs):
            break
        held_out.add(passage)
        evaluation += [row for row in touching[passage] if held_out.issuperset(ends[row])]

    training = [row for row, passages in enumerate(ends) if held_out.isdisjoint(passages)]
    Random(0).shuffle(training)
    to_choose = round(SELECTION_SHARE * min(len(pairs), len(training) / (1 - EVALUATION_SHARE)))
    if len(training) - to_choose < FEWEST_PAIRS // 4:
        raise UserError(
            "The pairs share their prompts so much that, with some held out, too few are left to learn on. "
            "Use more different bases and sources."
        )
    return training[to_choose:], training[:to_choose], sorted(evaluation)


def _neighbours_first(ends: Sequence[tuple[Passage, Passage]], touching: dict[Passage, list[int]]) -> Iterator[Passage]:
    """The prompts in a fixed random order, but each followed by those it is paired with, so that few pairs are cut."""
    waiting = Random(0).sample(list(touching), len(touching))
    given = set()
    while waiting:
        if (passage := waiting.pop()) not in given:
            given.add(passage)
            yield passage
            waiting += [other for row in touching[passage] for other in ends[row]]


def _passage(example: Example) -> Passage:
    return example.tokens[: example.prompt_length]
