"""Between stories and English. It writes the paper's wording, and reads the others that are in use too."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from toylab.tasks.boxes.world import Contents, Phrase, Story

_NAME = r"(?!box\b)(?!(?:the|an?|and|nothing)\b)[^\W\d][\w-]*"
_OBJECT = rf"(?:(?:the|an?)\s+)?{_NAME}"
_OBJECTS = rf"(?P<objects>{_OBJECT}(?:(?:,?\s+and|,)\s+{_OBJECT})*)"
_SOURCE, _TARGET = (rf"box\s+(?P<{role}>\d+|[a-z])\b" for role in ("source", "target"))
_FORMS = [
    (kind, re.compile(form.replace(" ", r"\s+") + r"\s*(?:[.,]|$)\s*", re.IGNORECASE))
    for kind, form in (
        ("put", f"put {_OBJECTS} (?:into|in) {_TARGET}"),
        ("remove", f"remove {_OBJECTS} (?:from|in) {_SOURCE}"),
        ("move", f"move {_OBJECTS} (?:in|from) {_SOURCE} (?:to|into) {_TARGET}"),
        ("description", f"{_OBJECTS} (?:is|are) in {_TARGET}"),
        ("description", f"{_TARGET} (?:contains nothing|is empty|contains {_OBJECTS})"),
    )
]
NAME = re.compile(rf"\b{_NAME}", re.IGNORECASE)
_QUERY = re.compile(rf"{_TARGET}\s+contains$", re.IGNORECASE)


@dataclass(frozen=True)
class Told:
    """A story's text before its query, the query, and the characters that name objects and boxes in each."""

    story: Story
    context: str
    query: str
    objects: Sequence[range]
    boxes: Sequence[range]
    query_box: range


def listing(contents: Contents) -> str:
    return " and ".join(f"the {name}" for name in contents) or "nothing"


def context_of(phrases: Sequence[Phrase]) -> str:
    described, operations = [], []
    for kind, objects, source, target in phrases:
        what = listing(objects)
        if kind == "description":
            described.append(f"{what} {'is' if len(objects) == 1 else 'are'} in Box {target}")
        elif kind == "put":
            operations.append(f"Put {what} into Box {target}.")
        elif kind == "remove":
            operations.append(f"Remove {what} from Box {source}.")
        else:
            operations.append(f"Move {what} in Box {source} to Box {target}.")
    description = ", ".join(described)
    return " ".join([f"{description[0].upper()}{description[1:]}.", *operations])


def query_of(box: int) -> str:
    return f"Box {box} contains"


def tell(story: Story) -> str:
    return f"{context_of(story.phrases)} {query_of(story.query)}"


def read(text: str) -> Told:
    """Read a story that ends with its query. Raises `ValueError` with the words that cannot be read."""
    if (query := _QUERY.search(text)) is None or not query.start():
        raise ValueError("it does not end by asking what a box contains")
    context, position = text[: query.start()].rstrip(), 0
    phrases, objects, boxes = list[Phrase](), list[range](), list[range]()
    while position < len(context):
        found = ((kind, match) for kind, form in _FORMS if (match := form.match(context, position)))
        kind, match = next(found, ("", None))
        if match is None:
            raise ValueError(f"'{re.split('[.,]', context[position:])[0][:60]}' is no description and no operation")
        if kind == "description" and phrases and phrases[-1].kind != kind:
            raise ValueError(f"the description '{match[0].strip()}' follows an operation")
        names = list(NAME.finditer(context, *match.span("objects"))) if match["objects"] else []
        roles = {role: _box(name) for role, name in match.groupdict().items() if role != "objects"}
        phrases.append(Phrase(kind, tuple(name[0].lower() for name in names), **roles))  # type: ignore[arg-type]
        objects += [range(*name.span()) for name in names]
        boxes += [range(*match.span(role)) for role in roles]
        position = match.end()
    query_box = range(query.start("target") - query.start(), query.end("target") - query.start())
    return Told(Story(tuple(phrases), _box(query["target"])), context, query[0], objects, boxes, query_box)


def _box(name: str) -> int:
    return int(name) if name.isdigit() else ord(name.lower()) - ord("a")
