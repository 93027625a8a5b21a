"""Every study, from its checks to its estimates. The files of the packages say which there are."""

from collections.abc import Iterator
from functools import partial

from benchmarks.features.inputs import SIZES, context_of
from benchmarks.features.meter import Row, measure
from toylab.errors import NotMeasurable
from toylab.study import Context, Study
from toylab.suite import built_in_names, suite_of

MODES = {
    "counting": ("thinking", "nonthinking"),
    "boxes": ("nonthinking", "thinking"),
    "swaps": ("thinking", "nonthinking"),
    "needles": ("nonthinking",),
}
"""A study is timed in the first mode that it fits."""


def chosen() -> list[tuple[str, str]]:
    """A task and a name for each file that defines a study."""
    by_file: dict[str, tuple[str, str]] = {}
    for task in MODES:
        for name, study in suite_of(task).studies.items():
            is_common = type(study).__module__.startswith("toylab.studies.")
            if not (is_common and name in {timed for _, timed in by_file.values()}):
                by_file.setdefault(type(study).__module__, (task, name))
    if missing := set(built_in_names()) - {name for _, name in by_file.values()}:
        raise LookupError(f"The benchmark leaves out the studies {sorted(missing)}. Give their task some inputs.")
    return list(by_file.values())


def prepare(task: str, name: str) -> partial[Iterator[Row]]:
    study = suite_of(task).studies[name]
    for mode in MODES[task]:
        try:
            study.check(context_of(task, mode, SIZES[0]))
        except NotMeasurable:
            continue
        return partial(_rows, study, mode, {size: context_of(task, mode, size) for size in SIZES})
    raise LookupError(f"{name} fits no mode of {task}.")


def _rows(study: Study, mode: str, contexts: dict[int, Context]) -> Iterator[Row]:
    for size, context in contexts.items():
        call = "first" if size == SIZES[0] else "later"
        yield {"remark": mode, "size": size, "call": call} | measure(partial(study.run, context), context.subject)
