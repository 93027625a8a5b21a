"""Checks aligned pairs, and defines the one metric of this package: the right tokens' logit less the wrong ones'."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from toylab.errors import NotMeasurable, UserError, unknown_name
from toylab.subject import Condition, Head, Subject
from toylab.subject.arguments import example_list, is_many, listed, names, require_subject, whole_numbers
from toylab.subject.interventions import head_list
from toylab.subject.places import padded
from toylab.tasks.example import Example
from toylab.tasks.spans import Span

LAST, REST = "last", "rest"
ROUNDING = 1e-3
"""A change in logits that is no larger may be rounding."""

TokenIds = Iterable[int | Iterable[int]] | int
"""For each example one token id or several, or one id for all examples."""
SpanPositions = dict[str, list[list[int]]]
"""For each span, its positions in each example."""


class Unpatchable(UserError, NotMeasurable):
    """These pairs cannot be patched in this model. A study notes it and goes on."""


@dataclass(frozen=True)
class Metric:
    """For each example, a weighted sum of a few logits after its last token."""

    tokens: Int[Tensor, "example token"]
    weights: Float[Tensor, "example token"]

    @classmethod
    def of(cls, subject: Subject, count: int, right: TokenIds, wrong: TokenIds | None, name: str = "right") -> "Metric":
        """The mean logit of the right tokens, less that of the wrong ones."""
        rights = _token_ids(subject, name, right, count)
        wrongs = [()] * count if wrong is None else _token_ids(subject, "wrong", wrong, count)
        tokens, weights = [], []
        for index, (good, bad) in enumerate(zip(rights, wrongs, strict=True)):
            if set(good) == set(bad):
                raise Unpatchable(
                    f"right[{index}] and wrong[{index}] are the same, so the metric cannot differ. Give two answers."
                )
            tokens.append([*good, *bad])
            weights.append([1 / len(good) for _ in good] + [-1 / len(bad) for _ in bad])
        table = padded(tokens, 0)
        return cls(table, torch.tensor([row + [0.0] * (table.shape[1] - len(row)) for row in weights]))

    def __getitem__(self, rows: Sequence[int] | slice) -> "Metric":
        return Metric(self.tokens[rows], self.weights[rows])

    def under(
        self, subject: Subject, examples: Sequence[Example], conditions: Sequence[Condition]
    ) -> Float[Tensor, "condition example"]:
        """Log-probabilities stand in for logits: their common shift cancels between right and wrong."""
        options = [[[token] for token in row] for row in self.tokens.tolist()]
        return (subject.score_each(examples, options, conditions) * self.weights).sum(dim=2)


@dataclass(frozen=True)
class Pairs:
    """Clean and corrupted examples of equal lengths, which end where the metric is taken."""

    clean: Sequence[Example]
    corrupted: Sequence[Example]
    metric: Metric

    @classmethod
    def checked(
        cls, subject: Subject, clean: Sequence[Example], corrupted: Sequence[Example], right: TokenIds, wrong: TokenIds
    ) -> "Pairs":
        clean, corrupted = checked_examples(subject, clean, "clean"), checked_examples(subject, corrupted, "corrupted")
        if len(clean) != len(corrupted):
            raise Unpatchable(f"There are {len(clean)} clean examples and {len(corrupted)} corrupted. Pair them up.")
        metric = Metric.of(subject, len(clean), right, wrong)
        corrupted = [_with_spans_of(one, other) for one, other in zip(clean, corrupted, strict=True)]
        clean = before_answers(clean, metric)
        twins = zip(clean, corrupted, before_answers(corrupted), strict=True)
        corrupted = [whole if len(whole.tokens) == len(one.tokens) else cut for one, whole, cut in twins]
        for index, (one, other) in enumerate(zip(clean, corrupted, strict=True)):
            if len(one.tokens) != len(other.tokens):
                raise Unpatchable(
                    f"The pairs do not align: clean[{index}] has {len(one.tokens)} tokens, and corrupted[{index}] "
                    f"has {len(other.tokens)}. Swap words only for words of as many tokens."
                )
            if one.tokens == other.tokens:
                raise Unpatchable(
                    f"clean[{index}] and corrupted[{index}] are the same, so the metric cannot differ. Change a token."
                )
        return cls(clean, corrupted, metric)

    def __len__(self) -> int:
        return len(self.clean)

    def only(self, rows: Sequence[int]) -> "Pairs":
        return Pairs([self.clean[row] for row in rows], [self.corrupted[row] for row in rows], self.metric[list(rows)])

    def changed(self) -> list[list[int]]:
        """For each pair, the positions whose tokens differ."""
        return [
            [position for position, token in enumerate(one.tokens) if token != other.tokens[position]]
            for one, other in zip(self.clean, self.corrupted, strict=True)
        ]

    def identify(self) -> pd.DataFrame:
        """The columns that begin a table with a row for each pair. If all share one group, each is its own block."""
        groups = [example.group for example in self.clean]
        return pd.DataFrame({"pair": range(len(self)), "block": groups if len(set(groups)) > 1 else range(len(self))})

    def ends(self, subject: Subject) -> tuple[Float[Tensor, " pair"], Float[Tensor, " pair"]]:
        """The metric on the clean inputs and on the corrupted ones."""
        clean, corrupted = (self.metric.under(subject, each, [[]])[0] for each in (self.clean, self.corrupted))
        require_a_difference(clean - corrupted)
        return clean, corrupted


def require_a_difference(gaps: Float[Tensor, " pair"]) -> None:
    """`gaps` are each pair's clean metric less its corrupted one."""
    if not math.isfinite(gaps.sum()):
        raise Unpatchable("The model's logits are not finite, so nothing can be patched. Use another checkpoint.")
    if gaps.abs().max() <= ROUNDING:
        raise Unpatchable(
            "The metric does not differ between the clean and the corrupted inputs, so there is nothing to explain. "
            "Corrupt something that the prediction after the last token depends on."
        )


