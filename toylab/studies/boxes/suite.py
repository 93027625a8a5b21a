"""The studies of boxes, in the order of the report."""

from toylab.studies.boxes.behavior import TrackingBehavior
from toylab.studies.boxes.circuit import CircuitStudy
from toylab.studies.boxes.erase import Erase
from toylab.studies.boxes.failures import Failures
from toylab.studies.boxes.rank_shift import RankShift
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
    Erase(),
    Failures(),
)
