"""Reads a CSV or JSONL file of prompts into checked rows. Nothing here depends on the model.

prompt,answer,corrupted,wrong,spans.subject,labels.template
When Ann met Bo he greeted,Ann,When Cy met Bo he greeted,Cy,Bo,1

In JSONL these are the keys of each line, where `spans` and `labels` may also be objects.
"""

import csv
import hashlib
import io
import json
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from toylab.errors import UserError, did_you_mean
from toylab.settings import Seed, Share, plain, settings
from toylab.tasks.custom.checks import MARKED_WITHOUT_A_TRACE, is_reserved_label
from toylab.tasks.data import SPLITS
from toylab.tasks.spans import Span

LARGEST_FILE_MB = 100
MOST_ROWS = 100_000
LONGEST_TEXT = 100_000
"""In characters."""
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
DELIMITERS = ",;\t|"
EAP_IG = {"prompt": "clean", "answer": "correct_idx", "wrong": "incorrect_idx"}
"""The names in the files of EAP-IG, whose answers are token ids."""
ID_SUFFIXES = ("_idx", "_id")
CHANGED = "changed"
"""The span of a pair's tokens that differ."""
NUMBER = re.compile(r"[+-]?[\d.,]*\d[.,]?(e[+-]?\d+)?", re.IGNORECASE)
LARGEST_WHOLE_NUMBER = 10**15

Cells = dict[str, Any]
Answer = str | int
"""Text, or the id of one token."""


@settings
class Columns:
    prompt: str | None = None
    """The column of the prompts, if it is not `prompt`."""
    answer: str | None = None
    """The column of the right answers, if it is not `answer`."""
    corrupted: str | None = None
    """The column of each prompt's twin, for patching and discovery, if it is not `corrupted`."""
    wrong: str | None = None
    """The column of the answers that a right one is measured against, if it is not `wrong`."""
    needles: str | None = None
    """The column of the places that an answer depends on, for head scores, if it is not `needles`."""
    split: str | None = None
    """The column that says `selection` or `evaluation`, if it is not `split`."""
    group: str | None = None
    """The column whose value is shared by rows that are not independent, if it is not `group`."""


@settings
class PromptsSettings:
    name: Literal["prompts"] = "prompts"
    path: str | None = None
    """A CSV or JSONL file in UTF-8, of at most 100 MB and 100,000 rows."""
    columns: Columns = field(default_factory=Columns)
    spans: tuple[str, ...] | str = ()
    """Further columns that mark a span, beside those called `spans.NAME`."""
    labels: tuple[str, ...] | str = ()
    """Further columns that are labels, beside those called `labels.NAME`."""
    answers: Literal["auto", "text", "token_ids"] = "auto"
    """What the answers are. `auto` takes token ids from a column whose name ends in `_idx` or `_id`."""
    space: Literal["auto"] | bool = "auto"
    """Whether a space is put between a prompt and its answer, where neither has one. `auto` puts one where English
    would: after "to" or "is:", and not in "17" "45" or "2+2=" "4"."""
    selection: Share = 0.5
    """The share of the rows on which heads, layers and circuits are chosen, if the file has no `split`."""
    seed: Seed = 21_234
    """Chooses those rows."""


@dataclass(frozen=True)
class Row:
    number: int
    """From 1, not counting the header and empty lines."""
    line: int
    prompt: str
    answer: Answer
    corrupted: str | None
    wrong: Answer | None
    spans: Mapping[str, Sequence[str | range]]
    labels: Mapping[str, int]
    split: str | None
    group: str | None


