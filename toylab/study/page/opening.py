"""The report's opening: the task, an example in each mode, and a paragraph on how each group does it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from toylab.report import Account, Block, Findings, Note, Transcript
from toylab.report.palette import MODE_NAMES
from toylab.study.description import Description
from toylab.study.results import Results, RunLabel
from toylab.study.study import Study
from toylab.study.tables import matching, stack

MOST_OPEN_GROUPS = 4
Saying = Callable[[Results, str], Iterator[str]]


def in_brief(
    description: Description, examples: pd.DataFrame, studies: Sequence[Study], found: Mapping[str, Results]
) -> Iterator[Block]:
    """`studies` are all of the task's, and `found` has the results of those that were run."""
    if description.about:
        yield Note(description.about)
    labels = description.labels
    stored = [study for study in studies if study.name in found]
    outputs = stack([found[study.name].table(study.outputs_file) for study in stored if study.outputs_file])
    for mode in dict.fromkeys(label.mode for label in labels):
        first = next(label for label in labels if label.mode == mode)
        for example in matching(examples, {"run": first.name}).to_dict("records"):
            yield _transcript(first, example, outputs)
    yield from _accounts(description, studies, found)
    yield from _not_run(studies, found)


def _transcript(run: RunLabel, example: Mapping[str, Any], outputs: pd.DataFrame) -> Transcript:
    if not isinstance(example.get("output"), str):
        # A large model's reply is the one that its behaviour was measured on.
        replies = matching(outputs, {"run": run.name, **example["labels"]})
        example = {**example, **next(iter(replies.filter(["output", "correct"]).to_dict("records")), {})}
    output = example["output"] if isinstance(example.get("output"), str) else None
    title = f"{MODE_NAMES.get(run.mode, run.mode)}: an example"
    if run.name != run.mode:
        title += f" from {run.name}"
    return Transcript(title, example["prompt"], example["gold"], output, bool(output and example["correct"]))


def _sentences(
    studies: Sequence[Study], found: Mapping[str, Results], group: str, said: Callable[[Study], Saying]
) -> list[tuple[str, str]]:
    """What each study that measured the group says of it, with the study's name."""
    measured = [study for study in studies if study.name in found and group in set(found[study.name].by_run["group"])]
    measured.sort(key=lambda study: study.of_training)  # How it works comes before how it learnt.
    return [(sentence, study.name) for study in measured for sentence in said(study)(found[study.name], group)]


def _name(label: RunLabel) -> str:
    return ", ".join(filter(None, [MODE_NAMES.get(label.mode, label.mode), label.variant]))


def _accounts(description: Description, studies: Sequence[Study], found: Mapping[str, Results]) -> Iterator[Account]:
    groups = {label.group: label for label in description.labels}
    for index, (group, label) in enumerate(groups.items()):
        if not (sentences := _sentences(studies, found, group, lambda study: study.explanation)):
            continue
        doubts = _sentences(studies, found, group, lambda study: study.doubts)
        runs = [run for run in description.runs if run.label.group == group]
        if len(runs) == 1 and runs[0].settings:
            doubts.append(("This is one seed, and another may work otherwise.", ""))
        seeds = f" ({len(runs)} seeds)" if len(runs) > 1 else ""
        yield Account(f"{_name(label)}: how it does the task{seeds}", sentences, doubts, index >= MOST_OPEN_GROUPS)


def _not_run(studies: Sequence[Study], found: Mapping[str, Results]) -> Iterator[Note]:
    missing = [study for study in studies if study.explains and study.name not in found]
    if missing:
        questions = "; ".join(f"{study.explains} (study={study.name})" for study in missing)
        yield Note(f"Not run yet, and able to tell more if they fit the task and the model: {questions}.")


def further_findings(
    labels: Sequence[RunLabel], studies: Sequence[Study], found: Mapping[str, Results]
) -> Iterator[Findings]:
    """They are folded once a study has explained something."""
    is_explained = any(study.explains and study.name in found for study in studies)
    for index, (group, label) in enumerate({label.group: label for label in labels}.items()):
        if sentences := _sentences(studies, found, group, lambda study: study.findings):
            seeds = sum(other.group == group for other in labels)
            caption = "Brackets are 95% intervals."
            if seeds > 1:
                caption = f"Numbers are means of {seeds} seeds, and brackets span all the seeds' 95% intervals."
            folded = is_explained or index >= MOST_OPEN_GROUPS
            yield Findings(f"{_name(label)}: what else was found", sentences, caption, folded)
