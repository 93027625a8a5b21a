"""Does the model keep a box's state, or look it up when asked? The queried box and its contents, as subspaces."""

from toylab.studies.variables import Variables, is_held

LOOKS_UP = "argued from probes and path patching"


class BoxesVariables(Variables):
    claims = (
        is_held("box", "The last token of the query holds which box is asked about", id="holds_box", paper=LOOKS_UP),
        is_held(
            "contents",
            "Non-thinking holds the box's contents before its last layer",
            mode="nonthinking",
            id="holds_final_contents",
            paper=LOOKS_UP,
        ),
        is_held(
            "contents",
            "Thinking holds the box's contents where it begins each step",
            mode="thinking",
            id="holds_running_contents",
            paper="not tested there",
        ),
    )