class PromptFile:
    """The rows of `task.path`. A row that cannot be used is refused, by its number."""

    def __init__(self, task: PromptsSettings) -> None:
        if task.path is None:
            raise UserError("task=prompts reads a CSV or JSONL file. Give it as task.path=FILE.")
        self.path = Path(task.path).expanduser()
        text = self._text()
        self.digest = hashlib.sha256(text.encode()).hexdigest()[:8]
        table = self._table(text)

        found = list(dict.fromkeys(column for _, cells in table for column in cells))
        self._roles = self._columns_of_roles(task.columns, found)
        self._spans = self._named_columns("spans", task.spans, found)
        self._labels = self._named_columns("labels", task.labels, found)
        self._check_names()
        if "needles" in self._roles:
            self._spans[Span.NEEDLE.value] = self._roles["needles"]
        self._answers = task.answers
        used = {*self._roles.values(), *self._spans.values(), *self._labels.values()}
        self.unused_columns = [column for column in found if column and column not in used]
        self.categories = self._categories(table)
        """For each label that is text, its values in the order of the numbers that they get, from 0."""

        self.rows = []
        for number, (line, cells) in enumerate(table, start=1):
            with self.blaming(number, line):
                self.rows.append(self._row(number, line, cells))

    @contextmanager
    def blaming(self, number: int, line: int) -> Iterator[None]:
        """Say in which row a `UserError` arose."""
        try:
            yield
        except UserError as error:
            raise UserError(f"Cannot use row {number} (line {line}) of {self.path}. {error}") from None

    # From bytes to cells.

    def _text(self) -> str:
        path = self.path
        if not path.is_file():
            raise UserError(f"task.path must name a CSV or JSONL file, and {path} is none.")
        if path.stat().st_size > LARGEST_FILE_MB * 10**6:
            raise UserError(f"{path} has over {LARGEST_FILE_MB} MB, which is the limit. Use a part of it.")
        not_text = UserError(f"{path} is not UTF-8 text. Save it as CSV or JSONL, in UTF-8.")
        try:
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise not_text from None
        if "\0" in text:
            raise not_text
        return text

    def _table(self, text: str) -> list[tuple[int, Cells]]:
        """Each row's cells by column, with the line on which it begins."""
        read = self._json_rows if self.path.suffix.lower() in JSON_SUFFIXES else self._csv_rows
        table = []
        for row in read(text):
            table.append(row)
            if len(table) > MOST_ROWS:
                raise UserError(f"{self.path} has over {MOST_ROWS:,} rows, which is the limit. Use a part of it.")
        if not table:
            raise UserError(f"{self.path} has no rows. Give a prompt and an answer in each.")
        return table

    def _csv_rows(self, text: str) -> Iterator[tuple[int, Cells]]:
        first_line = text.lstrip().partition("\n")[0]
        reader = csv.reader(io.StringIO(text), delimiter=max(DELIMITERS, key=first_line.count), strict=True)
        header: list[str] = []
        number, line = 1, 1
        try:
            for cells in reader:
                if not "".join(cells).strip():
                    pass
                elif not header:
                    header = self._checked_header(cells)
                else:
                    with self.blaming(number, line):
                        cells_by_column = _by_column(header, cells)
                    yield line, cells_by_column
                    number += 1
                line = reader.line_num + 1
        except csv.Error as error:
            with self.blaming(number, line):
                raise UserError(f"It is not CSV ({error}). Put such a cell in quotes, and double its own.") from None

    def _checked_header(self, cells: Sequence[str]) -> list[str]:
        header = list(map(_column_name, cells))
        if len(list(filter(None, header))) < 2:
            raise UserError(
                f"{self.path} must begin with the names of its columns, such as prompt,answer, and begins with "
                f"{cells[0][:60]!r}. If it is JSONL, give it that suffix."
            )
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise UserError(f"{self.path} has two columns called {twice[0]!r}. Rename one.")
        return header

    def _json_rows(self, text: str) -> Iterator[tuple[int, Cells]]:
        if text.lstrip().startswith("["):
            raise UserError(f"{self.path} is a JSON array. Save it as JSONL: an object on each line, and no brackets.")
        lines = ((line, written) for line, written in enumerate(text.split("\n"), start=1) if written.strip())
        for number, (line, written) in enumerate(lines, start=1):
            with self.blaming(number, line):
                cells = _flattened(_json(written))
            yield line, cells

    # From columns to their meanings.

    def _columns_of_roles(self, columns: Columns, found: Sequence[str]) -> dict[str, str]:
        # Its greater-than files have a `correct_idx` alone, which is a year.
        usual = EAP_IG if set(EAP_IG.values()) <= set(found) else {"prompt": EAP_IG["prompt"]}
        roles = {}
        for role, given in plain(columns).items():
            if given is not None:
                roles[role] = self._known(given, found, f"task.columns.{role}")
            elif role in found:
                roles[role] = role
            elif usual.get(role) in found:
                roles[role] = usual[role]
            elif role in ("prompt", "answer"):
                raise UserError(
                    f"{self.path} has no column {role}. Name it as task.columns.{role}=NAME, from: {_listed(found)}."
                )
        return roles

    def _named_columns(self, kind: str, given: Sequence[str] | str, found: Sequence[str]) -> dict[str, str]:
        """The columns of spans or of labels, by the name of each."""
        named = [self._known(name, found, f"task.{kind}") for name in ([given] if isinstance(given, str) else given)]
        columns = [column for column in found if column.startswith(f"{kind}.") or column in named]
        return {column.removeprefix(f"{kind}."): column for column in columns}

    def _known(self, name: str, found: Sequence[str], key: str) -> str:
        if _column_name(name) not in found:
            raise UserError(
                f"{key} names {name}, which is no column of {self.path}.{did_you_mean(name, found)} "
                f"Choose from: {_listed(found)}."
            )
        return _column_name(name)

    def _check_names(self) -> None:
        if taken := [name for name in self._labels if is_reserved_label(name)]:
            raise UserError(f"The tables keep the column '{taken[0]}' for their own use. Rename that label.")
        if taken := [name for name in self._spans if name in (*MARKED_WITHOUT_A_TRACE, CHANGED)]:
            advice = "Call its column needles" if taken[0] == Span.NEEDLE else "Rename it"
            raise UserError(f"{self.path} has a span '{taken[0]}', which toylab marks itself. {advice}.")

    def _categories(self, table: Sequence[tuple[int, Cells]]) -> dict[str, list[str]]:
        """A label is text if none of its values is a number. Among numbers, text is more likely a missing value."""
        categories = {}
        for name, column in self._labels.items():
            values = [_trimmed(cells.get(column)) for _, cells in table]
            if any(map(NUMBER.fullmatch, values)):
                continue
            spellings: dict[str, str] = {}
            for number, ((line, _), value) in enumerate(zip(table, values, strict=True), start=1):
                first = spellings.setdefault(unicodedata.normalize("NFKC", value).casefold().rstrip("."), value)
                if first != value:
                    with self.blaming(number, line):
                        raise UserError(
                            f"Its label {name} is {value!r}, and an earlier row's is {first!r}. Spell them alike, "
                            "or if they differ, give that label numbers."
                        )
            categories[name] = sorted(spellings.values())
        return categories

    # From cells to a row.

    def _row(self, number: int, line: int, cells: Cells) -> Row:
        given = {role: cells.get(column) for role, column in self._roles.items()}
        filled = {role: value for role, value in given.items() if _trimmed(value)}
        for role in ("prompt", "answer", "split", "group"):
            if role in given and role not in filled:
                raise UserError(f"It has nothing under {self._roles[role]}. Fill that in, or remove the row.")
        texts = {role: _text(filled[role], role) for role in ("prompt", "corrupted") if role in filled}
        answers = {role: self._answer(filled[role], role) for role in ("answer", "wrong") if role in filled}
        if texts["prompt"] == texts.get("corrupted"):
            raise UserError("Its corrupted prompt is the same as its prompt. Change one.")
        if _trimmed(answers["answer"]) == _trimmed(answers.get("wrong")):
            raise UserError("Its wrong answer is the same as its answer. Change one.")
        split = _trimmed(filled.get("split")).lower() or None
        if split not in (None, *SPLITS):
            raise UserError(f"Its split is {split!r}. Write {' or '.join(SPLITS)}, or rename that column.")
        return Row(
            number,
            line,
            prompt=texts["prompt"],
            answer=answers["answer"],
            corrupted=texts.get("corrupted"),
            wrong=answers.get("wrong"),
            spans={name: _markers(cells.get(column), name) for name, column in self._spans.items()},
            labels={name: self._label(name, _trimmed(cells.get(column))) for name, column in self._labels.items()},
            split=split,
            group=_trimmed(filled.get("group")) or None,
        )

    def _answer(self, value: Any, role: str) -> Answer:
        column = self._roles[role]
        if self._answers == "text" or (self._answers == "auto" and not column.endswith(ID_SUFFIXES)):
            text = _text(value, role)
            if "\n" in text.strip():
                raise UserError(f"Its {role} has several lines. Give one.")
            return text
        written = _trimmed(value)
        token = _whole_number(written)
        if token is None or token < 0:
            raise UserError(f"Its {column} is {written[:60]!r}, and no token's id. For text, add task.answers=text.")
        return token

    def _label(self, name: str, written: str) -> int:
        if not written:
            raise UserError(f"It has no value for the label {name}. Fill that in, or remove the row.")
        if name in self.categories:
            return bisect_left(self.categories[name], written)
        label = _whole_number(written)
        if label is None:
            raise UserError(f"Its label {name} is {written[:60]!r}. Give all rows a whole number, or all a word.")
        return label


