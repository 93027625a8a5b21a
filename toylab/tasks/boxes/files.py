"""Stories for a pretrained model: generated, or read from the JSONL files that other work on this task uses."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from random import Random
from typing import Any

from toylab.errors import UserError
from toylab.tasks.boxes.generator import SHARES, Worlds, initial_state
from toylab.tasks.boxes.nouns import NOUNS
from toylab.tasks.boxes.settings import MOST_BOXES, BoxesSettings
from toylab.tasks.boxes.task import BoxesTask, Reader, Rows
from toylab.tasks.boxes.wording import NAME, Told, listing, read, tell
from toylab.tasks.task import SPLITS, Split

LONGEST_ROW = 100_000
MOST_NOUNS = 1000
_ENDING = re.compile(r"(.*\bbox\s+\w+)\s+(contains\b.*|is\s+empty\W*)", re.IGNORECASE | re.DOTALL)


def text_task(task: BoxesSettings, reader: Reader) -> BoxesTask:
    for key in ("scenarios", "curriculum"):
        if getattr(task, key):
            raise UserError(f"task.{key} says what training shows, and cannot apply here. Leave it out.")

    def drawn(split: Split) -> Rows:
        worlds = Worlds(task, NOUNS[: task.objects], Random(f"{task.seed} {split}"))
        return [(world, tell(story)) for world, story in worlds.held_out(split)]

    generated = BoxesTask(task, "nonthinking", reader, NOUNS[: task.objects], drawn)
    if task.path is None:
        return generated
    stories = read_file(path := Path(task.path).expanduser())
    named = sorted({name for told in stories for name in told.story.mentioned})
    if len(named) > MOST_NOUNS:
        raise UserError(f"{task.path} names over {MOST_NOUNS:,} objects, which is the limit. Use a part of it.")
    boxes = 1 + max(box for told in stories for box in (told.story.query, *told.story.states[-1]))
    rows, nouns = _split(stories, task), list(dict.fromkeys([*named, *generated.nouns]))
    own = BoxesTask(task, "nonthinking", reader, nouns, rows.__getitem__, boxes)
    own.generated, own.source = generated, f"{sum(map(len, rows.values())):,} of {len(stories):,} rows of {path.name}"
    return own


def read_file(path: Path) -> list[Told]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as that.") from None
    stories = []
    for number, line in enumerate(lines, start=1):
        try:
            stories += [_read_row(line)] if line.strip() else []
        except ValueError as error:
            raise UserError(f"Cannot use line {number} of {path}: {error}. Correct or remove that line.") from None
    if not stories:
        raise UserError(f"{path} has no rows. Give a JSONL file with a story on each line.")
    return stories


def _read_row(line: str) -> Told:
    if len(line) > LONGEST_ROW:
        raise ValueError(f"it has over {LONGEST_ROW:,} characters, which is the limit")
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error.msg})") from None
    fields: Mapping[str, Any] = {key.lower(): value for key, value in row.items()} if isinstance(row, dict) else {}
    sentence, masked, content = (fields.get(key) for key in ("sentence", "sentence_masked", "masked_content"))
    if sentence is None and isinstance(masked, str) and isinstance(content, str):
        sentence = f"{masked} {content}"
    if not isinstance(sentence, str):
        raise ValueError("it has no text under 'sentence', nor under 'sentence_masked' and 'masked_content'")
    if (ending := _ENDING.fullmatch(sentence.strip())) is None:
        raise ValueError("it does not end by saying what a box contains")
    told = read(f"{ending[1]} contains")
    if max((told.story.query, *told.story.states[-1])) >= MOST_BOXES:
        raise ValueError(f"its boxes go beyond {MOST_BOXES - 1}, which is the limit")
    for answer in filter(None, (ending[2], content)):
        stated = {name.lower() for name in NAME.findall(re.sub("<.*?>", "", str(answer)))} - {"contains", "is", "empty"}
        if stated != set(told.story.answer):
            raise ValueError(f"its story leaves {listing(told.story.answer)} in the box, and its answer is '{answer}'")
    return told


def _split(stories: list[Told], task: BoxesSettings) -> dict[Split, Rows]:
    """Stories with one initial state are of one world. Each split keeps at most `task.examples`."""

    rng, worlds = Random(task.seed), sorted({initial_state(told.story.phrases) for told in stories})
    rng.shuffle(worlds)
    number, edge = {world: index for index, world in enumerate(worlds)}, int(len(worlds) * SHARES["selection"])
    rows: dict[Split, list[tuple[int, str]]] = {split: [] for split in SPLITS}
    for told in stories:
        world = number[initial_state(told.story.phrases)]
        rows[SPLITS[world >= edge]].append((world, f"{told.context} {told.query}"))
    return {
        split: [each[i] for i in sorted(rng.sample(range(len(each)), min(task.examples or len(each), len(each))))]
        for split, each in rows.items()
    }
