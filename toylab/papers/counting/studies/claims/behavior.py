"""Who counts better, and where each mode fails."""

from dataclasses import replace

from toylab.papers.counting.studies.claims.modes import nonthinking, thinking
from toylab.study import Claim, Rule

BETTER = Claim(
    "Thinking counts better than Non-thinking",
    thinking("accuracy"),
    paper="0.74 (95% against 21%)",
    minus=nonthinking("accuracy"),
    above=0,
    also=(Rule("Thinking beats a constant answer", thinking("over_constant"), above=0),),
)
RELIABLE = Claim("Thinking counts reliably", thinking("accuracy"), paper="0.95", above=0.9)
LARGE_COUNTS = Claim(
    "Non-thinking is unreliable at large counts",
    nonthinking("fall_with_count"),
    paper="100% at a count of 3, and 30% at 10",
    above=0.1,
    needs=(Rule("Non-thinking beats a constant answer", nonthinking("over_constant"), above=0),),
)
GROWING_LEAD = Claim(
    "Thinking's lead grows with the count",
    nonthinking("fall_with_count"),
    paper="Figures 1A and 1B",
    minus=thinking("fall_with_count"),
    above=0,
    needs=(BETTER,),
)
LONG_PASSAGES = Claim(
    "Thinking worsens in longer passages",
    thinking("fall_with_length"),
    paper="Figures 1C and 1D",
    above=0,
    needs=BETTER.also,
)

TOY = (BETTER, RELIABLE, LARGE_COUNTS, GROWING_LEAD)
PRETRAINED = (replace(BETTER, paper="0.28 to 0.63"), LARGE_COUNTS, GROWING_LEAD, LONG_PASSAGES)
