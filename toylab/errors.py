"""The failures that are not bugs."""

import difflib
import shlex
from collections.abc import Iterable


class UserError(Exception):
    """Something that the user can put right. Its message is one line: the cause, then the remedy.

    >>> try:
    ...     toylab.load_run("reference/counting/thinking", mode="nonthinking")
    ... except toylab.UserError as error:
    ...     print(str(error).rpartition(". ")[2])
    Use mode=thinking.
    """


class NothingMeasured(UserError):
    """Every study of an analysis was skipped. Its report is written, and says why."""


class NotMeasurable(Exception):
    """This model or this task offers no data for a measurement. Its message says why."""


class NoRoom(NotMeasurable):
    """This machine lacks the memory or the disk for a measurement. Its study is not stored as finished."""

    PROMISE = "It is tried again when the command is repeated."
    """Ends the message, so that a study's notes tell whether it is finished, even if it went on without one part."""

    def __str__(self) -> str:
        return f"{super().__str__()} {self.PROMISE}"


def did_you_mean(name: str, known: Iterable[str], prefix: str = "") -> str:
    by_lower_case = {option.lower(): option for option in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean {prefix}{by_lower_case[nearest[0]]}?" if nearest else ""


def as_argument(key: str, path: object) -> str:
    """`key=path` as it can be pasted into a shell."""
    return f"{key}={shlex.quote(str(path))}"


def unknown_name(kind: str, name: str, known: Iterable[str]) -> UserError:
    options = sorted(known)
    return UserError(f"Unknown {kind} '{name}'.{did_you_mean(name, options)} Choose from: {', '.join(options)}.")
