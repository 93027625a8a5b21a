"""The failures that are not bugs."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Something that the user can put right. Its message is one line: the cause, then the remedy."""


class NotMeasurable(Exception):
    """This model or this task offers no data for a measurement. Its message says why."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> UserError:
    options = sorted(known)
    nearest = difflib.get_close_matches(name, options, n=1)
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    return UserError(f"Unknown {kind} '{name}'.{hint} Choose from: {', '.join(options)}.")