def checked_examples(subject: Subject, examples: Any, name: str = "examples") -> list[Example]:
    require_subject(subject)
    if not (found := listed(examples, name)):
        raise Unpatchable("There are no examples. Give at least one.")
    return example_list(found, name)


def before_answers(examples: Sequence[Example], metric: Metric | None = None) -> list[Example]:
    """Cuts any example that holds its answer, as a task's own do, after the token that predicts the answer.

    What follows a finished output means nothing. But after a trace, the trace's first token could be meant, and if an
    example ends with its answer, the next token could. So those are cut only if the metric is about the answers.
    """
    finished = [index for index, example in enumerate(examples) if _is_finished(example)]
    cut = list(examples)
    for index in finished:
        cut[index] = examples[index].through(examples[index].ends(Span.ANSWER_QUERY)[0])

    def is_about_other_tokens(rows: list[int]) -> bool:
        if metric is None or not rows:
            return False
        answers = {examples[index].tokens[len(cut[index].tokens)] for index in rows}
        return answers.isdisjoint(metric.tokens[rows][metric.weights[rows] != 0].tolist())

    at_the_answer = [index for index in finished if examples[index].ends(Span.ANSWER)[-1] == _last(examples[index])]
    left_whole = set(at_the_answer if is_about_other_tokens(at_the_answer) else ())
    if is_about_other_tokens([index for index in finished if cut[index].output and index not in left_whole]):
        raise Unpatchable(
            "These examples hold their whole outputs, and the tokens to follow are not their answers. Cut each "
            "after the token from which the prediction is made, with example.prompt() or example.through(position)."
        )
    return [example if index in left_whole else cut[index] for index, example in enumerate(examples)]


def _last(example: Example) -> int:
    return len(example.tokens) - 1


def _with_spans_of(clean: Example, corrupted: Example) -> Example:
    """A corrupted example need have no spans, and must still be cut where its twin is."""
    if corrupted.spans.get(Span.ANSWER) or len(corrupted.tokens) != len(clean.tokens) or not _is_finished(clean):
        return corrupted
    return replace(clean, tokens=corrupted.tokens)


