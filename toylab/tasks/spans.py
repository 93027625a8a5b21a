"""The names of the spans that the built-in studies look for. Each is also a plain string."""

from enum import StrEnum

from toylab.tasks.example import Example


class Span(StrEnum):
    """A name that the built-in studies look for. It can stand wherever its string can.

    >>> toylab.Span.ANSWER_QUERY == "answer_query"
    True
    """

    def __repr__(self) -> str:
        return repr(self.value)

    PASSAGE = "passage"
    """The text to be searched."""
    NEEDLE = "needle"
    """Each place in the passage that the answer depends on."""
    TRACE = "trace"
    """The whole chain of thought."""
    ITEM = "item"
    """Each step of the trace."""
    ITEM_QUERY = "item_query"
    """The token of an item from which its content is predicted."""
    ITEM_CONTENT = "item_content"
    """What an item says of its needle."""
    ITEM_SOURCE = "item_source"
    """For each item, the place in the passage that it reads."""
    ANSWER_QUERY = "answer_query"
    """The token from which the answer is predicted."""
    ANSWER = "answer"
    """All the tokens of the answer."""


def background(example: Example) -> list[int]:
    """The passage's ordinary tokens. With no span `passage`, the prompt without its two ends stands for it."""
    passage = example.positions(Span.PASSAGE) or range(1, example.prompt_length - 1)
    return sorted(set(passage).difference(example.positions(Span.NEEDLE), example.positions("label")))
