"""Does the model keep a counter? The index and the count, each looked for as a subspace that can be swapped."""

from toylab.studies.variables import Variables, is_carried, is_held, is_recomputed

LISTING = ("thinking", "bullet")
COUNTER = "argued from transplants of whole states"
INDEX = (
    is_held("index", "Thinking holds the index of the next needle", mode=LISTING, id="holds_index", paper=COUNTER),
    is_carried(
        "index",
        "Thinking carries the index from item to item",
        mode=LISTING,
        id="carries_index",
        paper=COUNTER,
        needs="holds_index",
    ),
    is_recomputed(
        "index",
        "Thinking works the index out anew at each item",
        mode=LISTING,
        id="recomputes_index",
        paper="the rival of its counter",
        needs="holds_index",
    ),
    is_held(
        "index",
        "Non-thinking reads its answer from a running count at the last needle",
        mode="nonthinking",
        id="holds_running_count",
        paper="the rival of its broad retrieval",
    ),
)


class PretrainedVariables(Variables):
    tasks = ("needles",)
    claims = INDEX


class ToyVariables(Variables):
    tasks = ("counting",)
    claims = (
        *INDEX,
        *(
            is_held(
                "count",
                f"{name} holds the count before its last layer",
                mode=mode,
                id=f"holds_count_{mode}",
                paper="argued from probes and transplants",
            )
            for mode, name in (("thinking", "Thinking"), ("nonthinking", "Non-thinking"))
        ),
    )
