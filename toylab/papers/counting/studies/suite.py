"""The studies of counting and of needles, each with its claims and its figures' places in the paper."""

from toylab.papers.counting.studies.ablation import CountingAblation
from toylab.papers.counting.studies.behavior import CountingBehavior
from toylab.papers.counting.studies.claims import behavior, pathway, retrieval, states
from toylab.papers.counting.studies.geometry import Geometry
from toylab.papers.counting.studies.laws import Laws
from toylab.papers.counting.studies.pathway.removal import Removal
from toylab.papers.counting.studies.pathway.restoration import Restoration
from toylab.papers.counting.studies.pathway.serial import Serial
from toylab.papers.counting.studies.pathway.steering import Steering
from toylab.papers.counting.studies.transfer import Transfer
from toylab.papers.counting.studies.transplant import Transplant
from toylab.studies.heads import Heads
from toylab.studies.sources import Sources


class PretrainedHeads(Heads):
    from_scratch = False


PATHWAY = (
    Restoration().judging(*pathway.RESTORATION),
    Steering().judging(*pathway.STEERING),
    Removal().judging(*pathway.REMOVAL),
    Serial().judging(*pathway.SERIAL),
)
_heads = {"heads_profile": "Figures 2A and 4A"}
_geometry = Geometry().citing(geometry_noise="Eq. 1 and Figure 7", geometry_noise_ratio="Appendix C.2")
_transplant = Transplant().citing(transplant_directions="Figures 5C, 26 and 32")

COUNTING = (
    CountingBehavior().judging(*behavior.TOY).citing(behavior="Figure 34C"),
    Heads().judging(*retrieval.TOY_HEADS).citing(heads="Figure 35", **_heads),
    _geometry.judging(*states.TOY_GEOMETRY).citing(geometry_decoding="Figure 38", geometry_pca="Figure 37"),
    CountingAblation().judging(*retrieval.TOY_ABLATION).citing(ablation="Figure 36", ablation_successor="Appendix G.4"),
    Sources().judging(*retrieval.TOY_SOURCES).citing(sources="Figures 39 and 40B"),
    _transplant.judging(*states.TOY_TRANSPLANT).citing(transplant_counter="Figure 40A", transplant_answer="Figure 40C"),
    *PATHWAY,
)
NEEDLES = (
    CountingBehavior().judging(*behavior.PRETRAINED).citing(behavior_grid="Figures 1 and 10"),
    Laws(),
    PretrainedHeads().judging(*retrieval.PRETRAINED_HEADS).citing(heads="Figures 14 and 21", **_heads),
    _geometry.judging(*states.PRETRAINED_GEOMETRY).citing(geometry_decoding="Figure 15", geometry_pca="Figure 23"),
    CountingAblation().judging(*retrieval.PRETRAINED_ABLATION).citing(ablation="Figures 17 and 25"),
    Sources().judging(*retrieval.PRETRAINED_SOURCES).citing(sources="Figure 27"),
    _transplant.judging(*states.PRETRAINED_TRANSPLANT).citing(transplant_answer="Figures 18 and 19A"),
    *PATHWAY,
    Transfer().judging(*states.TRANSFER),
)
BY_TASK = {"counting": COUNTING, "needles": NEEDLES}
