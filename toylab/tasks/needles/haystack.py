"""The background text of a seed: a folder's files in shuffled order, or generated filler."""

import hashlib
import unicodedata
from pathlib import Path

import numpy as np

from toylab.errors import UserError

_FILLER = (
    "At dawn|Later that week|After the rain|By late autumn|On quiet days|Now and then|Before the thaw|Each spring",
    "the baker|an old ferryman|our neighbour|the night porter|a young surveyor|the weaver|her cousin|the teacher",
    "mended|painted|carried home|looked for|talked about|put away|sketched|borrowed|forgot about|polished",
    "a wooden gate|the copper kettle|a torn sail|the garden bench|an empty crate|a long ladder|the blue lantern",
    "beside the mill|near the harbour|behind the school|under the eaves|along the canal|at the crossroads",
    "and said little|while the bread rose|as the wind turned|without any hurry|until the light went|for no reason",
)


class Haystack:
    def __init__(self, folder: str | None) -> None:
        self._folder = folder
        self._documents = None if folder is None else _read_documents(Path(folder).expanduser())

    def describe(self) -> str:
        if self._documents is None:
            return "generated filler"
        digest = hashlib.sha256("\n".join(self._documents).encode()).hexdigest()[:8]
        return f"{len(self._documents)} files ({digest})"

    def text(self, seed: int, characters: int) -> str:
        """The start of a seed's one long text, so that its lengths are nested. Shorter if the files run out."""
        rng = np.random.RandomState([seed, 2])
        if self._documents is None:
            choices = [part.split("|") for part in _FILLER]
            draws = rng.random_sample((characters // 50 + 1, len(choices)))
            parts = [" ".join(c[int(u * len(c))] for c, u in zip(choices, row, strict=True)) + "." for row in draws]
        else:
            parts = [self._documents[index] for index in rng.permutation(len(self._documents))]
        return " ".join(parts)[:characters]

    def too_short(self, length: int, available: int) -> UserError:
        return UserError(
            f"The haystack {self._folder} has about {available:,} tokens, too few for a passage of {length:,}. "
            "Add text to it, or lower task.lengths."
        )


def _read_documents(folder: Path) -> list[str]:
    """Every .txt and .md file, with its white space made single spaces, in an order that names do not affect."""
    files = [
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in (".txt", ".md") and path.is_file() and not path.name.startswith(".")
    ]
    documents = set()
    for path in files:
        try:
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        documents.add(" ".join(unicodedata.normalize("NFC", text).split()))
    if not any(documents):
        raise UserError(f"task.haystack={folder} is not a folder with text in .txt or .md files. Give one.")
    return sorted(documents - {""})
