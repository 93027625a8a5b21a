"""Draws the problems of a task of one's own, checks each, and keeps the splits apart."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice
from numbers import Integral
from random import Random
from typing import Any

from toylab.errors import UserError
from toylab.tasks.custom import MOST_TOKENS, MOST_TRAINING_EXAMPLES, CustomTask, Problem, Tokens
from toylab.tasks.data import ATTEMPTS, USES, Use
from toylab.tasks.spans import Span
from toylab.tasks.task import SPLITS, Mode, Split
from toylab.tasks.vocabulary import COMMON_TAGS

TAGS = (*COMMON_TAGS, "<Sep>", "<Think>", "</Think>", "<Ans>")
RESERVED_LABELS = {
    *("input", "block", "run", "solution", "layer", "head", "value"),
    *("answer", "valid", "correct", "exact_trace"),
}
MARKED = set(Span)
MARKED_WITHOUT_A_TRACE = MARKED - {Span.TRACE, Span.ITEM, Span.ITEM_QUERY, Span.ITEM_CONTENT}


class Problems:
    def __init__(self, task: CustomTask) -> None:
        self.task = task
        self.tokens = list(dict.fromkeys(map(str, _at_most(MOST_TOKENS, task.tokens(), f"tokens of {task.name}"))))
        self._known = frozenset(self.tokens)

    def drawn(self, seed: str, size: int, use: Use) -> list[Problem]:
        """Problems for one use, at random. A fixed set is gone through whole before any of it comes again."""
        fixed = self.training if use == "training" else (self._listed or {}).get(use)
        if fixed:
            return [fixed[index] for index in choose(len(fixed), size, Random(seed))]
        return list(islice(self._stream(seed, use), size))

    def held_out(self, split: Split) -> list[Problem]:
        """A prompt that is drawn twice is kept once."""
        size = self.task.examples if split == "evaluation" else self.task.examples // 5
        if self._listed:
            return self._listed[split][:size]
        return list({_key(p): p for p in self.drawn(f"{self.task.seed} {split}", size, split)}.values())

    @cached_property
    def training(self) -> list[Problem] | None:
        """The training set, if it is fixed."""
        size = self.task.training_examples
        if size is None:
            return self._listed["training"] if self._listed else None
        problems = self._listed["training"][:size] if self._listed else self._different(size)
        if len(problems) < size:
            raise UserError(
                f"{self.task.name} has only {len(problems)} problems to train on. Lower task.training_examples."
            )
        return problems

    def check_unseen_by(self, trained: "Problems") -> None:
        """Other settings may deal fixed splits anew, and so hold out problems that a run was trained on."""
        if not trained.training:
            return
        seen = set(map(_key, trained.training))
        if leaked := [problem for split in SPLITS for problem in self.held_out(split) if _key(problem) in seen]:
            raise UserError(
                f"With those settings, {len(leaked)} held-out problems are ones that the model is trained on, such as "
                f"'{' '.join(leaked[0].prompt)}'. Change only settings that leave the splits as they are."
            )

    def checked(self, given: object) -> Problem:
        """A problem made of plain strings and numbers, which a run can store."""
        name = self.task.name
        if not isinstance(given, Problem):
            raise UserError(f"A method of {name} gave a {type(given).__name__}. Return a toylab.Problem.")
        problem = Problem(
            list(map(str, given.prompt)),
            _plain(given.answer),
            list(map(_plain, given.trace)),
            list(map(self._whole, given.needles)),
            {str(span): list(map(self._whole, places)) for span, places in given.spans.items()},
            {label: self._whole(value) for label, value in given.labels.items()},
        )
        if not problem.answer_tokens or not all(problem.steps):
            raise UserError(f"A problem of {name} has an empty answer or an empty step. Give it at least one token.")
        if unknown := {*problem.prompt, *problem.answer_tokens, *chain(*problem.steps)} - self._known:
            raise UserError(
                f"A problem of {name} has the token '{min(unknown)}'. Add that to its tokens, "
                "or if it is meant to be several, give it as a list."
            )
        if not all(0 <= i < len(problem.prompt) for i in chain(problem.needles, *problem.spans.values())):
            raise UserError(f"A problem of {name} has a needle or a span outside its prompt. Count from 0.")
        if problem.needles and problem.trace and len(problem.needles) != len(problem.trace):
            raise UserError(f"A problem of {name} needs one needle for each step of its trace, or none. Correct it.")
        check_names(problem, name)
        return problem

    def _whole(self, value: Any) -> int:
        if not isinstance(value, Integral):
            raise UserError(f"A problem of {self.task.name} has {value!r} as a label or an index. Use a whole number.")
        return int(value)

    def _stream(self, seed: str, use: Use) -> Iterator[Problem]:
        rng, misses = Random(seed), 0
        while misses < ATTEMPTS:
            problem = self.checked(self.task.sample(rng))
            if (found := self.task.split_of(problem)) not in USES:
                raise UserError(f"split_of of {self.task.name} gave {found!r}. Return one of: {', '.join(USES)}.")
            misses = 0 if found == use else misses + 1
            if found == use:
                yield problem
        raise UserError(
            f"The task has too few different inputs to keep its splits apart: none of {ATTEMPTS} was for {use}. "
            "Make it larger, or give it fixed_splits."
        )

    def _different(self, size: int) -> list[Problem]:
        """So many training problems with different prompts, or fewer once new ones stop coming."""
        found: dict[str, Problem] = {}
        repeats = 0
        for problem in self._stream(f"{self.task.seed} fixed", "training"):
            repeats = repeats + 1 if _key(problem) in found else 0
            found.setdefault(_key(problem), problem)
            if len(found) == size or repeats > ATTEMPTS + 10 * len(found):
                break
        return list(found.values())

    @cached_property
    def _listed(self) -> dict[Use, list[Problem]] | None:
        """The task's `fixed_splits`, each shuffled, so that any part of it is a fair sample."""
        name, rng = self.task.name, Random(f"{self.task.seed} splits")
        if (given := self.task.fixed_splits(rng)) is None:
            return None
        splits: dict[Use, list[Problem]] = {}
        use_by_prompt: dict[str, Use] = {}
        for use in USES:
            listed = _at_most(MOST_TRAINING_EXAMPLES, given.get(use, ()), f"problems of {name} for {use}")
            if not listed:
                raise UserError(f"fixed_splits of {name} has no problem for {use}. Fill each of: {', '.join(USES)}.")
            splits[use] = list(map(self.checked, rng.sample(listed, len(listed))))
            for problem in splits[use]:
                if (other := use_by_prompt.setdefault(_key(problem), use)) != use:
                    prompt = " ".join(problem.prompt)
                    raise UserError(f"fixed_splits of {name} has '{prompt}' for {other} and for {use}. Keep it in one.")
        return splits


