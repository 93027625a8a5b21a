"""Between a task that writes text and a model that reads tokens."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Protocol

from toylab.errors import UserError
from toylab.tasks.example import Example
from toylab.tasks.spans import Span

_WORD = re.compile(r"\w+")


@dataclass(frozen=True)
class Encoded:
    """Tokens, and the character at which each begins and ends."""

    tokens: tuple[int, ...]
    starts: Sequence[int]
    stops: Sequence[int]

    @classmethod
    def of_pieces(cls, tokens: Sequence[int], pieces: Sequence[str]) -> "Encoded":
        edges = [0, *accumulate(map(len, pieces))]
        # A token that holds only the first bytes of a character belongs to that character.
        stops = [max(stop, start + 1) for start, stop in pairwise(edges)]
        return cls(tuple(tokens), edges[:-1], stops)

    def covering(self, characters: range, offset: int = 0) -> range:
        """The tokens that hold any of these characters, counted from `offset`."""
        first, stop = bisect_right(self.stops, characters.start), bisect_left(self.starts, characters.stop)
        return range(offset + first, offset + stop)


@dataclass(frozen=True)
class ReasoningStyle:
    """The marks around a family's reasoning, and all that its models write `before` and `after` it."""

    opening: str
    closing: str
    before: str
    after: str

    def is_open(self, text: str) -> bool:
        return text.rfind(self.opening) > text.rfind(self.closing)


REASONING_STYLES = (
    ReasoningStyle("<think>", "</think>", "<think>\n", "\n</think>\n\n"),
    ReasoningStyle("<|channel>", "<channel|>", "<|channel>thought\n", "\n<channel|>"),
    ReasoningStyle("[THINK]", "[/THINK]", "[THINK]", "[/THINK]"),
)
"""Of Qwen, GLM and Nemotron; of Gemma 4; and of Ministral."""


class Tokenizer(Protocol):
    def encode(self, text: str) -> Encoded:
        """Adds no token."""

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """The text that each token adds."""


class ChatTokenizer(Tokenizer, Protocol):
    """One model's way of writing: its tokenizer, and its chat template in one mode."""

    @property
    def stop(self) -> frozenset[int]: ...

    @property
    def end_of_turn(self) -> tuple[int, ...]:
        """The token that follows a finished answer."""

    @property
    def reasoning(self) -> tuple[str, str]:
        """What the model writes before its reasoning, and after it."""

    def frame(self, message: str) -> tuple[str, str]:
        """The text before and after a user's message, up to where the model speaks."""


def continuation(tokenizer: Tokenizer, before: str, text: str) -> tuple[int, ...]:
    """Tokens for text that follows other text. Encoded alone, it might get a space in front."""
    context, whole = tokenizer.encode(before).tokens, tokenizer.encode(before + text).tokens
    return whole[len(context) :] if whole[: len(context)] == context else tokenizer.encode(text).tokens


def tokens_before(spans: Sequence[range]) -> list[range]:
    """The token from which each span's first is predicted."""
    return [range(span.start - 1, span.start) for span in spans]


Place = str | re.Pattern[str] | range
"""Where a span is in a text: each occurrence of a substring, each match of a pattern, or a range of characters."""
Places = Mapping[str, Place | Sequence[Place]]


def example_from_text(
    tokenizer: Tokenizer, text: str, spans: Places | None = None, frame: tuple[str, str] = ("", ""), output: str = ""
) -> Example:
    """An example whose prompt is `text` inside a `frame`, such as a chat template's, followed by any `output`.

    Spans are looked for in the text and the output, never in the frame. The prompt's last token is the span
    `answer_query`, unless `spans` says otherwise.
    """
    before, after = frame
    prompt = tokenizer.encode(before + text + after)
    if not prompt.tokens:
        raise UserError("An example needs at least one token. Give some text.")
    tokens = continuation(tokenizer, before + text + after, output) if output else ()
    written = Encoded.of_pieces(tokens, tokenizer.pieces(prompt.tokens[-1:] + tokens)[1:])
    length = len(prompt.tokens)

    def tokens_of(place: Place) -> list[range]:
        in_prompt = _find(place, before + text, len(before), prompt)
        in_output = [] if isinstance(place, range) else _find(place, output, 0, written)
        if not in_prompt and not in_output:
            raise UserError(f"{place!r} is not in the text, or is only a part of one token. Copy it from the text.")
        return in_prompt + [range(length + run.start, length + run.stop) for run in in_output]

    found: dict[str, list[range]] = {Span.ANSWER_QUERY.value: [range(length - 1, length)]}
    for name, places in (spans or {}).items():
        each = [places] if isinstance(places, str | re.Pattern | range) else places
        found[name] = sorted({run for place in each for run in tokens_of(place)}, key=lambda run: run.start)
    return Example(prompt.tokens + tokens, length, found, {}, 0, spell=tokenizer.pieces)


def _find(place: Place, text: str, start: int, encoded: Encoded) -> list[range]:
    """The tokens of each occurrence from `start` on. The "a" of a token `<Char>` is no occurrence of "a"."""
    if isinstance(place, range):
        inside = place and place.start >= 0 and start + place.stop <= len(text)
        return [encoded.covering(range(start + place.start, start + place.stop))] if inside else []
    pattern = re.compile(re.escape(place)) if isinstance(place, str) else place
    runs = []
    for match in pattern.finditer(text[start:]):
        first, stop = (start + edge for edge in match.span(min(1, pattern.groups)))
        run = encoded.covering(range(first, stop))
        if first == stop or not run:
            continue
        covered = text[encoded.starts[run[0]] : encoded.stops[run[-1]]]
        if len(run) > 1 or _WORD.findall(covered) == _WORD.findall(text[first:stop]):
            runs.append(run)
    return runs
