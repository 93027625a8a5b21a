"""How a task states an algorithm: by a variable that it would hold, and by what would follow from another value."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from toylab.errors import UserError


@dataclass(frozen=True)
class Variable:
    """Something that a model may keep track of. A task lists its own in `causal_variables`.

    The functions of a `Task` get an `Example`, and `then` returns token ids. Those of a `CustomTask` get a `Problem`,
    and `then` returns it with another trace and answer. A step numbers the runs of the span `at`, from 0.

    Args:
        name: One word, for the tables.
        text: What it is, as a phrase: "the cup that the ball is under".
        at: The span at whose last token it may be held. Variables at one span are each other's rivals.
        value: Given an input and a step, the value there: a number, a string or a tuple. None if it has none.
        then: Given an input, a step and another value, the whole output that the algorithm would write if the variable
            took that value at that step. What is written by then must stay. None if the input cannot take the value.
        offsets: The places to search, in tokens from the span's last.
        is_output: Whether it is the very thing that is written next, so that no pair can tell it from a copy.
            The stream after the last layer holds that in any model, and so is not searched.

    >>> from dataclasses import replace
    >>> def so_far(problem, step):
    ...     return problem.prompt[: step + 1].count("1") % 2
    >>> def then(problem, step, parity):
    ...     return replace(problem, answer=["even", "odd"][(parity + problem.prompt[step + 1 :].count("1")) % 2])
    >>> parity = toylab.Variable("parity", "the parity so far", at="needle", value=so_far, then=then)
    >>> parity.then(toylab.Problem(list("101"), "even"), 0, 0).answer
    'odd'
    """

    name: str
    text: str
    _: KW_ONLY
    at: str
    value: Callable[[Any, int], Hashable | None]
    then: Callable[[Any, int, Any], Any]
    offsets: Sequence[int] = (0,)
    is_output: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.isidentifier():
            raise UserError(f"A variable's name has letters, digits and underscores, unlike {self.name!r}.")
        if not (callable(self.value) and callable(self.then)):
            raise UserError(f"The variable {self.name} needs two functions: value(input, step), then(input, step, v).")
        offsets = (self.offsets,) if isinstance(self.offsets, int) else tuple(dict.fromkeys(self.offsets))
        if not offsets or not all(isinstance(offset, int) for offset in offsets):
            raise UserError(f"The offsets of the variable {self.name} are whole numbers, as in (0, -1).")
        object.__setattr__(self, "offsets", offsets)

    @property
    def places(self) -> dict[str, int]:
        """Each offset by its name, such as `item_query-1`."""
        return {f"{self.at}{offset:+}" if offset else str(self.at): offset for offset in self.offsets}
