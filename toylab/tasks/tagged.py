"""Finds the parts of an output that has the counting paper's tags: `<Think> <Sep> item ... </Think> <Ans> answer`."""

import re

from toylab.tasks.spans import Span

LETTERS = {"<Think>": "[", "</Think>": "]", "<Sep>": "s", "<Ans>": "a", "<EOS>": "e"}
"""An output is parsed as a string with one letter for each token. Any token that can be an answer is n."""


def tagged_spans(letters: str, start: int, item: str | None = "s[^s]", answer: str = "n") -> dict[str, list[range]]:
    """The spans of an output that begins at position `start`.

    `answer` is the answer's pattern, and `item` an item's, if there is a trace. An item's content follows its `<Sep>`.
    """

    def span(first: int, stop: int) -> range:
        return range(start + first, start + stop)

    spans: dict[str, list[range]] = {Span.ANSWER_QUERY: [], Span.ANSWER: []}
    if (query := letters.find("a")) >= 0:
        spans[Span.ANSWER_QUERY] = [span(query, query + 1)]
        if found := re.compile(answer).match(letters, query + 1):
            spans[Span.ANSWER] = [span(*found.span())]
    if item:
        trace = re.split("[]ae]", letters)[0]
        items = [(found.start(), trace.index("s", found.start()), found.end()) for found in re.finditer(item, trace)]
        spans[Span.TRACE] = [span(1, len(trace))] if len(trace) > 1 else []
        spans[Span.ITEM] = [span(first, stop) for first, _, stop in items]
        spans[Span.ITEM_QUERY] = [span(separator, separator + 1) for _, separator, _ in items]
        spans[Span.ITEM_CONTENT] = [span(separator + 1, stop) for _, separator, stop in items]
    return spans
