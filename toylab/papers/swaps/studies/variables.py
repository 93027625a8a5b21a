"""Is the cup held in a subspace of one layer's states, along the trace or along the prompt?"""

from toylab.studies.variables import Variables, is_held
from toylab.study import Rule

CAN_DO_IT = Rule("The model follows the ball through these chains", "behavior/accuracy", above=0.9)


class SwapsVariables(Variables):
    claims = (
        is_held("cup", "Thinking holds the cup in one layer's state at each step", mode="thinking", id="cup_in_trace"),
        is_held(
            "cup",
            "Non-thinking holds the cup in one layer's state at each swap",
            mode="nonthinking",
            needs=[CAN_DO_IT],
            id="cup_in_prompt",
        ),
    )
