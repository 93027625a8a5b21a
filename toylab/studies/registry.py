"""Which studies there are for each task, in the order of the report."""

from collections.abc import Sequence
from dataclasses import dataclass

from toylab.errors import unknown_name
from toylab.studies.ablation import Ablation
from toylab.studies.behavior import Behavior
from toylab.studies.dynamics import Dynamics
from toylab.studies.dynamics.counting import CountingDynamics
from toylab.studies.geometry import Geometry
from toylab.studies.heads import Heads
from toylab.studies.laws import Laws
from toylab.studies.learning import Learning
from toylab.studies.pathway.removal import Removal
from toylab.studies.pathway.restoration import Restoration
from toylab.studies.pathway.serial import Serial
from toylab.studies.pathway.steering import Steering
from toylab.studies.sources import Sources
from toylab.studies.study import Study
from toylab.studies.tracking.behavior import TrackingBehavior
from toylab.studies.tracking.circuit import CircuitStudy
from toylab.studies.tracking.erase import Erase
from toylab.studies.tracking.failures import Failures
from toylab.studies.tracking.rank_shift import RankShift
from toylab.studies.tracking.state_probes import StateProbes
from toylab.studies.tracking.subspace import Subspace
from toylab.studies.tracking.tag_probes import TagProbesStudy
from toylab.studies.transfer import Transfer
from toylab.studies.transplant import Transplant

APPENDIX_G = (Behavior(), Heads(), Geometry(), Ablation(), Sources(), Transplant())
PATHWAY = (Restoration(), Steering(), Removal(), Serial())
TRACKING = (
    TrackingBehavior(),
    StateProbes(),
    TagProbesStudy(),
    CircuitStudy(),
    Subspace(),
    RankShift(),
    Erase(),
    Failures(),
)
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
        APPENDIX_G,
        PATHWAY,
        "Appendix G of “Targeted Retrieval, Compact Representations”",
        ("behavior", "heads", "geometry"),
        CountingDynamics,
    ),
    "needles": Suite((APPENDIX_G[0], Laws(), *APPENDIX_G[1:], *PATHWAY, Transfer())),
    "boxes": Suite(TRACKING, paper="“Do Language Models Track Entities Across State Changes?”", followed=("behavior",)),
}


def suite_of(task: str) -> Suite:
    """A user's own task gets the studies that do not need its answer to be a count."""
    return SUITES.get(task) or Suite([study for study in APPENDIX_G if not study.counts_needles])