def _by_column(header: Sequence[str], cells: Sequence[str]) -> Cells:
    """A comma that is not in quotes would move every later cell, so a row must be just as long as the header."""
    if len(cells) != len(header):
        raise UserError(
            f"It has {len(cells)} cells, and the header has {len(header)}. Put text that has a comma in quotes."
        )
    row: Cells = dict(zip(header, cells, strict=True))
    for kind in ("spans", "labels"):
        if row.get(kind, "").strip():
            row[kind] = _json(row[kind])
    return _flattened(row)


def _json(written: str) -> Any:
    try:
        return json.loads(written)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "it is too large")
        raise UserError(f"{written.strip()[:60]!r} is not whole JSON ({cause}). Keep it on one line.") from None


def _flattened(row: Any) -> Cells:
    """With the objects `spans` and `labels` as the columns `spans.NAME` and `labels.NAME`."""
    if not isinstance(row, dict):
        raise UserError("It is not one JSON object. Save the file as JSONL, with an object on each line.")
    cells = {_column_name(key): value for key, value in row.items()}
    for kind in ("spans", "labels"):
        named = cells.pop(kind, None) or {}
        if not isinstance(named, dict):
            raise UserError(f'Its {kind} must have names, as in {{"name": ...}}. Give them those.')
        cells |= {f"{kind}.{_column_name(name)}": value for name, value in named.items()}
    return cells


