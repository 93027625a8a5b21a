"""From English to stories: the paper's wording, and those of "Entity Tracking in Language Models"."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from toylab.papers.boxes.task.world import Contents, Phrase, State, Story, after

BOX = r"(?:box|container)"
_LABEL = r"(?:\d+|[a-z])\b"
# A closed list, so that "Put the pen back into Box 0" is refused, and puts no "pen back".
_ADJECTIVE = r"(?:big|small|large|little|black|white|grey|gray|brown|red|orange|yellow|green|blue|purple|pink)"
_NO_OBJECT = r"(?:box|the|an?|and|nothing|contents|everything|all|it|them)(?![\w-])"
WORD = r"[^\W\d_][\w\u0300-\u036f-]*"
_NAME = rf"(?:{_ADJECTIVE}\s+)?(?!{BOX}\s+{_LABEL})(?!{_NO_OBJECT}){WORD}"
NAME = re.compile(rf"\b{_NAME}", re.IGNORECASE)

_OBJECT = rf"(?:(?:the|an?)\s+)?{_NAME}"
_OBJECTS = rf"(?P<objects>{_OBJECT}(?:(?:,?\s+and|,)\s+{_OBJECT})*)"
_TAKEN = rf"(?:(?P<unnamed>the\s+contents|everything)|{_OBJECTS})"
_SOURCE, _TARGET = (rf"{BOX}\s+(?P<{role}>{_LABEL})" for role in ("source", "target"))
_WORDINGS = (
    ("put", f"(?:put|place) {_OBJECTS} (?:into|inside|in) {_TARGET}"),
    ("remove", f"(?:remove|take) {_TAKEN} (?:from|in|out of|of) {_SOURCE}"),
    ("move", f"move {_TAKEN} (?:in|from|of) {_SOURCE} (?:to|into) {_TARGET}"),
    ("move", f"pick up {_TAKEN} (?:in|from|of) {_SOURCE} and (?:put|place) (?:it|them) (?:into|inside|in) {_TARGET}"),
    ("description", f"(?:nothing|{_OBJECTS}) (?:is|are) in {_TARGET}"),
    ("description", f"there (?:is|are) (?:nothing|{_OBJECTS}) in {_TARGET}"),
    ("description", f"{_TARGET} (?:contains nothing|is empty|contains {_OBJECTS})"),
)
_CLOSE = r"(?:\s*(?P<mark>[.,;])|\s*$|\s+(?=and\s))\s*"
_FORMS = [
    (kind, re.compile(f"(?:and )?(?P<phrase>{wording})".replace(" ", r"\s+") + _CLOSE, re.IGNORECASE))
    for kind, wording in _WORDINGS
]
_QUERY = re.compile(rf"{_TARGET}\s+contains$", re.IGNORECASE)
_NAMED_BOX = re.compile(rf"\b({BOX})\s+({_LABEL})", re.IGNORECASE)


@dataclass(frozen=True)
class Told:
    """A story's text before its query, and the query. `query_box` is in the query, and other ranges in the context."""

    story: Story
    context: str
    query: str
    query_box: range
    phrases: Sequence[range]
    """Each with the mark that closes it."""
    objects: Sequence[range]
    boxes: Sequence[range]
    punctuation: Sequence[range]


def plain_name(written: str) -> str:
    """The one spelling of an object's name."""
    return unicodedata.normalize("NFC", " ".join(written.lower().split()))


def read(text: str) -> Told:
    """Read a story that ends with its query. Raises `ValueError` with the words that cannot be read."""
    if (query := _QUERY.search(text)) is None or not query.start():
        raise ValueError("it does not end by asking what a box contains")
    context = text[: query.start()].rstrip()
    phrases: list[Phrase] = []
    whole: list[range] = []
    objects: list[range] = []
    boxes: list[range] = []
    punctuation: list[range] = []
    state: State = {}
    position = 0
    while position < len(context):
        kind, match = _next_phrase(context, position)
        if kind == "description" and phrases and phrases[-1].kind != kind:
            raise ValueError(f"the description '{match['phrase']}' follows an operation")
        names = list(NAME.finditer(context, *match.span("objects"))) if match["objects"] else []
        phrases.append(_phrase(kind, match, [plain_name(name[0]) for name in names], state))
        state = after(state, phrases[-1], lenient=True)
        whole.append(range(match.start("phrase"), match.end("mark" if match["mark"] else "phrase")))
        objects += [range(*name.span()) for name in names]
        boxes += [range(*match.span(role)) for role in ("source", "target") if role in match.re.groupindex]
        if match["mark"]:
            punctuation.append(range(*match.span("mark")))
        position = match.end()
    _check_labels(text)
    story = Story(tuple(phrases), _box(query["target"]))
    query_box = range(query.start("target") - query.start(), query.end("target") - query.start())
    return Told(story, context, query[0], query_box, whole, objects, boxes, punctuation)


def _next_phrase(context: str, position: int) -> tuple[Any, re.Match[str]]:
    for kind, form in _FORMS:
        if match := form.match(context, position):
            return kind, match
    words = re.split("[.,]", context[position:])[0][:60]
    raise ValueError(f"'{words}' is no description and no operation")


def _phrase(kind: Any, match: re.Match[str], names: Sequence[str], state: State) -> Phrase:
    parts = match.groupdict()
    source, target = (_box(parts[role]) if role in parts else None for role in ("source", "target"))
    if source is None:
        return Phrase(kind, tuple(names), target=target)
    held = state.get(source, ())
    if parts["unnamed"]:
        return Phrase(kind, held, source, target, unnamed=True)
    return Phrase(kind, tuple(_meant(name, held, match["phrase"]) for name in names), source, target)


def _meant(name: str, held: Contents, phrase: str) -> str:
    """An operation may say "the cup" of the red cup, if its box holds no other."""
    alike = [other for other in held if other.endswith(f" {name}")]
    if name in held or not alike:
        return name
    if len(alike) > 1:
        raise ValueError(f"'{phrase}' could mean the {' or the '.join(alike)}")
    return alike[0]


def _check_labels(text: str) -> None:
    """Boxes are known by number, so Box 1, Box B and Container 1 would become one."""
    styles = {(match[1].lower(), match[2].isdigit()): match[0] for match in _NAMED_BOX.finditer(text)}
    if len(styles) > 1:
        first, second, *_ = styles.values()
        raise ValueError(f"it labels its boxes in two ways, as '{first}' and as '{second}'")


def _box(label: str) -> int:
    return int(label) if label.isdigit() else ord(label.lower()) - ord("a")
