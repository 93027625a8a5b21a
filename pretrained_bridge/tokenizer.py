"""A model's tokenizer and its chat template, as a task in text needs them."""

import re
from collections.abc import Collection, Sequence
from datetime import datetime
from functools import lru_cache, partial
from itertools import takewhile
from typing import Any

import transformers
from tokenizers.models import WordLevel

from pretrained_bridge.adapter import Adapter
from pretrained_bridge.settings import HfSettings
from pretrained_bridge.source import TOKENIZERS, Source, explained
from toylab.errors import UserError
from toylab.tasks.text import REASONING_STYLES, Encoded

DATE = datetime(2026, 1, 1)
"""What a chat template is told when it asks for today's date, so that prompts are the same on any day."""
LONGEST_CHARACTER = 4
"""In bytes, and so in tokens."""
KEPT_TEXTS = 2**16
"""Of single tokens and pairs. Each study spells the same traces again."""
MESSAGE, THOUGHT = "the message", "the reasoning"
"""Put through a chat template, to see what it writes around them."""


def load_tokenizer(source: Source) -> transformers.PreTrainedTokenizerFast:
    """An adapter that was saved without a tokenizer has its base model's."""
    adapter = Adapter.found_in(source)
    if (adapter or source.is_folder) and not source.has_any(*TOKENIZERS):
        if adapter and adapter.options.get("base_model_name_or_path"):
            return load_tokenizer(adapter.base())
        raise UserError(
            f"{source.name} has no tokenizer, as is common in a trainer's checkpoints. "
            "Set hf.tokenizer to the folder or the Hub id of the one that it was trained with."
        )
    # Mistral's own tokenizer, which is preferred wherever mistral-common is installed, reports no characters.
    options = {"trust_remote_code": False, "mistral_format": False}
    with explained(f"the tokenizer of {source.name}"):
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(source.name, revision=source.revision, **options)
    has_only_special_tokens = tokenizer.get_vocab().keys() <= tokenizer.get_added_vocab().keys()
    if not tokenizer.is_fast or has_only_special_tokens:
        raise UserError(
            f"{source.name} has no tokenizer that reports characters. Set hf.tokenizer to one with a tokenizer.json."
        )
    return tokenizer


def encode(tokenizer: transformers.PreTrainedTokenizerFast, text: str) -> Encoded:
    """Adds no token."""
    try:
        encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    except Exception as error:  # The library raises nothing more exact.
        if "[UNK]" not in str(error):
            raise
        raise UserError(f"This model has no token for some of {text[:60]!r}. Use only its own tokens.") from None
    offsets = encoding["offset_mapping"]
    starts, stops = [start for start, _ in offsets], [stop for _, stop in offsets]
    subwords = not isinstance(tokenizer.backend_tokenizer.model, WordLevel)  # An exported run has whole tokens.
    return Encoded(tuple(encoding["input_ids"]), starts, stops, subwords)


def if_writable(tokenizer: transformers.PreTrainedTokenizerFast, text: str) -> str:
    """The text, or none of it: the tokenizer of an exported run has only its task's tokens."""
    try:
        encode(tokenizer, text)
    except UserError:
        return ""
    return text


