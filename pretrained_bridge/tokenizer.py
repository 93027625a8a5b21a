"""A tokenizer and its chat template, as a text task needs them."""

import re
from collections.abc import Collection, Sequence

import transformers
from tokenizers.models import WordLevel

from pretrained_bridge.settings import HfSettings
from toylab.errors import UserError
from toylab.tasks.text import REASONING_STYLES, Encoded

LONGEST_CHARACTER = 4
"""In bytes, and so in tokens."""
PLACEHOLDER, THOUGHT = "the message", "the reasoning"


def encode(tokenizer: transformers.PreTrainedTokenizerFast, text: str) -> Encoded:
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
    """A `ChatTokenizer`. `stop` are the ids at which the model's own configuration ends generation."""

    def __init__(
        self, tokenizer: transformers.PreTrainedTokenizerFast, hf: HfSettings, mode: str, stop: Collection[int] = ()
    ) -> None:
        self._tokenizer, self._hf, self._mode = tokenizer, hf, mode
        name, _ = hf.checkpoint(mode)
        if hf.chat and not tokenizer.chat_template:
            raise UserError(
                f"{name} has no chat template. Use an instruction-tuned model, or hf.chat=false for plain text."
            )
        switches = hf.chat and self._rendered(PLACEHOLDER, True) != self._rendered(PLACEHOLDER, False)
        if mode == "thinking" and hf.thinking.needs_flag and not switches:
            raise UserError(
                f"{name} has no enable_thinking switch, so it would not think. Use mode=bullet, or set "
                "hf.thinking.system, hf.thinking.name or hf.thinking.prompted=true."
            )
        self.stop = frozenset({*stop, tokenizer.eos_token_id} - {None})
        self.end_of_turn = self._end_of_turn()
        self.stop |= set(self.end_of_turn)
        if not hf.chat and mode == "nonthinking":  # Some tokenizers have one token for a blank line.
            self.stop |= set(self.encode(if_writable(tokenizer, "\n\n")).tokens[-1:])
        self.reasoning = self._reasoning()

    def _rendered(self, message: str, thinking: bool) -> str:
        messages = self._hf.messages(self._mode, message)
        return str(
            self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, enable_thinking=thinking
            )
        )

    def _end_of_turn(self) -> tuple[int, ...]:
        """What the template writes after a reply, which need not be the tokenizer's end of text."""
        if not self._hf.chat:
            new_line = self.encode(if_writable(self._tokenizer, "\n")).tokens[-1:]
            return new_line if new_line and self._mode == "nonthinking" else tuple(sorted(self.stop)[:1])
        after = self._with_reply().rpartition(PLACEHOLDER)[2]
        special = self.stop | set(self._tokenizer.added_tokens_decoder)
        return tuple([token for token in self.encode(after).tokens if token in special] or sorted(self.stop))[:1]

    def _reasoning(self) -> tuple[str, str]:
        """Families that share their marks differ in the space after them, which the template may show."""
        template, added = str(self._tokenizer.chat_template), self._tokenizer.get_added_vocab()
        style = next((style for style in REASONING_STYLES if style.closing in added or style.closing in template), None)
        if style is None:
            return "", "\n"
        before = "" if style.is_open(self.frame(PLACEHOLDER)[1]) else style.before
        shown = self._hf.chat and re.search(f"{THOUGHT}(.*){PLACEHOLDER}", self._with_reply(THOUGHT), re.DOTALL)
        return before, shown[1] if shown else style.after

    def _with_reply(self, reasoning: str | None = None) -> str:
        reply = {"role": "assistant", "content": PLACEHOLDER} | ({"reasoning_content": reasoning} if reasoning else {})
        return str(self._tokenizer.apply_chat_template([*self._hf.messages(self._mode, "?"), reply], tokenize=False))

    def frame(self, message: str) -> tuple[str, str]:
        if not self._hf.chat:
            adds_bos = self._tokenizer(if_writable(self._tokenizer, "a"))["input_ids"][:1] == [
                self._tokenizer.bos_token_id
            ]
            return self._tokenizer.bos_token if adds_bos else "", "\n\n"
        before, found, after = self._rendered(message, self._mode == "thinking").partition(message)
        if not found:
            raise UserError(
                "This chat template rewrites the message, so its needles cannot be found. Use hf.chat=false."
            )
        return before, after

    def encode(self, text: str) -> Encoded:
        return encode(self._tokenizer, text)

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """Each token is decoded after the one before it, since alone it might lose its space or be half a character."""

        def decode(first: int, stop: int) -> str:
            return self._tokenizer.backend_tokenizer.decode(list(tokens[first:stop]), skip_special_tokens=False)

        pieces, first, done = [], 0, 0
        for stop in range(1, len(tokens) + 1):
            text = decode(first, stop)
            unfinished = text.endswith("\N{REPLACEMENT CHARACTER}") and stop - done < LONGEST_CHARACTER
            if unfinished and stop < len(tokens):
                pieces.append("")
            else:
                pieces.append(text[len(decode(first, done)) :])
                first, done = done, stop
        return pieces
