"""One input, with names for the places in it that an experiment may look at."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar


@dataclass(frozen=True)
class Example:
    """A prompt and the output that follows it: the gold one, unless a task put a model's in its place.

    `spans` maps a name to runs of token positions, in order. A needle is one token for a toy model and
    twenty for a pretrained one, and no method cares which. The label `input` numbers a task's inputs. Those
    of one `group` are not independent, so they stay together in cross-validation and in resampling.
    """

    tokens: tuple[int, ...]
    prompt_length: int
    spans: Mapping[str, Sequence[range]]
    labels: Mapping[str, int]
    group: int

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
        spans = {name: [span for span in spans if span[-1] <= position] for name, spans in self.spans.items()}
        return replace(self, tokens=self.tokens[: position + 1], spans=spans)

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
        return self.through(self.prompt_length - 1)


AnyExample = TypeVar("AnyExample", bound=Example)
