"""Form, retrieve and consolidate: how a count is made with no trace."""

from toylab.studies.claims import Claim, Rule
from toylab.studies.counting.claims.modes import nonthinking
from toylab.studies.counting.claims.states import NEEDLES_HOLD_INDEX
from toylab.studies.counting.pathway.steering import POSITIVE_CONTROL
from toylab.studies.outcomes import MOST_INVALID

LEAST_ERROR = 0.05
"""The paper takes a smaller change of |E - N| / N for none."""

FORMS = Claim(
    "Shallow needle states restore the count",
    "0.47 to 0.50",
    nonthinking("early_effect"),
    above=LEAST_ERROR,
    beyond=(Rule("They do more than ordinary text", nonthinking("early_over_ordinary"), above=0),),
    needs=(Rule("Taking the needles out spoils the count", nonthinking("damage"), above=LEAST_ERROR),),
)
FADES = Claim(
    "Deep needle states restore less", "0.47 to under 0.05", nonthinking("fading"), above=LEAST_ERROR, needs=(FORMS,)
)
RESTORATION = (FORMS, FADES)

_at_the_answer = nonthinking("most_moved", direction=POSITIVE_CONTROL)
STEERING = (
    Claim(
        "A push on the last needle does not steer the answer",
        "Appendix D.2",
        nonthinking("most_moved", direction="count"),
        below=0.5,
        needs=(FORMS, NEEDLES_HOLD_INDEX, Rule("A push at the answer query does steer it", _at_the_answer, above=0.5)),
    ),
)
REMOVAL = (
    Claim(
        "The answer needs the count's subspace",
        "Figure 19B",
        nonthinking("late_excess_error"),
        above=LEAST_ERROR,
        needs=(Rule("The format survives", nonthinking("late_invalid"), below=MOST_INVALID, exact=True),),
    ),
)
SERIAL = (
    Claim(
        "Needles, retrieval and answer lie on one pathway",
        "Figure 20",
        nonthinking("effect", contrast="interaction"),
        below=0,
        also=(
            Rule("Cutting the retrieval does harm", nonthinking("effect", contrast="retrieval removal"), above=0),
            Rule("Cutting the answer's state does harm", nonthinking("effect", contrast="answer removal"), above=0),
        ),
        needs=(
            Rule("The needles restore the count", nonthinking("effect", contrast="restoration"), above=LEAST_ERROR),
        ),
    ),
)
