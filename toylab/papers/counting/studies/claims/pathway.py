"""Form, retrieve and consolidate: how a count is made with no trace."""

from toylab.papers.counting.studies.claims.modes import nonthinking
from toylab.papers.counting.studies.claims.states import NEEDLES_HOLD_INDEX
from toylab.papers.counting.studies.pathway.steering import POSITIVE_CONTROL
from toylab.study import Claim, Quantity, Rule
from toylab.study.outcomes import MOST_INVALID

LEAST_ERROR = 0.05
"""The paper takes a smaller change of |E - N| / N for none."""


def _serial(contrast: str) -> Quantity:
    return nonthinking("effect", contrast=contrast)


FORMS = Claim(
    "Shallow needle states restore the count",
    nonthinking("early_effect"),
    paper="0.47 to 0.50",
    above=LEAST_ERROR,
    beyond=(Rule("They do more than ordinary text", nonthinking("early_over_ordinary"), above=0),),
    needs=(Rule("Taking the needles out spoils the count", nonthinking("damage"), above=LEAST_ERROR),),
    caveat=lambda results, group: "such a state still holds its token, so this comes close to putting the needle back",
)
FADES = Claim(
    "Deep needle states restore less",
    nonthinking("fading"),
    paper="0.47 to under 0.05",
    above=LEAST_ERROR,
    needs=(FORMS,),
)
RESTORATION = (FORMS, FADES)

_at_the_answer = nonthinking("most_moved", direction=POSITIVE_CONTROL)
STEERING = (
    Claim(
        "A push on the last needle does not steer the answer",
        nonthinking("most_moved", direction="count"),
        paper="Appendix D.2",
        below=0.5,
        needs=(FORMS, NEEDLES_HOLD_INDEX, Rule("A push at the answer query does steer it", _at_the_answer, above=0.5)),
    ),
)
REMOVAL = (
    Claim(
        "The answer needs the count's subspace",
        nonthinking("late_excess_error"),
        paper="Figure 19B",
        above=LEAST_ERROR,
        needs=(Rule("The format survives", nonthinking("late_invalid"), below=MOST_INVALID, exact=True),),
    ),
)
SERIAL = (
    Claim(
        "Needles, retrieval and answer lie on one pathway",
        _serial("interaction"),
        paper="Figure 20",
        below=0,
        also=(
            Rule("Cutting the retrieval does harm", _serial("retrieval removal"), above=0),
            Rule("Cutting the answer's state does harm", _serial("answer removal"), above=0),
        ),
        beyond=(
            Rule("Cutting the retrieval is worse than no cut", _serial("retrieval removal, against none"), above=0),
            Rule("Cutting the answer's state is worse than no cut", _serial("answer removal, against none"), above=0),
            Rule(
                "The second cut does not undo the first",
                _serial("retrieval removal, after the answer's"),
                above=-LEAST_ERROR,
            ),
            Rule(
                "Cutting the retrieval adds less after the answer's cut than after none",
                _serial("retrieval removal, after the answer's"),
                minus=_serial("retrieval removal"),
                below=-LEAST_ERROR,
            ),
        ),
        needs=(Rule("The needles restore the count", _serial("restoration"), above=LEAST_ERROR),),
        caveat=lambda results, group: "two cuts that each spoil the count would give this too, in series or not",
    ),
)
