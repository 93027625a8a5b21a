"""The studies of counting and of needles, in the order of the report."""

from toylab.studies.common.ablation import Ablation
from toylab.studies.common.behavior import Behavior
from toylab.studies.common.heads import Heads
from toylab.studies.common.sources import Sources
from toylab.studies.counting.geometry import Geometry
from toylab.studies.counting.laws import Laws
from toylab.studies.counting.pathway.removal import Removal
from toylab.studies.counting.pathway.restoration import Restoration
from toylab.studies.counting.pathway.serial import Serial
from toylab.studies.counting.pathway.steering import Steering
from toylab.studies.counting.transfer import Transfer
from toylab.studies.counting.transplant import Transplant

APPENDIX_G = (Behavior(), Heads(), Geometry(), Ablation(), Sources(), Transplant())
PATHWAY = (Restoration(), Steering(), Removal(), Serial())
COUNTING, COUNTING_WHEN_NAMED = APPENDIX_G, PATHWAY
NEEDLES = (APPENDIX_G[0], Laws(), *APPENDIX_G[1:], *PATHWAY, Transfer())
