"""Refuses a problem that would be stored, scored or reported wrongly, and says what to change."""

from collections.abc import Collection, Sequence
from itertools import chain
from numbers import Integral
from typing import Any

from toylab.errors import UserError
from toylab.tasks.custom import Problem, Words
from toylab.tasks.spans import Span

RESERVED_LABELS = {
    *("input", "block", "run", "solution", "layer", "head", "value"),
    *("answer", "valid", "correct", "exact_trace"),
}
MARKED = set(Span)
MARKED_WITHOUT_A_TRACE = MARKED - {Span.TRACE, Span.ITEM, Span.ITEM_QUERY, Span.ITEM_CONTENT}


def checked_problem(given: object, task: str, tokens: Collection[str]) -> Problem:
    """The problem in plain strings and numbers, which a run can store."""
    if not isinstance(given, Problem):
        raise UserError(f"A method of {task} gave a {type(given).__name__}. Return a toylab.Problem.")

    def whole(value: Any) -> int:
        if not isinstance(value, Integral):
            raise UserError(f"A problem of {task} has {value!r} as a label or an index. Use a whole number.")
        return int(value)

    problem = Problem(
        prompt=list(map(str, given.prompt)),
        answer=_as_strings(given.answer),
        trace=list(map(_as_strings, given.trace)),
        needles=list(map(whole, given.needles)),
        spans={str(span): list(map(whole, places)) for span, places in given.spans.items()},
        labels={label: whole(value) for label, value in given.labels.items()},
    )
    answer, steps = problem.answer_tokens, problem.steps
    if not answer or not all(steps):
        raise UserError(f"A problem of {task} has an empty answer or an empty step. Give it at least one token.")
    if unknown := {*problem.prompt, *answer, *chain(*steps)}.difference(tokens):
        raise UserError(
            f"A problem of {task} has the token '{min(unknown)}'. Add that to its tokens, "
            "or if it is meant to be several, give it as a list."
        )
    if not _places_are_inside(problem):
        raise UserError(f"A problem of {task} has a needle or a span outside its prompt. Count from 0.")
    _check_needles(problem, f"A problem of {task}")
    _check_names(problem, task)
    return problem


def checked_text(given: object, task: str) -> Problem:
    """What `as_text` gave, whose tokens are pieces of text."""
    if not isinstance(given, Problem):
        raise UserError(f"as_text of {task} gave a {type(given).__name__}. Return a toylab.Problem.")
    pieces = [*given.prompt, *given.answer_tokens, *chain(*given.steps)]
    if not given.prompt or not all(isinstance(piece, str) and piece for piece in pieces):
        raise UserError(f"as_text of {task} gave a piece that is empty, or is no text. Make each a string.")
    if len("".join(given.answer_tokens).strip().splitlines()) != 1:
        raise UserError(f"as_text of {task} gave an answer that is not one line of text. Make it one.")
    if not _places_are_inside(given):
        raise UserError(f"as_text of {task} gave a needle or a span outside its prompt. Count its pieces from 0.")
    _check_needles(given, f"as_text of {task}")
    _check_names(given, task)
    return given


def is_reserved_label(label: str) -> bool:
    """Whether the tables have a column of that name for their own use."""
    return label in RESERVED_LABELS or str(label).startswith("error_")


def _check_needles(problem: Problem, source: str) -> None:
    needles, steps = len(problem.needles), len(problem.trace)
    if needles and steps and needles != steps:
        raise UserError(
            f"{source} needs one needle for each step of its trace, or none: it has {needles} for {steps}. "
            "Give the place that each step reads, which may repeat, and mark other places with spans."
        )


def _check_names(problem: Problem, task: str) -> None:
    """A label or a span with one of toylab's own names would be overwritten, or be taken for toylab's."""
    if taken := list(filter(is_reserved_label, problem.labels)):
        raise UserError(f"The tables keep the column '{taken[0]}' for their own use. Rename that label of {task}.")
    marked = MARKED if problem.trace else MARKED_WITHOUT_A_TRACE
    if taken := [span for span in problem.spans if span in marked]:
        advice = "Give it as needles=" if taken[0] == Span.NEEDLE else "Rename it"
        raise UserError(f"A problem of {task} has a span '{taken[0]}', which toylab marks itself. {advice}.")


def _places_are_inside(problem: Problem) -> bool:
    return all(0 <= place < len(problem.prompt) for place in chain(problem.needles, *problem.spans.values()))


def _as_strings(tokens: object) -> Words:
    return list(map(str, tokens)) if isinstance(tokens, Sequence) and not isinstance(tokens, str) else str(tokens)