class PretrainedChatTokenizer:
    """A `ChatTokenizer` for one mode.

    Args:
        stop: The ids at which the model's own configuration ends generation.
        embedded: How many tokens have an embedding in the model, if that is known.
    """

    def __init__(
        self,
        tokenizer: transformers.PreTrainedTokenizerFast,
        hf: HfSettings,
        mode: str,
        stop: Collection[int] = (),
        embedded: int | None = None,
    ) -> None:
        self._tokenizer, self._hf, self._mode, self._embedded = tokenizer, hf, mode, embedded
        self._name, _ = hf.checkpoint(mode)
        self._decode = lru_cache(KEPT_TEXTS)(partial(tokenizer.backend_tokenizer.decode, skip_special_tokens=False))
        self._check_template()
        self._opening = "" if hf.chat else _opening(tokenizer)
        self.stop = frozenset({*stop, tokenizer.eos_token_id} - {None})
        self.end_of_turn = self._end_of_turn()
        self.stop |= set(self.end_of_turn)
        if not hf.chat and mode == "nonthinking":  # Some tokenizers have one token for a blank line.
            self.stop |= set(self._last_token("\n\n"))
        self.reasoning = self._reasoning()

    def frame(self, message: str) -> tuple[str, str]:
        if not self._hf.chat:
            return self._opening, "\n\n"
        before, found, after = self._prompt(message, self._mode == "thinking").partition(message)
        if not found:
            raise UserError(
                "This chat template rewrites the message, so its needles cannot be found. Use hf.chat=false."
            )
        return before, after

    def encode(self, text: str) -> Encoded:
        if self._opening and text.startswith(self._opening):
            # Llama 2 puts a space before the first word of a text, but not if that text begins with `<s>`.
            rest = text.removeprefix(self._opening)
            encoded = _joined(encode(self._tokenizer, self._opening), encode(self._tokenizer, rest), len(self._opening))
        else:
            encoded = encode(self._tokenizer, text)
        highest = max(encoded.tokens, default=0)
        if self._embedded is not None and highest >= self._embedded:
            raise UserError(
                f"{self._name} has {self._embedded:,} embeddings, and none for the token "
                f"{self._tokenizer.convert_ids_to_tokens(highest)!r}, which is number {highest:,}. Use the tokenizer "
                "that it was trained with, or save the model after resize_token_embeddings."
            )
        return encoded

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """Each token is decoded after the one before it, since alone it might lose its space or be half a character."""

        tokens, pieces = tuple(tokens), []
        context, done = 0, 0  # The tokens before `done` have their text. Those from `context` on made the last piece.
        for stop in range(1, len(tokens) + 1):
            text = self._decode(tokens[context:stop])
            inside_a_character = text.endswith("\N{REPLACEMENT CHARACTER}") and stop - done < LONGEST_CHARACTER
            if inside_a_character and stop < len(tokens):
                pieces.append("")
            else:
                pieces.append(text[len(self._decode(tokens[context:done])) :])
                context, done = done, stop
        return pieces

    def _check_template(self) -> None:
        if self._hf.chat and not self._tokenizer.chat_template:
            raise UserError(
                f"{self._name} has no chat template. Use an instruction-tuned model, or hf.chat=false for plain text."
            )
        has_switch = self._hf.chat and self._prompt(MESSAGE, thinking=True) != self._prompt(MESSAGE, thinking=False)
        if self._mode == "thinking" and self._hf.thinking.needs_flag and not has_switch:
            raise UserError(
                f"{self._name} has no enable_thinking switch, so it would not think. Use mode=bullet, or set "
                "hf.thinking.system, hf.thinking.name or hf.thinking.prompted=true."
            )

    def _rendered(self, messages: list[dict[str, str]], **options: Any) -> str:
        template = _with_fixed_date(self._tokenizer.get_chat_template())
        return str(self._tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options))

    def _prompt(self, message: str, thinking: bool) -> str:
        messages = self._hf.messages(self._mode, message)
        return self._rendered(messages, add_generation_prompt=True, enable_thinking=thinking)

    def _with_reply(self, **fields: str) -> str:
        """A conversation in which the model has said `MESSAGE`."""
        reply = {"role": "assistant", "content": MESSAGE, **fields}
        return self._rendered([*self._hf.messages(self._mode, "?"), reply])

    def _last_token(self, text: str) -> tuple[int, ...]:
        return self.encode(if_writable(self._tokenizer, text)).tokens[-1:]

    def _end_of_turn(self) -> tuple[int, ...]:
        """What the template writes after a reply, which need not be the tokenizer's end of text."""
        end_of_text = tuple(sorted(self.stop)[:1])
        if not self._hf.chat:
            new_line = self._last_token("\n")
            return new_line if new_line and self._mode == "nonthinking" else end_of_text
        after_reply = self.encode(self._with_reply().rpartition(MESSAGE)[2]).tokens
        special = self.stop | set(self._tokenizer.added_tokens_decoder)
        return tuple(token for token in after_reply if token in special)[:1] or end_of_text

    def _reasoning(self) -> tuple[str, str]:
        """Families that share their marks differ in the space after them, which the template may show."""
        template, added = str(self._tokenizer.chat_template), self._tokenizer.get_added_vocab()
        style = next((style for style in REASONING_STYLES if style.closing in added or style.closing in template), None)
        if style is None:
            return "", "\n"
        _, end_of_prompt = self.frame(MESSAGE)
        before = "" if style.is_open(end_of_prompt) else style.before
        conversation = self._with_reply(reasoning_content=THOUGHT) if self._hf.chat else ""
        between = re.search(f"{THOUGHT}(.*){MESSAGE}", conversation, re.DOTALL)
        return before, between[1] if between else style.after


def asks_for_the_date(template: object) -> bool:
    return "strftime_now" in str(template)


def _with_fixed_date(template: str) -> str:
    """A template can be given data and no function. So a macro takes the place of transformers' `strftime_now`."""
    if not asks_for_the_date(template):
        return template
    values = {f"%{code}": DATE.strftime(f"%{code}") for code in "aAbBcdDeFHIjmMpSTUwWxXyYzZ"}
    values |= {"%-d": str(DATE.day), "%-m": str(DATE.month)}
    filters = "".join(f" | replace('{code}', '{value}')" for code, value in values.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + template


def _opening(tokenizer: transformers.PreTrainedTokenizerFast) -> str:
    """The special tokens that the tokenizer puts before any plain text, such as `<s>`."""
    encoding = tokenizer(if_writable(tokenizer, "a"), return_special_tokens_mask=True)
    count = len(list(takewhile(bool, encoding["special_tokens_mask"])))
    return "".join(tokenizer.convert_ids_to_tokens(encoding["input_ids"][:count]))


def _joined(first: Encoded, second: Encoded, characters_of_first: int) -> Encoded:
    return Encoded(
        first.tokens + second.tokens,
        [*first.starts, *(characters_of_first + start for start in second.starts)],
        [*first.stops, *(characters_of_first + stop for stop in second.stops)],
    )
