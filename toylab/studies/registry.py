"""The studies by name, in the order of the report."""

from toylab.errors import unknown_name
from toylab.studies.ablation import Ablation
from toylab.studies.behavior import Behavior
from toylab.studies.dynamics import Dynamics
from toylab.studies.geometry import Geometry
from toylab.studies.heads import Heads
from toylab.studies.learning import Learning
from toylab.studies.sources import Sources
from toylab.studies.study import Study
from toylab.studies.transplant import Transplant

OF_ONE_MODEL: dict[str, Study] = {
    study.name: study for study in (Behavior(), Heads(), Geometry(), Ablation(), Sources(), Transplant())
}
DYNAMICS = Dynamics(OF_ONE_MODEL)
STUDIES: dict[str, Study] = {Learning.name: Learning(), **OF_ONE_MODEL, DYNAMICS.name: DYNAMICS}


def studies_named(name: str) -> list[Study]:
    if name != "all" and name not in STUDIES:
        raise unknown_name("study", name, ["all", *STUDIES])
    return list(STUDIES.values()) if name == "all" else [STUDIES[name]]
