"""Text in and text out, for a toy run and a pretrained model alike."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from toylab.errors import UserError
from toylab.subject.backend import Generator
from toylab.subject.interventions import Condition
from toylab.subject.subject import Subject
from toylab.tasks.example import Example
from toylab.tasks.task import Decoding, Task
from toylab.tasks.text import Places, Tokenizer, example_from_text


class TextModel(ABC):
    """A model with its tokenizer. A subclass supplies `subject`, `text_tokenizer` and `decoding`."""

    @property
    @abstractmethod
    def subject(self) -> Subject:
        """The model, for reads and edits."""

    @property
    @abstractmethod
    def text_tokenizer(self) -> Tokenizer:
        """Turns text into tokens with their characters, and back."""

    @property
    @abstractmethod
    def decoding(self) -> Decoding:
        """How long a reply may be, and which tokens end it."""

    @property
    def generator(self) -> Generator:
        """What writes when there are no edits. Some models can do that, and have no `subject`."""
        return self.subject

    def example(self, text: str, spans: Places | None = None, output: str = "") -> Example:
        """Make an example from text.

        Args:
            text: The prompt.
            spans: For each name, a substring, a compiled pattern, a range of the text's characters, or a list of
                these. Every occurrence is one span; of a pattern with a group, only the group.
            output: Text that follows the prompt, as if the model had written it.

        Returns:
            The example. The last token of its prompt is the span `answer_query`.
        """
        return example_from_text(self.text_tokenizer, text, spans, self.frame(text), output)

    def generate(self, prompt: str | Example, max_tokens: int | None = None, edits: Condition = ()) -> str:
        """Continue a prompt, always with the likeliest token.

        Args:
            prompt: Text, or an example, of which only the prompt is used.
            max_tokens: The most tokens to write, if the model does not stop by itself.
            edits: Edits to make while it reads and writes.

        Returns:
            The text that follows the prompt, without the token that ends it.
        """
        example = self.example(prompt) if isinstance(prompt, str) else prompt.prompt()
        if max_tokens is not None and max_tokens < 1:
            raise UserError(f"max_tokens={max_tokens} leaves no room for a token. Give at least 1.")
        decoding = replace(self.decoding, max_tokens=max_tokens or self.decoding.max_tokens)
        if edits:
            (output,) = self.subject.generate([example], decoding, edits, task=self._span_finder())
        else:
            (output,) = self.generator.generate([example], decoding)
        said = [token for token in output if token not in decoding.stop]
        return "".join(self.spell([example.tokens[-1], *said])[1:])

    def spell(self, tokens: Sequence[int]) -> list[str]:
        """The text of each of these tokens."""
        return self.text_tokenizer.pieces(tokens)

    def _span_finder(self) -> Task | None:
        """The task that finds the spans of an output, so that edits can name them."""
        return None

    def frame(self, text: str) -> tuple[str, str]:
        """What is put before and after a prompt's text."""
        return "", ""
