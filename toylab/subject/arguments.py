"""Turns what a user passes into plain lists and numbers, once, where it enters.

A generator, an array, a tensor, a pandas column or a single thing each give what the list would. What has no one
meaning is refused.
"""

import inspect
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from toylab.subject.errors import BadRequest
from toylab.tasks.example import Example


def is_many(thing: object) -> bool:
    """Whether it holds several things. A string and a tensor of no dimensions are each one."""
    return isinstance(thing, Iterable) and not isinstance(thing, str) and getattr(thing, "ndim", 1) > 0


def listed(things: Any, name: str) -> list[Any]:
    """The things in any container, or the one thing that was given alone. `name` is the argument's."""
    if isinstance(things, Mapping | pd.DataFrame):
        raise BadRequest(f"{name} must be a list, and not a {type(things).__name__}.")
    if not is_many(things):
        return [things]
    if isinstance(things, Tensor | np.ndarray):
        return list(things.tolist())
    untouched = inspect.isgenerator(things) and inspect.getgeneratorstate(things) == inspect.GEN_CREATED
    found = list(things)
    if isinstance(things, Iterator) and not found and not untouched:
        raise BadRequest(f"{name} is an iterator with nothing left in it. One can be used only once, so pass a list.")
    return found


def whole_number(number: Any, name: str) -> int:
    """A row of a table gives 2.0 for 2, so that is taken. True is not taken for 1."""
    if type(number) is int:
        return number
    if isinstance(number, Tensor | np.ndarray | np.generic) and number.ndim == 0:
        number = number.item()
    if isinstance(number, bool) or not isinstance(number, Real) or not float(number).is_integer():
        raise BadRequest(f"{name} takes whole numbers, and not {reprlib.repr(number)}.")
    return int(float(number))


def whole_numbers(numbers: Any, name: str) -> list[int]:
    return [whole_number(number, name) for number in listed(numbers, name)]


def token_ids(tokens: Any, name: str, vocabulary_size: int) -> list[int]:
    ids = whole_numbers(tokens, name)
    if unknown := [token for token in ids if not 0 <= token < vocabulary_size]:
        raise BadRequest(f"{name} has the token {unknown[0]}, and the model's ids are 0 to {vocabulary_size - 1}.")
    return ids


def names(given: Any, name: str) -> list[str]:
    """Names of spans or of sites, each once."""
    found = listed(given, name)
    if others := [each for each in found if not isinstance(each, str)]:
        raise BadRequest(f"{name} takes names, and not {reprlib.repr(others[0])}.")
    return list(dict.fromkeys(found))


def require_subject(subject: object) -> None:
    if not hasattr(subject, "run_each"):
        raise BadRequest(f"Expected a Subject, such as run.subject or lm.subject, not a {type(subject).__name__}.")


def example_list(examples: Any, name: str = "examples") -> list[Example]:
    found = listed(examples, name)
    if not found:
        raise BadRequest(f"{name} is empty. Give at least one example.")
    if others := [example for example in found if not isinstance(example, Example)]:
        raise BadRequest(
            f"{name} takes Examples, and not {reprlib.repr(others[0])}. "
            "Take them from task.examples(split), or make one from text with run.example(text)."
        )
    return found
