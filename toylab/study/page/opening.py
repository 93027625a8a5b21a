"""The report's opening: the task, an example in each mode, and what the studies found, in sentences."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from toylab.report import Block, Findings, Note, Transcript
from toylab.report.palette import MODE_NAMES
from toylab.study.description import Description
from toylab.study.results import Results, RunLabel
from toylab.study.study import Study
from toylab.study.tables import matching, stack

MOST_OPEN_GROUPS = 4


def in_brief(
    description: Description, examples: pd.DataFrame, studies: Sequence[Study], found: Mapping[str, Results]
) -> Iterator[Block]:
    if description.about:
        yield Note(description.about)
    labels = description.labels
    outputs = stack([found[study.name].table(study.outputs_file) for study in studies if study.outputs_file])
    for mode in dict.fromkeys(label.mode for label in labels):
        first = next(label for label in labels if label.mode == mode)
        for example in matching(examples, {"run": first.name}).to_dict("records"):
            yield _transcript(first, example, outputs)
    yield from _findings(labels, studies, found)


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


def _findings(labels: Sequence[RunLabel], studies: Sequence[Study], found: Mapping[str, Results]) -> Iterator[Findings]:
    groups = {label.group: label for label in labels}
    studies = sorted(studies, key=lambda study: study.of_training)  # How it works comes before how it learnt.
    for index, (group, label) in enumerate(groups.items()):
        sentences = [
            (sentence, study.name)
            for study in studies
            if group in set(found[study.name].by_run["group"])
            for sentence in study.findings(found[study.name], group)
        ]
        if sentences:
            seeds = sum(other.group == group for other in labels)
            name = ", ".join(filter(None, [MODE_NAMES.get(label.mode, label.mode), label.variant]))
            caption = "Brackets are 95% intervals."
            if seeds > 1:
                caption = f"Numbers are means of {seeds} seeds, and brackets span all the seeds' 95% intervals."
            yield Findings(f"{name}: what was found", sentences, caption, folded=index >= MOST_OPEN_GROUPS)