def parts_of(problem: Problem, mode: Mode) -> tuple[list[str], list[str], list[str]]:
    """The prompt with the output's first tag, the rest of the trace, and the rest of the answer."""
    answer = [*problem.answer_tokens, "<EOS>"]
    if mode == "nonthinking":
        return ["<BOS>", *problem.prompt, "<Ans>"], [], answer
    trace = [token for step in problem.steps for token in ("<Sep>", *step)]
    return ["<BOS>", *problem.prompt, "<Think>"], [*trace, "</Think>", "<Ans>"], answer


def check_names(problem: Problem, task: str) -> None:
    """A label or a span with one of toylab's own names would be overwritten, or be taken for toylab's."""
    if taken := [label for label in problem.labels if label in RESERVED_LABELS or str(label).startswith("error_")]:
        raise UserError(f"The tables keep the column '{taken[0]}' for their own use. Rename that label of {task}.")
    marked = MARKED if problem.trace else MARKED_WITHOUT_A_TRACE
    if taken := [span for span in problem.spans if span in marked]:
        advice = "Give it as needles=" if taken[0] == Span.NEEDLE else "Rename it"
        raise UserError(f"A problem of {task} has a span '{taken[0]}', which toylab marks itself. {advice}.")


def choose(among: int, size: int, rng: Random) -> list[int]:
    """Indices of which none comes again before all have come."""
    rounds, rest = divmod(size, among)
    return [*range(among)] * rounds + rng.sample(range(among), rest)


def _key(problem: Problem) -> str:
    return repr(problem.prompt)


def _plain(tokens: object) -> Tokens:
    return list(map(str, tokens)) if isinstance(tokens, Sequence) and not isinstance(tokens, str) else str(tokens)


def _at_most(limit: int, things: Iterable[Any], what: str) -> list[Any]:
    if len(listed := list(islice(things, limit + 1))) > limit:
        raise UserError(f"There are over {limit:,} {what}, which is the limit. Give fewer.")
    return listed
