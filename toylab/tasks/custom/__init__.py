"""A task of one's own: say how to draw one problem, and the batches, the splits and the scoring follow."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Annotated, ClassVar

from pydantic import Field

from toylab.errors import UserError
from toylab.settings import Seed, settings
from toylab.tasks.data import Curriculum, Use, use_of
from toylab.tasks.task import Mode
from toylab.tasks.variable import Variable
from toylab.tasks.vocabulary import COMMON_TAGS

TAGS = (*COMMON_TAGS, "<Sep>", "<Think>", "</Think>", "<Ans>")
MOST_EXAMPLES = 100_000
MOST_TRAINING_EXAMPLES = 1_000_000
MOST_TOKENS = 100_000

Words = str | Sequence[str]
"""A plain string is one token, and a list is several."""


@dataclass(frozen=True)
class Problem:
    """One input of a task of your own, with its right output.

    Args:
        prompt: The tokens that pose the problem.
        answer: One token, or a list of them.
        trace: The steps that `mode=thinking` writes before the answer. A step is one token, or a list of them.
        needles: Indices into `prompt` of what the answer depends on. With a trace, the one that each step reads.
            One that several steps read counts once.
        spans: Any other indices into `prompt`, by name.
        labels: Whole numbers that describe the problem. They become columns of the tables, and can be probed for.

    >>> problem = toylab.Problem(list("27+15"), answer=["4", "2"], labels={"carries": 1})
    >>> problem.answer_tokens, toylab.Problem(list("27+15"), answer="42").answer_tokens
    (['4', '2'], ['42'])
    """

    prompt: Sequence[str]
    answer: Words
    trace: Sequence[Words] = ()
    needles: Sequence[int] = ()
    spans: Mapping[str, Sequence[int]] = field(default_factory=dict)
    labels: Mapping[str, int] = field(default_factory=dict)

    @property
    def answer_tokens(self) -> list[str]:
        """The answer as a list, however it was given."""
        return _listed(self.answer)

    @property
    def steps(self) -> list[list[str]]:
        """The tokens of each step of the trace."""
        return [_listed(step) for step in self.trace]


def parts_of(problem: Problem, mode: Mode) -> tuple[list[str], list[str], list[str]]:
    """The prompt with the output's first tag, the rest of the trace, and the rest of the answer."""
    answer = [*problem.answer_tokens, "<EOS>"]
    if mode == "nonthinking":
        return ["<BOS>", *problem.prompt, "<Ans>"], [], answer
    trace = [token for step in problem.steps for token in ("<Sep>", *step)]
    return ["<BOS>", *problem.prompt, "<Think>"], [*trace, "</Think>", "<Ans>"], answer


def _listed(tokens: Words) -> list[str]:
    return [tokens] if isinstance(tokens, str) else list(tokens)


@settings
class CustomTask:
    """Subclass it, write `tokens` and `sample`, and decorate it with `toylab.register`. The other methods are optional.

    Each annotated attribute with a default becomes a setting, `task.NAME`. `grows` names the one that a curriculum
    raises. The attributes `usual`, `followed`, `studies`, `paper` and `presets` of `Task` can be set here too.

    >>> @toylab.register
    ... class Parity(toylab.CustomTask):
    ...     bits: int = 12
    ...     grows = "bits"
    ...
    ...     def tokens(self):
    ...         return ["0", "1", "even", "odd"]
    ...
    ...     def sample(self, rng):
    ...         bits = rng.choices("01", k=self.bits)
    ...         return toylab.Problem(bits, "odd" if bits.count("1") % 2 else "even")
    >>> Parity.name, Parity(bits=20).bits
    ('parity', 20)
    """

    name: str = ""
    """What `task=` calls it. By default, the class's name in lower case."""
    seed: Seed = 21_234
    """Draws the held-out problems and any fixed training set, which so stay the same in a sweep over `seed`."""
    examples: Annotated[int, Field(ge=10, le=MOST_EXAMPLES)] = 1000
    """The most problems in the evaluation split. The selection split has a fifth as many."""
    training_examples: Annotated[int, Field(ge=1, le=MOST_TRAINING_EXAMPLES)] | None = field(default=None, kw_only=True)
    """Train again and again on just so many different problems. By default, every batch is drawn afresh."""

    grows: ClassVar[str | None] = None
    """The name of a whole-number setting that makes problems harder. Each of its values, up to the given one, is a
    level. Training climbs the levels as it masters them, and the held-out problems are spread evenly over all.
    The methods just read the setting, and each problem gets its level as a label. See also `Growth`."""

    def tokens(self) -> Iterable[str]:
        """Every token that a problem may have."""
        raise NotImplementedError

    def sample(self, rng: Random) -> Problem:
        """Draw one problem, with no other randomness than `rng`."""
        raise NotImplementedError

    def split_of(self, problem: Problem) -> Use:
        """What a drawn problem is for: "training", "selection" or "evaluation".

        By default a hash of the prompt decides, 8 to 1 to 1. A rule of your own must give a prompt one use only.
        """
        return use_of(repr(list(problem.prompt)))

    def fixed_splits(self, rng: Random) -> Mapping[Use, Iterable[Problem]] | None:
        """Instead of `sample`: all the problems for "training", for "selection" and for "evaluation"."""
        return None

    def judge(self, problem: Problem, answer: list[str]) -> bool:
        """Whether the tokens of a model's answer are right. By default they must be those of `problem.answer`."""
        return answer == problem.answer_tokens

    def corrupted(self, problem: Problem, rng: Random) -> Problem | None:
        """For patching and circuit discovery: a problem just as long that differs a little, and has another answer.

        By default, held-out problems of equal length are paired with each other.
        """
        return None

    def causal_variables(self, mode: Mode) -> Iterable[Variable]:
        """For `study=variables`: what rival algorithms would hold in this mode. Their functions work on `Problem`s."""
        return ()

    def as_text(self, problem: Problem) -> Problem:
        """For pretrained models: the same problem with pieces of text for its tokens, to be joined with nothing."""
        raise UserError(f"The task {self.name} has no text form for a pretrained model. Give it a method as_text.")

    def judge_text(self, problem: Problem, answer: str) -> bool:
        """Whether a pretrained model's answer is right. By default it must be that of `as_text`, but for spaces."""
        return answer.strip() == "".join(self.as_text(problem).answer_tokens).strip()


@settings
class Growth:
    """The settings that a task gets by having `grows`. It may give them other defaults."""

    grows_from: int = 1
    """The first level."""
    curriculum: Curriculum = "mastery"
    """`mastery` raises the level whenever the model has learnt all so far. A number does so over that share of the
    run, and 0 trains on all levels from the start."""
