"""Progress of a loop that is usually over at once, but is slow on a large input."""

import sys
import time
from collections.abc import Collection, Iterator
from typing import TypeVar

T = TypeVar("T")
SECONDS_BETWEEN_LINES = 3


def reported(items: Collection[T], title: str) -> Iterator[T]:
    printed = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - printed > SECONDS_BETWEEN_LINES:
            print(f"{title}: {done / len(items):.0%}", file=sys.stderr)
            printed = time.monotonic()
        yield item
