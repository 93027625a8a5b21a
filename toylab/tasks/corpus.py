"""The text that `corpus=` names, for a task that cuts its inputs from one."""

import hashlib
from pathlib import Path
from typing import Literal

import numpy as np
import pooch

from toylab.errors import UserError
from toylab.settings import settings

LARGEST_CORPUS = 200_000_000
SHAKESPEARE_URL = (
    "https://raw.githubusercontent.com/karpathy/char-rnn/"
    "6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare/input.txt"
)
SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"

# How often each character occurs in Tiny Shakespeare.
# fmt: off
OCCURRENCES = {
    "\n": 40000, " ": 169892, "!": 2172, "$": 1, "&": 3, "'": 6187, ",": 19846, "-": 1897, ".": 7885,
    "3": 27, ":": 10316, ";": 3628, "?": 2462, "A": 7819, "B": 2761, "C": 3820, "D": 2089, "E": 6041,
    "F": 1797, "G": 2399, "H": 3068, "I": 11832, "J": 320, "K": 1584, "L": 3876, "M": 2840, "N": 5079,
    "O": 5481, "P": 1641, "Q": 231, "R": 4869, "S": 4523, "T": 7015, "U": 3313, "V": 798, "W": 3530,
    "X": 112, "Y": 1718, "Z": 198, "a": 55507, "b": 11321, "c": 15623, "d": 31358, "e": 94611,
    "f": 15770, "g": 13356, "h": 51310, "i": 45537, "j": 628, "k": 7088, "l": 33339, "m": 22243,
    "n": 48529, "o": 65798, "p": 10808, "q": 609, "r": 48889, "s": 49696, "t": 67009, "u": 26584,
    "v": 7793, "w": 17585, "x": 529, "y": 20448, "z": 356,
}
# fmt: on


@settings
class CorpusSettings:
    name: Literal["letters", "shakespeare"] = "shakespeare"
    """`letters` is generated, with Tiny Shakespeare's frequencies. `shakespeare` is downloaded, or read from `path`."""
    path: str | None = None
    """Any UTF-8 text, of at most 200 MB."""

    def __post_init__(self) -> None:
        if self.name == "letters" and self.path is not None:
            raise UserError("corpus=letters is generated, and reads no corpus.path. Add corpus=shakespeare.")


def load_corpus(corpus: CorpusSettings) -> str:
    if corpus.name == "letters":
        letters = np.repeat(list(OCCURRENCES), list(OCCURRENCES.values()))
        # RandomState's stream is frozen, so every numpy release gives the same corpus.
        return "".join(np.random.RandomState(0).permutation(letters))
    path = Path(corpus.path or _download_shakespeare())
    try:
        if path.stat().st_size > LARGEST_CORPUS:
            raise UserError(f"The corpus {path} has over {LARGEST_CORPUS // 10**6} MB, the limit. Use a part of it.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read the corpus {path}: {error.strerror}. Check corpus.path.") from None
    except UnicodeDecodeError:
        raise UserError(f"The corpus {path} is not UTF-8 text. Save it as UTF-8.") from None
    if "\0" in text:
        raise UserError(
            f"The corpus {path} is not UTF-8 text: it has NUL characters, as UTF-16 does. Save it as UTF-8."
        )
    return text


def _download_shakespeare() -> str:
    cache, name = pooch.os_cache("toylab"), "tinyshakespeare.txt"
    try:
        return pooch.retrieve(SHAKESPEARE_URL, SHAKESPEARE_SHA256, name, cache)
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot download Tiny Shakespeare ({type(error).__name__}) from {SHAKESPEARE_URL}. "
            f"Put a copy at {cache / name}. Training also takes one as corpus.path=FILE, or corpus=letters."
        ) from None


def text_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
