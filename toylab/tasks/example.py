"""One input, with names for the places in it that an experiment may look at."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

from toylab.errors import UserError

SHOWN_SPANS, SHOWN_CHARACTERS = 12, 40


@dataclass(frozen=True)
class Example:
    """A prompt and the output that follows it: the gold one, unless a task put a model's in its place.

    `spans` maps a name to runs of token positions, in order. A needle is one token for a toy model and
    twenty for a pretrained one, and no method cares which. The label `input` numbers a task's inputs. Those
    of one `group` are not independent, so they stay together in cross-validation and in resampling.

    Attributes:
        tokens: The ids of the prompt's tokens and then of the output's. Positions count from 0.
        prompt_length: How many of them are the prompt.
        spans: For each name, runs of positions.
        labels: Whole numbers that describe the input, such as `count`. They become columns of the tables.
        group: The block of inputs that it belongs to.
        spell: Gives the text of tokens, so that the example can be printed.
        cut_off: The tokens that `prompt` or `through` last left out. A dry run takes them for the model's output.

    >>> run = toylab.load_run("reference/counting/thinking")
    >>> example = run.example("<BOS><CountChar>abc<Sep>a cab", solved=True)
    >>> example.positions("needle"), example.labels["count"]
    ([6, 8, 9, 10], 4)
    >>> print(example.prompt())
    prompt   '<BOS><CountChar>abc<Sep>a cab<Think>'
    labels   count=4
    passage  6-10 'a cab'
    needle   6 'a', 8 'c', 9 'a', 10 'b'
    ...
    """

    tokens: tuple[int, ...]
    prompt_length: int
    spans: Mapping[str, Sequence[range]]
    labels: Mapping[str, int]
    group: int
    spell: Callable[[Sequence[int]], list[str]] | None = field(default=None, kw_only=True, compare=False, repr=False)
    cut_off: tuple[int, ...] = field(default=(), kw_only=True, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.tokens, tuple):  # A list, an array or a tensor.
            object.__setattr__(self, "tokens", tuple(map(operator.index, self.tokens)))

    def __str__(self) -> str:
        pieces = self.spell(self.tokens) if self.spell else [f" {token}" for token in self.tokens]

        def shown(span: range) -> str:
            text = "".join(pieces[span.start : span.stop])
            text = text if len(text) <= SHOWN_CHARACTERS else text[:SHOWN_CHARACTERS] + "..."
            return f"{span.start} {text!r}" if len(span) == 1 else f"{span.start}-{span.stop - 1} {text!r}"

        lines = [
            ("prompt", repr("".join(pieces[: self.prompt_length]))),
            ("output", repr("".join(pieces[self.prompt_length :])) if self.output else ""),
            ("labels", ", ".join(f"{name}={value}" for name, value in self.labels.items() if name != "input")),
        ]
        for name, spans in self.spans.items():
            more = [f"and {len(spans) - SHOWN_SPANS} more"] if len(spans) > SHOWN_SPANS else []
            lines.append((name, ", ".join([*map(shown, spans[:SHOWN_SPANS]), *more])))
        width = max(len(name) for name, text in lines if text)
        return "\n".join(f"{name:{width}}  {text}" for name, text in lines if text)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """How IPython and Jupyter show it."""
        printer.text(str(self))

    @property
    def output(self) -> tuple[int, ...]:
        return self.tokens[self.prompt_length :]

    def positions(self, name: str) -> list[int]:
        """Every position inside the spans of this name."""
        return [position for span in self.spans.get(name, ()) for position in span]

    def outside(self, name: str, *excluded: str) -> list[int]:
        """The positions inside the spans of one name, but not of the others."""
        return sorted(set(self.positions(name)).difference(*map(self.positions, excluded)))

    def ends(self, name: str) -> list[int]:
        """The last position of each span of this name."""
        return [span[-1] for span in self.spans.get(name, ())]

    def through(self, position: int) -> Self:
        """The example up to and including a position, with the spans that are complete by then."""
        if position < 0:
            raise UserError(f"Positions count from 0, so an example cannot end at {position}.")
        spans = {name: [span for span in spans if span[-1] <= position] for name, spans in self.spans.items()}
        cut_off = self.tokens[position + 1 :] or self.cut_off
        return replace(self, tokens=self.tokens[: position + 1], spans=spans, cut_off=cut_off)

    def rearranged(self, positions: Sequence[int]) -> "Example":
        """The tokens at these positions. A span follows its first token, and takes in any repeats up to its last."""
        first = {position: index for index, position in reversed(list(enumerate(positions)))}
        last = {position: index for index, position in enumerate(positions)}

        def moved(span: range) -> range:
            kept = [position for position in span if position in first]
            return range(first[kept[0]], last[kept[-1]] + 1)

        return replace(
            self,
            tokens=tuple(self.tokens[position] for position in positions),
            prompt_length=last[self.prompt_length - 1] + 1,
            spans={name: [moved(span) for span in spans] for name, spans in self.spans.items()},
        )

    def prompt(self) -> Self:
        """The example without its output, and without the spans that lie in it."""
        return self.through(self.prompt_length - 1)


AnyExample = TypeVar("AnyExample", bound=Example)
