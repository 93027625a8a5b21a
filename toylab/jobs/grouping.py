"""Which runs are seeds of one recipe, and which are the same seed over again."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from toylab.config import CIRCUMSTANCES
from toylab.errors import UserError, unknown_name
from toylab.jobs.finding import CODE, Found
from toylab.runs import RunFolder
from toylab.settings import flatten

START = "init_from"
FINAL = "final"
"""The step of finished runs that ended at different steps."""


def distinct(runs: Sequence[Found], warnings: list[str]) -> list[Found]:
    """One run for each seed of each recipe: the one that is furthest on, and of those the first."""
    kept: dict[str, Found] = {}
    for run in sorted(runs, key=lambda run: (-run.step, len(run.name))):
        first = kept.setdefault(_recipe_and_seed(run), run)
        if first is not run:
            is_copy = first.folder.info().get("id") == run.folder.info().get("id")
            relation = "is a copy of" if is_copy else "has the same settings and seed as"
            warnings.append(f"{run.name} {relation} {first.name}. They count once, so only {first.name} is analysed.")
    return [run for run in runs if kept[_recipe_and_seed(run)] is run]


def comparable(runs: Sequence[Found], group_by: Sequence[str]) -> list[Found]:
    """The runs with just those settings that may set them apart.

    A run that is behind the others is not one more seed of them, but finished runs are, wherever each ended. An edit
    of a `code` file between two seeds may be anything; one seed trained under both versions is a comparison.
    """
    final_steps = {run.step for run in runs if run.is_final}
    compares_code = _one_seed_differs_in(CODE, runs)
    starts = {} if START in group_by else _kinds_of_start(runs)

    def settings(run: Found) -> dict[str, Any]:
        kept = {key: value for key, value in run.settings.items() if key != CODE or compares_code}
        if kept.get(START) in starts:
            kept[START] = starts[kept[START]]
        return kept | {"step": FINAL if run.is_final and len(final_steps) > 1 else run.step}

    return [replace(run, settings=settings(run)) for run in runs]


def _one_seed_differs_in(key: str, runs: Sequence[Found]) -> bool:
    return len({_recipe_and_seed(run, ignoring=key) for run in runs}) < len(runs)


def _kinds_of_start(runs: Sequence[Found]) -> dict[Any, str]:
    """For each `init_from`, the one that stands for all that are like it, so that their runs are seeds of one group.

    Checkpoints are alike if their own runs are seeds of one recipe. Those whose runs are gone are taken to be alike,
    unless one seed was started from two of them: that is a comparison, and then only a seed in the path is ignored.
    """
    paths = dict.fromkeys(run.settings[START] for run in runs if run.settings.get(START))
    kinds = {path: _origin(Path(path)) for path in paths}
    orphans = [run for run in runs if run.settings.get(START) and kinds[run.settings[START]] is None]
    if _one_seed_differs_in(START, orphans):
        kinds = {path: kind or _without_seed(path) for path, kind in kinds.items()}
    alike: dict[str | None, list[str]] = defaultdict(list)
    for path, kind in kinds.items():
        alike[kind].append(path)
    names = {kind: same[0] if len(same) == 1 else f"{same[0]} and its like" for kind, same in alike.items()}
    return {path: names[kind] for path, kind in kinds.items()}


def _origin(checkpoint: Path) -> str | None:
    """The recipe and the step that made a checkpoint, if it still lies in its run."""
    folder = RunFolder(checkpoint.parent.parent)
    try:
        settings = flatten(folder.config())
    except UserError:
        return None
    recipe = {key: value for key, value in settings.items() if key not in ("seed", "experiment", *CIRCUMSTANCES)}
    if (start := recipe.get(START)) and Path(start).parent != checkpoint.parent:
        recipe[START] = _origin(Path(start)) or _without_seed(start)
    last = [folder.checkpoint(step) for step in folder.steps()[-1:]]
    is_final = folder.info().get("status") == "finished" and checkpoint in last
    return str([sorted(recipe.items()), FINAL if is_final else checkpoint.name])


def _without_seed(path: str) -> str:
    return re.sub(r"seed[_=-]?\d+", "seed", path)


def compared_keys(runs: Sequence[Found], group_by: Sequence[str] | None, warnings: list[str]) -> list[str]:
    """The settings that split runs into groups, beside the mode: by default, all that differ but the seed."""
    known = list(dict.fromkeys(key for run in runs for key in run.settings))

    keys: list[str] = []

    def count_groups(by: Sequence[str]) -> int:
        return len({tuple(str(run.settings.get(key)) for key in by) for run in runs})

    def splits_further(key: str) -> bool:
        return count_groups([*keys, key]) > count_groups(keys)

    for given in group_by or ():
        key = f"{given}.name" if given not in known and f"{given}.name" in known else given
        if key not in known:
            raise unknown_name("setting to group by", key, known)
        if key != "mode":
            keys.append(key)

    # A key that only follows others, as the step follows train.steps, would just lengthen the labels.
    varied = [key for key in known if key not in ("mode", "seed")]
    if group_by is None:
        for key in varied:
            if splits_further(key):
                keys.append(key)
    if mixed := [key for key in varied if splits_further(key)]:
        warnings.append(f"Runs that differ in {', '.join(mixed)} may be pooled here, as group_by leaves that out.")
    return keys


def _recipe_and_seed(run: Found, ignoring: str = "") -> str:
    """`experiment` only names the preset from which the other settings came."""
    settings = {key: value for key, value in run.settings.items() if key not in ("experiment", ignoring)}
    return str([run.mode, sorted(settings.items())])
