"""The order in which things are learnt."""

from toylab.papers.counting.studies.claims.modes import thinking
from toylab.papers.counting.studies.claims.retrieval import LEARNT_TARGETED, SUCCESSOR
from toylab.papers.counting.studies.claims.states import HOLDS_COUNT
from toylab.study import Claim, Rule

DYNAMICS = (
    Claim(
        "Successor-like attention comes before targeted retrieval",
        thinking("lag", of="T_h after U_h"),
        paper="at step 400, U_h 0.267 and T_h 0.006",
        above=0,
        needs=(SUCCESSOR, LEARNT_TARGETED),
    ),
    Claim(
        "The count is decodable before it can be generated",
        thinking("lag", of="accuracy after NCC"),
        paper="at step 400, NCC 100% and accuracy 12%",
        above=0,
        needs=(HOLDS_COUNT,),
    ),
    Claim(
        "Running-index decoding falls late in training",
        thinking("fall_from_peak"),
        paper="0.42 (73.7% to 31.4%)",
        above=0,
        beyond=(Rule("At its peak, the probe beats position alone", thinking("peak_over_position"), above=0),),
    ),
)
