"""Finds the parts of an output that has the counting paper's tags: `<Think> <Sep> item ... </Think> <Ans> answer`."""

import re

LETTERS = {"<Think>": "[", "</Think>": "]", "<Sep>": "s", "<Ans>": "a", "<EOS>": "e"}
"""An output is parsed as a string with one letter for each token. Any token that can be an answer is n."""


def tagged_spans(letters: str, start: int, item: str | None = "s[^s]") -> dict[str, list[range]]:
    """The spans of an output that begins at position `start`. `item` is an item's pattern, if there is a trace."""

    def span(first: int, stop: int) -> range:
        return range(start + first, start + stop)

    spans: dict[str, list[range]] = {"answer_query": [], "answer": []}
    if (query := letters.find("a")) >= 0:
        spans["answer_query"] = [span(query, query + 1)]
        if letters[query + 1 : query + 2] == "n":
            spans["answer"] = [span(query + 1, query + 2)]
    if item:
        trace = re.split("[]ae]", letters)[0]
        items = list(re.finditer(item, trace))
        spans["trace"] = [span(1, len(trace))] if len(trace) > 1 else []
        spans["item"] = [span(*found.span()) for found in items]
        spans["item_query"] = [span(found.end() - 2, found.end() - 1) for found in items]
        spans["item_content"] = [span(found.end() - 1, found.end()) for found in items]
    return spans
