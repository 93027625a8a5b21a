"""How code that knows nothing of the terminal says what it is doing."""

import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import TypeVar

T = TypeVar("T")
SECONDS_BETWEEN_LINES = 3
_LISTENER: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)


def reported(items: Collection[T], title: str) -> Iterator[T]:
    """The items of a loop that is usually over at once. On a large input, it prints how far it is."""
    printed = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - printed > SECONDS_BETWEEN_LINES:
            print(f"{title}: {done / len(items):.0%}", file=sys.stderr)
            printed = time.monotonic()
        yield item


def say(status: str) -> None:
    """Tell whoever is listening what is going on. In a worker, nobody is."""
    if listener := _LISTENER.get():
        listener(status)


@contextmanager
def listening(listener: Callable[[str], None]) -> Iterator[None]:
    token = _LISTENER.set(listener)
    try:
        yield
    finally:
        _LISTENER.reset(token)


@contextmanager
def doing(task: str) -> Iterator[None]:
    """Say that this has begun, and put it in front of whatever is said until it ends."""
    outer = _LISTENER.get() or (lambda status: None)
    outer(task)
    with listening(lambda status: outer(f"{task}: {status}")):
        yield
    outer("")


class Pace:
    """The time left of a loop whose rounds are alike, at the pace kept since the share done last fell back."""

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        self._first_time = 0.0
        self._first_share = self._last_share = 1.0

    def left(self, share: float) -> str | None:
        has_begun_again = share < self._last_share or share <= self._first_share
        self._last_share = share
        if has_begun_again:
            self._first_time, self._first_share = self._now(), share
            return None
        seconds_for_all = (self._now() - self._first_time) / (share - self._first_share)
        return clock(seconds_for_all * (1 - share))


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
