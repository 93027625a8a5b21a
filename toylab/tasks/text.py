"""Between a task that writes text and a model that reads tokens."""

import re
import reprlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Protocol

from toylab.errors import UserError
from toylab.tasks.example import Example
from toylab.tasks.spans import Span

_WORD = re.compile(r"\w+")
_MARK = r"[\u0300-\u036f\u064b-\u065f\u0900-\u0963\u0966-\u0dff]"
"""Accents and the vowel signs of Arabic and of India's scripts, which are in words and yet no letters to `re`."""
_LETTER = rf"(?:[^\W\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]|{_MARK})"
"""A letter or a digit of a script that puts spaces between words: not Thai, Lao, Japanese or Chinese."""
_NOT_WITHIN_A_NUMBER = r"(?!(?<=\d)\.\d)(?!(?<=\d\.)\d)"
"""Holds at any place but beside the point of "1.5"."""


@dataclass(frozen=True)
class Encoded:
    """Tokens, and the character at which each begins and ends.

    With `subwords`, a word may be several tokens, as for a pretrained model. A toy model's tokens each stand alone.
    """

    tokens: tuple[int, ...]
    starts: Sequence[int]
    stops: Sequence[int]
    subwords: bool = False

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
    return _encoded_after(tokenizer, before, text).tokens


def _encoded_after(tokenizer: Tokenizer, before: str, text: str) -> Encoded:
    """Characters are counted from the start of `text`."""
    context, whole = tokenizer.encode(before).tokens, tokenizer.encode(before + text)
    first = len(context)
    if whole.tokens[:first] != context:
        return tokenizer.encode(text)
    starts = [max(0, start - len(before)) for start in whole.starts[first:]]
    stops = [stop - len(before) for stop in whole.stops[first:]]
    return replace(whole, tokens=whole.tokens[first:], starts=starts, stops=stops)


def tokens_before(spans: Sequence[range]) -> list[range]:
    """The token from which each span's first is predicted."""
    return [range(span.start - 1, span.start) for span in spans]


Marker = str | re.Pattern[str] | range
"""Where a span is in a text: each occurrence of a substring, each match of a pattern, or a range of characters."""
Markers = Mapping[str, Marker | Sequence[Marker]]


def example_from_text(
    tokenizer: Tokenizer,
    text: str,
    spans: Markers | None = None,
    frame: tuple[str, str] = ("", ""),
    output: str = "",
) -> Example:
    """An example whose prompt is `text` inside a `frame`, such as a chat template's, followed by any `output`.

    Spans are looked for in the text and the output, never in the frame. The prompt's last token is the span
    `answer_query`, unless `spans` says otherwise.
    """
    before, after = frame
    prompt = tokenizer.encode(before + text + after)
    if not prompt.tokens:
        raise UserError("An example needs at least one token. Give some text.")
    written = _encoded_after(tokenizer, before + text + after, output) if output else Encoded((), (), ())
    length = len(prompt.tokens)

    def tokens_of(marker: Marker) -> list[range]:
        in_prompt = _find(marker, before + text, len(before), prompt)
        in_output = [] if isinstance(marker, range) else _find(marker, output, 0, written)
        if not in_prompt and not in_output:
            unit = "word" if prompt.subwords else "token"
            raise UserError(f"{marker!r} is not in the text, or is only a part of one {unit}. Copy it from the text.")
        return in_prompt + [range(length + run.start, length + run.stop) for run in in_output]

    found: dict[str, list[range]] = {Span.ANSWER_QUERY.value: [range(length - 1, length)]}
    for name, markers in _markers_by_name(spans).items():
        runs = {run for marker in markers for run in tokens_of(marker)}
        found[name] = sorted(runs, key=lambda run: (run.start, run.stop))
    return Example(prompt.tokens + written.tokens, length, found, {}, 0, spell=tokenizer.pieces)


def _markers_by_name(spans: Markers | None) -> dict[str, list[Marker]]:
    if not isinstance(spans, Mapping | None):
        raise UserError(f"spans takes a name for each, as in {{'name': 'Ann'}}, and not {reprlib.repr(spans)}.")
    found = {}
    for name, given in (spans or {}).items():
        markers = list(given) if isinstance(given, Iterable) and not isinstance(given, str | range) else [given]
        if not all(isinstance(marker, str | re.Pattern | range) for marker in markers):
            raise UserError(
                f"The span '{name}' takes a substring, a compiled pattern, a range of characters, or a list of these."
            )
        found[name] = markers
    return found


def _find(marker: Marker, text: str, start: int, encoded: Encoded) -> list[range]:
    """The tokens of each occurrence from the character `start` on.

    What is marked must not depend on how a pretrained tokenizer happens to cut words. So there a substring stands
    only for whole words, and a match that cuts a token in two is refused. For a toy model, the "a" of a token `<Char>`
    is simply no occurrence of "a".
    """
    if isinstance(marker, range):
        is_inside = marker and marker.start >= 0 and start + marker.stop <= len(text)
        run = encoded.covering(range(start + marker.start, start + marker.stop))
        return [run] if is_inside and run else []
    pattern = _pattern_of(marker, whole_words=encoded.subwords) if isinstance(marker, str) else marker
    runs = []
    for match in pattern.finditer(text[start:]):
        first, stop = (start + edge for edge in match.span(1 if pattern.groups else 0))
        run = encoded.covering(range(first, stop))
        if first == stop or not run:
            continue
        covered = text[max(start, encoded.starts[run[0]]) : encoded.stops[run[-1]]]
        if _WORD.findall(covered) == _WORD.findall(text[first:stop]):
            runs.append(run)
        elif encoded.subwords:
            raise UserError(
                f"{marker!r} matches only a part of a token in {covered!r}. Match whole words, as a pattern does "
                "between \\b and \\b, or give a range of characters."
            )
    return runs


def _pattern_of(substring: str, whole_words: bool) -> re.Pattern[str]:
    pattern = re.escape(substring)
    if whole_words and re.match(_LETTER, substring[:1]):
        pattern = f"(?<!{_LETTER}){_NOT_WITHIN_A_NUMBER}{pattern}"
    if whole_words and re.match(_LETTER, substring[-1:]):
        pattern = f"{pattern}{_NOT_WITHIN_A_NUMBER}(?!{_LETTER})"
    return re.compile(pattern)
