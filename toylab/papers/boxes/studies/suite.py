"""The studies of boxes. The task's spec says which are usual, and their order."""

from toylab.papers.boxes.studies.behavior import TrackingBehavior
from toylab.papers.boxes.studies.circuit import CircuitStudy
from toylab.papers.boxes.studies.erase import Erase
from toylab.papers.boxes.studies.erase_along import EraseAlong
from toylab.papers.boxes.studies.erase_variants import EraseVariants
from toylab.papers.boxes.studies.failures import Failures
from toylab.papers.boxes.studies.put_shift import PutShift
from toylab.papers.boxes.studies.rank_shift import RankShift
from toylab.papers.boxes.studies.remove_patching import RemovePatching
from toylab.papers.boxes.studies.state_probes import StateProbes
from toylab.papers.boxes.studies.subspace import Subspace
from toylab.papers.boxes.studies.tag_probes import TagProbesStudy

TRACKING = (
    TrackingBehavior(),
    StateProbes(),
    TagProbesStudy(),
    CircuitStudy(),
    Subspace(),
    RankShift(),
    PutShift(),
    Erase(),
    EraseVariants(),
    EraseAlong(),
    RemovePatching(),
    Failures(),
)
BY_TASK = {"boxes": TRACKING}