def _markers(value: Any, name: str) -> list[str | range]:
    """A cell has a piece of the prompt, or a JSON list of pieces and of `[start, stop]` ranges of characters."""
    if isinstance(value, str) and re.match(r"""\s*\[\s*["'\[\]]""", value):
        value = _json(value)
    markers: list[str | range] = []
    for marker in value if isinstance(value, list) else filter(None, [_trimmed(value)]):
        match marker:
            case str() if marker.strip():
                markers.append(marker.strip())
            case [int(start), int(stop)]:
                markers.append(range(start, stop))
            case _:
                raise UserError(f"Its span {name} has {marker!r}. Give pieces of the prompt, or [[start, stop]].")
    return markers


def _text(value: Any, role: str) -> str:
    if type(value) not in (str, int):
        raise UserError(f"Its {role} is {str(value)[:60]}, which is not text. Give one string, in quotes.")
    if len(str(value)) > LONGEST_TEXT:
        raise UserError(f"Its {role} has over {LONGEST_TEXT:,} characters, which is the limit. Shorten it.")
    return str(value)


def _whole_number(written: str) -> int | None:
    """pandas and spreadsheets write 3 as 3.0 too. "3.000" is refused, as it is three thousand in much of the world."""
    if re.search(r"\.\d{3}$", written):
        return None
    try:
        number = float(written)
    except ValueError:
        return None
    return int(number) if number.is_integer() and abs(number) <= LARGEST_WHOLE_NUMBER else None


def _trimmed(value: Any) -> str:
    return "" if value is None else str(value).strip()


def _column_name(name: str) -> str:
    return name.strip().lower()


def _listed(columns: Sequence[str]) -> str:
    return ", ".join(column[:40] for column in columns[:20] if column)
