"""The studies by name, in the order of the report."""

from collections.abc import Sequence

from toylab.errors import unknown_name
from toylab.studies.ablation import Ablation
from toylab.studies.behavior import Behavior
from toylab.studies.dynamics import Dynamics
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
from toylab.studies.transfer import Transfer
from toylab.studies.transplant import Transplant

APPENDIX_G = (Behavior(), Heads(), Geometry(), Ablation(), Sources(), Transplant())
PATHWAY = (Restoration(), Steering(), Removal(), Serial())
DYNAMICS = Dynamics({study.name: study for study in (*APPENDIX_G, *PATHWAY)})
OF_A_RUN: tuple[Study, ...] = (Learning(), *APPENDIX_G, DYNAMICS)
OF_NEEDLES: tuple[Study, ...] = (APPENDIX_G[0], Laws(), *APPENDIX_G[1:], *PATHWAY, Transfer())
STUDIES = {study.name: study for study in (OF_A_RUN[0], *OF_NEEDLES, DYNAMICS)}


def studies_named(name: str, usual: Sequence[Study]) -> list[Study]:
    """`all` stands for the usual ones."""
    if name != "all" and name not in STUDIES:
        raise unknown_name("study", name, ["all", *STUDIES])
    return list(usual) if name == "all" else [STUDIES[name]]
