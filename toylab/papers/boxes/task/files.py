"""Reads stories for a pretrained model from the JSONL files that other work on this task uses."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from random import Random

from toylab.papers.boxes.task.generator import SHARES, initial_state
from toylab.papers.boxes.task.reading import BOX, NAME, Told, plain_name, read
from toylab.papers.boxes.task.settings import MOST_BOXES, BoxesSettings
from toylab.papers.boxes.task.wording import listing
from toylab.papers.boxes.task.world import Story
from toylab.tasks import SPLITS, Split, UserError

Rows = Sequence[tuple[int, str]]
"""Stories that end with their query, each with the number of its world."""
LARGEST_FILE_MB = 500
LONGEST_ROW = 100_000
MOST_NOUNS = 1000
_ENDING = re.compile(rf"(.*\b{BOX}\s+\w+)\s+(contains\b.*|is\s+empty\W*)", re.IGNORECASE | re.DOTALL)
_BLANK = re.compile(r"<\w+>\s*\.?")
"""How T5's files mark the place of the answer."""


def read_file(path: Path) -> list[Told]:
    """Every story of a JSONL file. A row that cannot be used is a `UserError` with its line and the cause."""
    if not path.is_file():
        raise UserError(f"task.path must name a JSONL file, and {path} is none.")
    if path.stat().st_size > LARGEST_FILE_MB * 10**6:
        raise UserError(f"{path} has over {LARGEST_FILE_MB} MB, which is the limit. Use a part of it.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as that.") from None
    if "\0" in text:
        raise UserError(f"{path} is not UTF-8 text. Save it as that.")
    if text.lstrip().startswith("["):
        raise UserError(f"{path} is a JSON array. Save it as JSONL, with one object on each line and no brackets.")
    stories = []
    for number, line in enumerate(text.split("\n"), start=1):
        try:
            if line.strip():
                stories.append(_read_row(line))
        except ValueError as error:
            cause = " ".join(str(error).split())
            raise UserError(f"Cannot use line {number} of {path}: {cause}. Correct or remove that line.") from None
    if not stories:
        raise UserError(f"{path} has no rows. Give a JSONL file with a story on each line.")
    return stories


def _read_row(line: str) -> Told:
    sentence, content = _texts(line)
    if (ending := _ENDING.fullmatch(sentence.strip())) is None:
        raise ValueError("it does not end by saying what a box contains")
    told = read(f"{ending[1]} contains")
    story = told.story
    if max((story.query, *story.states[-1])) >= MOST_BOXES:
        raise ValueError(f"its boxes go beyond {MOST_BOXES - 1}, which is the limit")
    _check_taken(story)
    for answer in filter(None, (ending[2], content)):
        stated = set(map(plain_name, NAME.findall(_BLANK.sub("", answer)))) - {"contains", "is", "empty"}
        if stated != set(story.answer):
            raise ValueError(f"its story leaves {listing(story.answer)} in the box, and its answer is '{answer[:99]}'")
    return told


def _texts(line: str) -> tuple[str, str]:
    """A row's whole story, and the answer that it gives apart, if any."""
    if len(line) > LONGEST_ROW:
        raise ValueError(f"it has over {LONGEST_ROW:,} characters, which is the limit")
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error.msg}), and each line must be one whole object") from None
    except RecursionError:
        raise ValueError("its brackets are nested too deeply") from None
    fields = {key.strip().lower(): value for key, value in row.items()} if isinstance(row, dict) else {}
    sentence, masked, content = (fields.get(key) for key in ("sentence", "sentence_masked", "masked_content"))
    if sentence is None and isinstance(masked, str) and isinstance(content, str):
        sentence = f"{_BLANK.sub('', masked).rstrip()} {_BLANK.sub('', content).lstrip()}"
    if not isinstance(sentence, str):
        raise ValueError("it has no text under 'sentence', nor under 'sentence_masked' and 'masked_content'")
    return sentence, str(content or "")


def _check_taken(story: Story) -> None:
    """In "Move the rest from Box 0", "rest" is no object, and doing nothing would be a guess."""
    placed: set[str] = set()
    for phrase in story.phrases:
        if phrase.source is None:
            placed.update(phrase.objects)
        elif unknown := [name for name in phrase.objects if name not in placed]:
            raise ValueError(f"it takes '{unknown[0]}' out of a box, and no earlier phrase has that object")


def split_stories(stories: list[Told], task: BoxesSettings) -> dict[Split, Rows]:
    """Stories with one initial state are of one world. Each split keeps at most `task.examples`."""
    rng = Random(task.seed)
    worlds = sorted({initial_state(told.story.phrases) for told in stories})
    rng.shuffle(worlds)
    numbers = {world: index for index, world in enumerate(worlds)}
    edge = int(len(worlds) * SHARES["selection"])
    rows: dict[Split, list[tuple[int, str]]] = {split: [] for split in SPLITS}
    for told in stories:
        world = numbers[initial_state(told.story.phrases)]
        rows["selection" if world < edge else "evaluation"].append((world, f"{told.context} {told.query}"))

    def sample(every: Rows) -> Rows:
        kept = rng.sample(range(len(every)), min(task.examples or len(every), len(every)))
        return [every[index] for index in sorted(kept)]

    return {split: sample(every) for split, every in rows.items()}
