"""The files of a saved model, in a folder or on the Hub, and what to tell a user when they cannot be had."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import safetensors
import transformers

from toylab.errors import UserError

HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?", re.ASCII)
NO_SAFETENSORS = re.compile(r"file named model\.safetensors|safetensors conversion")
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
TOKENIZERS = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "tekken.json")


@dataclass(frozen=True)
class Source:
    """A folder, or a name on the Hub with a branch, a tag or a commit."""

    name: str
    revision: str | None = None

    def __post_init__(self) -> None:
        if not self.is_folder and not HUB_NAME.fullmatch(self.name):
            raise UserError(f"Cannot load {self.name}: there is no such folder. Give one that save_pretrained wrote.")
        if self.is_folder and self.revision not in (None, "main"):
            raise UserError(f"{self.name} is a folder, which has no revisions. Leave out hf.revision.")

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_dir()

    def has_any(self, *files: str) -> bool:
        with explained(self.name):
            return any(transformers.utils.has_file(self.name, file, self.revision) for file in files)

    def file(self, name: str) -> Path:
        """Where a file is here. One on the Hub is downloaded."""
        with explained(self.name):
            return Path(str(transformers.utils.cached_file(self.name, name, revision=self.revision)))

    def version(self, known_file: str) -> str:
        """The commit on the Hub that has this file, or the sizes and times of a folder's files."""
        if not self.is_folder:
            return self.file(known_file).parent.name
        files = [path for path in sorted(Path(self.name).iterdir()) if path.is_file()]
        return str([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files])


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turns a failure to load `name` into one line, with its cause and its remedy."""
    try:
        yield
    except safetensors.SafetensorError as error:
        raise UserError(f"Cannot load {name}: its weights are damaged ({error}). Copy or fetch them again.") from None
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load {name}: {_cause_and_remedy(error)}.") from None


def _cause_and_remedy(error: Exception) -> str:
    if NO_SAFETENSORS.search(str(error)):
        return (
            "it has no weights in the safetensors format, and other formats can run code. Choose another "
            "hf.revision, or convert weights that you trust with save_pretrained and give that folder"
        )
    statuses = set(_http_statuses(error))
    if statuses & {401, 403}:
        return "it is gated, private or misspelt. Check the name, accept its licence, and run `hf auth login`"
    if 404 in statuses:
        return "the Hub has no such model or revision. Check hf.name and hf.revision"
    first_sentence = re.split(r"(?<=\.)\s", str(error).strip())[0].rstrip(".")
    return f"{first_sentence}. Give a Hub id, or a folder that save_pretrained wrote"


def _http_statuses(error: BaseException | None) -> Iterator[int | None]:
    """A refused download surfaces as a connection error, with the real status among its causes."""
    while error is not None:
        yield getattr(getattr(error, "response", None), "status_code", None)
        error = error.__cause__ or error.__context__
