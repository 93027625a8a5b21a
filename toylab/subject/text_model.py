"""Text in and text out, for a toy run and a pretrained model alike."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from toylab.errors import UserError
from toylab.subject.arguments import whole_numbers
from toylab.subject.backend import Generator
from toylab.subject.checks import checked_decoding, edit_list, edits_for_prompts
from toylab.subject.interventions import Condition
from toylab.subject.subject import Subject
from toylab.tasks.example import Example
from toylab.tasks.task import Decoding, Task
from toylab.tasks.text import Markers, Tokenizer, example_from_text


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

    def example(self, text: str, spans: Markers | None = None, output: str = "") -> Example:
        """Make an example from text.

        Args:
            text: The prompt.
            spans: For each name, a substring, a compiled pattern, a range of the text's characters, or a list of
                these. Every occurrence is one span; of a pattern with a group, only the group. For a pretrained
                model a substring stands for whole words, so "Box 1" is not found in "Box 12".
            output: Text that follows the prompt, as if the model had written it.

        Returns:
            The example. The last token of its prompt is the span `answer_query`.
        """
        if not isinstance(text, str) or not isinstance(output, str):
            raise UserError("An example is made from one string. For several texts, make one from each.")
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
        example = prompt if isinstance(prompt, Example) else self.example(prompt)
        decoding = self.decoding
        if max_tokens is not None:
            decoding = checked_decoding(replace(decoding, max_tokens=max_tokens))
        if edits := edit_list(edits):
            edits = edits_for_prompts(edits, [example], self.subject.backend)
            (output,) = self.subject.generate([example.prompt()], decoding, edits, task=self._span_finder())
        else:
            (output,) = self.generator.generate([example.prompt()], decoding)
        written = [token for token in output if token not in decoding.stop]
        # A token's text can depend on the one before it.
        return "".join(self.text_tokenizer.pieces([example.prompt().tokens[-1], *written])[1:])

    def spell(self, tokens: Sequence[int]) -> list[str]:
        """The text of each of these tokens."""
        ids = whole_numbers(tokens, "tokens")
        if min(ids, default=0) < 0:
            raise UserError(f"There is no token {min(ids)}. Ids count from 0.")
        return self.text_tokenizer.pieces(ids)

    def _span_finder(self) -> Task | None:
        """The task that finds the spans of an output, so that edits can name them."""
        return None

    def frame(self, text: str) -> tuple[str, str]:
        """What is put before and after a prompt's text."""
        return "", ""
