"""Where is the cup held: in the trace's tokens, in a state that is carried along, or nowhere until the end?"""

from toylab.studies.variables import Variables, is_held
from toylab.study import Claim, Quantity, Rule

CAN_DO_IT = Rule("The model follows the ball through these chains", "behavior/accuracy", above=0.9)


class SwapsVariables(Variables):
    claims = (
        is_held("cup", "Thinking holds the cup at each step of its trace", mode="thinking", id="cup_in_trace"),
        Claim(
            "Thinking reads the cup back from what it has written",
            Quantity("text_alone", variable="cup"),
            above=0.9,
            mode="thinking",
            needs=["cup_in_trace"],
            id="cup_is_read_back",
        ),
        is_held(
            "cup",
            "Non-thinking holds the cup at each swap of the prompt",
            mode="nonthinking",
            needs=[CAN_DO_IT],
            id="cup_in_prompt",
        ),
    )
