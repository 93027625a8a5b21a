"""Which studies there are for each task, in the order of the report."""

from collections.abc import Sequence
from dataclasses import dataclass

from toylab.errors import unknown_name
from toylab.studies.boxes.suite import TRACKING
from toylab.studies.common.dynamics import Dynamics
from toylab.studies.common.learning import Learning
from toylab.studies.counting.dynamics import CountingDynamics
from toylab.studies.counting.suite import APPENDIX_G, COUNTING, COUNTING_WHEN_NAMED, NEEDLES
from toylab.studies.study import Study

OWN_STUDIES: dict[str, Study] = {}
"""What users have registered. These run on every task."""


@dataclass(frozen=True)
class Suite:
    """`all` stands for the `usual` studies, and the others run when named. Claims are judged if there is a `paper`."""

    usual: Sequence[Study]
    others: Sequence[Study] = ()
    paper: str | None = None
    followed: Sequence[str] = ("behavior", "heads")
    """What `dynamics` runs by default."""
    dynamics_kind: type[Dynamics] = Dynamics

    @property
    def dynamics(self) -> Dynamics:
        studies = {study.name: study for study in (*self.usual, *self.others, *OWN_STUDIES.values())}
        return self.dynamics_kind(studies, [*self.followed, *OWN_STUDIES])

    @property
    def studies(self) -> dict[str, Study]:
        every = (Learning(), *self.usual, *self.others, *OWN_STUDIES.values(), self.dynamics)
        return {study.name: study for study in every}

    def named(self, name: str, of_a_run: bool) -> list[Study]:
        if name == "all":
            usual = [*self.usual, *OWN_STUDIES.values()]
            return [Learning(), *usual, self.dynamics] if of_a_run else usual
        if name not in self.studies:
            raise unknown_name("study for this task", name, ["all", *self.studies])
        return [self.studies[name]]


SUITES = {
    "counting": Suite(
        COUNTING,
        COUNTING_WHEN_NAMED,
        "Appendix G of “Targeted Retrieval, Compact Representations”",
        ("behavior", "heads", "geometry"),
        CountingDynamics,
    ),
    "needles": Suite(NEEDLES),
    "boxes": Suite(TRACKING, paper="“Do Language Models Track Entities Across State Changes?”", followed=("behavior",)),
}


def suite_of(task: str) -> Suite:
    """A user's own task gets the studies that do not need its answer to be a count."""
    return SUITES.get(task) or Suite([study for study in APPENDIX_G if not study.counts_needles])
