"""Draws the problems of a task of one's own, and sees that no prompt is both trained on and held out.

What a prompt is for is decided in one of three ways:

1. `fixed_splits` lists the problems of each use.
2. `split_of` says it of each problem that `sample` draws. By default, that is a hash of the prompt.
3. The first levels of a task that grows have so few prompts that a hash may hold out none. Theirs are dealt in turn.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import cycle, islice
from random import Random
from typing import Any

from toylab.errors import UserError
from toylab.settings import parse_settings, plain
from toylab.tasks.custom import MOST_TOKENS, MOST_TRAINING_EXAMPLES, CustomTask, Problem
from toylab.tasks.custom.checks import checked_problem
from toylab.tasks.data import ATTEMPTS, SPLITS, USES, Split, Use

FEW_PROMPTS = 500
"""A level with fewer different prompts has them dealt."""
DEALING: tuple[Use, ...] = (
    *("training", "evaluation", "selection", "training"),
    *("training", "evaluation", "training", "training"),
)
"""Even two prompts give one to test on. A quarter are for evaluation, to bring a small level nearer to its share."""
MOST_LEVELS = 10_000
COMPARED = 2000
"""So many training problems are searched for held-out prompts, where a rule of the user's makes the splits."""


class Problems:
    """With the problems that a run was `trained` on, these are for testing it, and keep to its splits."""

    def __init__(self, task: CustomTask, trained: "Problems | None" = None) -> None:
        self.task, self._trained = task, trained
        self.tokens = list(dict.fromkeys(map(str, _at_most(MOST_TOKENS, task.tokens(), f"tokens of {task.name}"))))
        self.levels = _levels_of(task)
        """Every value that the setting which grows takes. Empty if there is none."""
        self._known = frozenset(self.tokens)
        self._has_own_rule = type(task).split_of is not CustomTask.split_of
        self._at_level: dict[int, CustomTask] = {}

    def drawn(self, seed: str, size: int, use: Use, levels: Sequence[int] | None = None) -> list[Problem]:
        """Problems for one use, at random, each at one of `levels`: by default, at any.

        A fixed set is gone through whole before any of it comes again.
        """
        fixed = self.training if use == "training" else (self._listed or {}).get(use)
        if fixed:
            return [fixed[index] for index in choose(len(fixed), size, Random(seed))]
        stream = self._for_training(seed, levels) if use == "training" else self._stream(seed, use, levels)
        problems = list(islice(stream, size))
        if len(problems) < size:
            raise _too_few(use)
        return problems

    def held_out(self, split: Split) -> list[Problem]:
        """The problems of a split, all with different prompts."""
        return self._held_out[split]

    @cached_property
    def training(self) -> list[Problem] | None:
        """The training set, if it is fixed."""
        size = self.task.training_examples
        if size is None:
            return self._listed["training"] if self._listed else None
        if self._listed:
            problems = self._listed["training"][:size]
        else:
            problems = list(islice(_different(self._for_training(f"{self.task.seed} fixed"), ATTEMPTS), size))
        if len(problems) < size:
            raise UserError(
                f"{self.task.name} has only {len(problems)} problems to train on. Lower task.training_examples."
            )
        return problems

    def checked(self, given: object) -> Problem:
        return checked_problem(given, self.task.name, self._known)

    def maker_of(self, problem: Problem) -> CustomTask:
        """The task at this problem's level, whose methods then read the setting as `sample` did."""
        level = problem.labels.get(self.task.grows or "")
        return self._at(level) if level is not None and level in self.levels else self.task

    def labelled(self, problem: Problem, maker: CustomTask) -> Problem:
        """The problem with its maker's level as a label, unless it has a label of that name."""
        if not maker.grows or maker.grows in problem.labels:
            return problem
        return replace(problem, labels={maker.grows: getattr(maker, maker.grows), **problem.labels})

    # Drawing.

    def _at(self, level: int) -> CustomTask:
        if level not in self._at_level:
            try:
                values = plain(self.task) | {str(self.task.grows): level}
                self._at_level[level] = parse_settings(type(self.task), values, "task")
            except UserError as error:
                raise UserError(f"{self.task.name} has no level {level}. {error} Raise task.grows_from.") from None
        return self._at_level[level]

    def _sample(self, rng: Random, levels: Sequence[int]) -> Problem:
        if not levels:
            return self.checked(self.task.sample(rng))
        level = rng.choice(levels)
        maker = self._at(level)
        try:
            return self.labelled(self.checked(maker.sample(rng)), maker)
        except Exception as error:
            error.add_note(f"This was at {maker.grows}={level}. task.grows_from sets the first level.")
            raise

    def _stream(self, seed: str, use: Use, levels: Sequence[int] | None = None) -> Iterator[Problem]:
        """The drawn problems that are for this use. It ends if they stop coming."""
        rng, misses = Random(seed), 0
        while misses < ATTEMPTS:
            problem = self._sample(rng, levels or self.levels)
            if self._use_of(problem) == use:
                misses = 0
                yield problem
            else:
                misses += 1

    def _for_training(self, seed: str, levels: Sequence[int] | None = None) -> Iterator[Problem]:
        """A user's rule may give a prompt two uses too seldom to be caught, so held-out prompts are passed over."""
        stream = self._stream(seed, "training", levels)
        if not self._has_own_rule:
            return stream
        held_out = self._held_out_prompts
        return (problem for problem in stream if _prompt(problem) not in held_out)

    # The splits.

    def _use_of(self, problem: Problem) -> Use:
        use = self._dealt.get(_prompt(problem)) or self.task.split_of(problem)
        if use not in USES:
            raise UserError(f"split_of of {self.task.name} gave {use!r}. Return one of: {', '.join(USES)}.")
        return use

    @cached_property
    def _dealt(self) -> dict[tuple[str, ...], Use]:
        """The use of each prompt of the first levels. Like the hash, it does not depend on `task.seed`."""
        if self._trained:
            return self._trained._dealt
        dealt: dict[tuple[str, ...], Use] = {}
        for level in () if self._has_own_rule else self.levels:
            rng = Random(f"dealt {level}")
            draws = (self._sample(rng, [level]) for _ in range(FEW_PROMPTS * ATTEMPTS))
            prompts = list(map(_prompt, islice(_different(draws), FEW_PROMPTS)))
            if len(prompts) == FEW_PROMPTS:
                break
            dealt |= zip([prompt for prompt in prompts if prompt not in dealt], cycle(DEALING))
        return dealt

    @cached_property
    def _held_out(self) -> dict[Split, list[Problem]]:
        sizes: dict[Split, int] = {"selection": self.task.examples // 5, "evaluation": self.task.examples}
        if self._listed:
            splits = {split: self._listed[split][:size] for split, size in sizes.items()}
        elif self.levels:
            splits = {split: self._of_every_level(split, size) for split, size in sizes.items()}
        else:
            drawn = {split: self.drawn(f"{self.task.seed} {split}", size, split) for split, size in sizes.items()}
            splits = {split: list({_prompt(each): each for each in drawn[split]}.values()) for split in SPLITS}
        if self._has_own_rule and not self._listed:
            _check_apart({"training": self._some_training(), **splits}, f"split_of of {self.task.name}")
        if self._trained:
            _check_unseen(splits, self._trained.training or self._trained._some_training())
        return splits

    @cached_property
    def _held_out_prompts(self) -> set[tuple[str, ...]]:
        return {_prompt(problem) for split in SPLITS for problem in self.held_out(split)}

    def _of_every_level(self, split: Split, size: int) -> list[Problem]:
        """The levels take turns to give a problem, so they get equal shares, or all that they have."""
        seed = f"{self.task.seed} {split}"
        *easier, hardest = self.levels
        order = [hardest, *Random(seed).sample(easier, len(easier))]
        streams = [_different(self._stream(f"{seed} {level}", split, [level])) for level in order]
        found: dict[tuple[str, ...], Problem] = {}
        while streams and len(found) < size:
            stream = streams.pop(0)
            problem = next((each for each in stream if _prompt(each) not in found), None)
            if problem:
                found[_prompt(problem)] = problem
                streams.append(stream)
        if not found:
            raise _too_few(split)
        return list(found.values())

    def _some_training(self) -> list[Problem]:
        """Problems that a user's rule gives to training. Among those of a hash, none could be held out."""
        if not self._has_own_rule:
            return []
        return list(islice(self._stream(f"{self.task.seed} compared", "training"), COMPARED))

    @cached_property
    def _listed(self) -> dict[Use, list[Problem]] | None:
        """The task's `fixed_splits`, each shuffled, so that any part of it is a fair sample."""
        name, rng = self.task.name, Random(f"{self.task.seed} splits")
        given = self.task.fixed_splits(rng)
        if given is None:
            return None
        if self.levels:
            raise UserError(f"The levels of {name} need problems that sample draws. Leave out grows or fixed_splits.")
        splits: dict[Use, list[Problem]] = {}
        for use in USES:
            listed = _at_most(MOST_TRAINING_EXAMPLES, given.get(use, ()), f"problems of {name} for {use}")
            if not listed:
                raise UserError(f"fixed_splits of {name} has no problem for {use}. Fill each of: {', '.join(USES)}.")
            splits[use] = list(map(self.checked, rng.sample(listed, len(listed))))
        _check_apart(splits, f"fixed_splits of {name}")
        return splits


def choose(among: int, size: int, rng: Random) -> list[int]:
    """Indices of which none comes again before all have come."""
    rounds, rest = divmod(size, among)
    return [*range(among)] * rounds + rng.sample(range(among), rest)


def _levels_of(task: Any) -> range:
    if not task.grows:
        return range(0)
    first, last = task.grows_from, getattr(task, task.grows)
    if first > last:
        raise UserError(f"task.grows_from={first} is above task.{task.grows}={last}. Lower it.")
    if last - first >= MOST_LEVELS:
        raise UserError(f"{task.name} would have over {MOST_LEVELS:,} levels, the limit. Lower task.{task.grows}.")
    return range(first, last + 1)


def _prompt(problem: Problem) -> tuple[str, ...]:
    return tuple(problem.prompt)


def _different(problems: Iterable[Problem], patience: int = 30) -> Iterator[Problem]:
    """Those with a new prompt, until none has come for `patience` draws, and ten more for each that was found."""
    seen: set[tuple[str, ...]] = set()
    repeats = 0
    for problem in problems:
        if _prompt(problem) not in seen:
            seen.add(_prompt(problem))
            repeats = 0
            yield problem
        else:
            repeats += 1
        if repeats > patience + 10 * len(seen):
            return


def _check_apart(splits: Mapping[Any, Sequence[Problem]], source: str) -> None:
    use_by_prompt: dict[tuple[str, ...], Use] = {}
    for use, problems in splits.items():
        for problem in problems:
            first_use = use_by_prompt.setdefault(_prompt(problem), use)
            if first_use != use:
                raise UserError(
                    f"{source} has '{' '.join(problem.prompt)}' for {first_use} and for {use}, so it would not be "
                    "held out. Let the prompt alone decide its split."
                )


def _check_unseen(splits: Mapping[Split, Sequence[Problem]], trained_on: Sequence[Problem]) -> None:
    """Other settings may make the splits anew, and so hold out problems that a run was trained on."""
    seen = set(map(_prompt, trained_on))
    leaked = [problem for problems in splits.values() for problem in problems if _prompt(problem) in seen]
    if leaked:
        raise UserError(
            f"With those settings, {len(leaked)} held-out problems are ones that the model is trained on, such as "
            f"'{' '.join(leaked[0].prompt)}'. Change only settings that leave the splits as they are."
        )


def _too_few(use: Use) -> UserError:
    return UserError(
        f"The task has too few different inputs to keep its splits apart: none of {ATTEMPTS} was for {use}. "
        "Make it larger, or give it fixed_splits."
    )


def _at_most(limit: int, things: Iterable[Any], what: str) -> list[Any]:
    listed = list(islice(things, limit + 1))
    if len(listed) > limit:
        raise UserError(f"There are over {limit:,} {what}, which is the limit. Give fewer.")
    return listed
