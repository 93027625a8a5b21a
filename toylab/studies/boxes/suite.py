"""The studies of boxes. The task's spec says which are usual, and their order."""

from toylab.studies.boxes.behavior import TrackingBehavior
from toylab.studies.boxes.circuit import CircuitStudy
from toylab.studies.boxes.erase import Erase
from toylab.studies.boxes.erase_along import EraseAlong
from toylab.studies.boxes.erase_variants import EraseVariants
from toylab.studies.boxes.failures import Failures
from toylab.studies.boxes.rank_shift import PutShift, RankShift
from toylab.studies.boxes.remove_patching import RemovePatching
from toylab.studies.boxes.state_probes import StateProbes
from toylab.studies.boxes.subspace import Subspace
from toylab.studies.boxes.tag_probes import TagProbesStudy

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
