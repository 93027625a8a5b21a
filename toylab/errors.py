"""The failures that are not bugs."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Something that the user can put right. Its message is one line: the cause, then the remedy."""


class NotMeasurable(Exception):
    """This model or this task offers no data for a measurement. Its message says why."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    return "".join(f" Did you mean {nearest}?" for nearest in difflib.get_close_matches(name, known, n=1))


def unknown_name(kind: str, name: str, known: Iterable[str]) -> UserError:
    options = sorted(known)
    return UserError(f"Unknown {kind} '{name}'.{did_you_mean(name, options)} Choose from: {', '.join(options)}.")
