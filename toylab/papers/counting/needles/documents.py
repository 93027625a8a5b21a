"""Reads a haystack's text from a file or a folder, and keeps account of what was left out."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from toylab.tasks import UserError

SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst")
MOST_BYTES = 200 * 10**6
MOST_FILES = 100_000


@dataclass(frozen=True)
class Documents:
    """`texts` are distinct, and in an order that file names do not affect. `left_out` counts by kind."""

    texts: list[str]
    left_out: Counter[str]


def read_documents(path: Path) -> Documents:
    """One file of any name, or the text files anywhere in a folder."""
    left_out: Counter[str] = Counter()
    files = [path] if path.is_file() else list(_text_files(path, left_out))
    if sum(file.stat().st_size for file in files) > MOST_BYTES:
        raise UserError(
            f"task.haystack={path} has over {MOST_BYTES // 10**6} MB of text, the limit. Give a part of it."
        )
    texts: set[str] = set()
    for text in map(_read, files):
        if not text or text in texts:
            left_out["duplicate" if text else "empty"] += 1
        else:
            texts.add(text)
    if not texts and path.is_file():
        raise UserError(f"task.haystack={path} is empty. Give a file with text.")
    if not texts:
        raise UserError(
            f"task.haystack={path} is not a text file, and not a folder with text in {', '.join(SUFFIXES)} files. "
            "Give one."
        )
    return Documents(sorted(texts), left_out)


def _text_files(root: Path, left_out: Counter[str]) -> Iterator[Path]:
    seen = 0
    for folder, inner, names in os.walk(root, onerror=lambda _: left_out.update(["unreadable folder"])):
        seen += len(inner) + len(names)
        if seen > MOST_FILES:
            raise UserError(f"task.haystack={root} has over {MOST_FILES:,} files, the limit. Give a part of it.")
        left_out.update("hidden folder" for name in inner if name.startswith("."))
        inner[:] = [name for name in inner if not name.startswith(".")]
        left_out.update("linked folder" for name in inner if Path(folder, name).is_symlink())
        for file in (Path(folder, name) for name in names):
            if file.name.startswith("."):
                left_out["hidden file"] += 1
            elif not file.is_file():
                left_out["broken link"] += 1
            elif file.suffix.lower() in SUFFIXES:
                yield file
            else:
                left_out[file.suffix.lower() or "without a suffix"] += 1


def _read(file: Path) -> str:
    """With its white space made single spaces."""
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    if "\0" in text:
        raise UserError(f"{file} is not UTF-8 text: it has NUL characters, as UTF-16 does. Save it as UTF-8.")
    return " ".join(unicodedata.normalize("NFC", text).split())