def _is_finished(example: Example) -> bool:
    answer = example.positions(Span.ANSWER)
    is_in_output = bool(answer) and example.prompt_length <= max(answer) <= _last(example)
    return is_in_output and any(end < _last(example) for end in example.ends(Span.ANSWER_QUERY)[:1])


def span_order(examples: Sequence[Example], spans: Sequence[str] | None) -> list[str]:
    """The spans asked for; by default all, the shortest first, so that a needle is not lost in its passage."""
    known = list(dict.fromkeys(name for example in examples for name in example.spans))
    if spans is None:
        return sorted(known, key=lambda name: sum(len(example.positions(name)) for example in examples))
    asked = names(spans, "spans")
    for name in asked:
        if name not in (*known, LAST, REST):
            raise Unpatchable(str(unknown_name("span", name, known)))
    return asked


def partition(examples: Sequence[Example], spans: Sequence[str] | None = None) -> SpanPositions:
    """Each token in one span: `last`, else the first of `spans` that holds it, else `rest`. Earlier spans go first."""
    spans = span_order(examples, spans)
    places: SpanPositions = {str(name): [[] for _ in examples] for name in (*spans, REST, LAST)}
    for row, example in enumerate(examples):
        owner = {position: name for name in reversed(spans) for position in example.positions(name) if name != LAST}
        owner[len(example.tokens) - 1] = LAST
        for position in range(len(example.tokens)):
            places[owner.get(position, REST)][row].append(position)
    return _in_reading_order(places)


def whole_spans(examples: Sequence[Example], spans: Sequence[str] | None = None) -> SpanPositions:
    """As `partition`, but each named span keeps all its tokens, so that spans may overlap."""
    asked = span_order(examples, spans)
    places = partition(examples, asked)
    whole = {
        str(name): [sorted(set(example.positions(name))) for example in examples]
        for name in asked
        if name not in (LAST, REST)
    }
    if spans is not None and whole and not any(map(any, whole.values())):
        raise Unpatchable(f"These examples have no token in {' or '.join(whole)}. Choose other spans.")
    return _in_reading_order(whole | {name: places[name] for name in (REST, LAST) if name in places})


def _in_reading_order(places: SpanPositions) -> SpanPositions:
    """Without the spans that have no token."""
    used = [name for name, rows in places.items() if any(rows)]
    return {name: places[name] for name in sorted(used, key=lambda name: (name == LAST, _centre(places[name])))}


def of_pairs(places: SpanPositions, rows: Sequence[int]) -> SpanPositions:
    """The positions in some of the pairs alone."""
    return {span: [positions[row] for row in rows] for span, positions in places.items()}


def spelled(example: Example, tokens: Sequence[int]) -> list[str]:
    """Tokens as text, or their ids if the example does not know its vocabulary."""
    return example.spell(tokens) if example.spell else [str(token) for token in tokens]


def _centre(rows: Sequence[Sequence[int]]) -> float:
    return sum(map(sum, rows)) / sum(map(len, rows))


def _token_ids(subject: Subject, name: str, given: Any, count: int) -> list[tuple[int, ...]]:
    if isinstance(given, set | frozenset):
        raise Unpatchable(f"{name} has an entry for each example in turn, and a set has no order. Give a list.")
    rows = listed(given, name) if is_many(given) else [given] * count
    if len(rows) != count:
        raise Unpatchable(f"There are {count} examples, and {name} has {len(rows)} entries. Give one for each.")
    ids = [tuple(whole_numbers(row, f"{name}, which must hold token ids,")) for row in rows]
    for index, row in enumerate(ids):
        if not row or not all(0 <= token < subject.vocabulary_size for token in row):
            raise Unpatchable(f"{name}[{index}] is {list(row)}. Give ids from 0 to {subject.vocabulary_size - 1}.")
    return ids


def known_heads(subject: Subject, heads: Any, name: str) -> list[Head]:
    found = head_list(heads, name)
    if unknown := [head for head in found if head not in subject.heads]:
        raise Unpatchable(f"There is no head {tuple(unknown[0])}. They run from L1H1 to {subject.heads[-1]}.")
    return found
