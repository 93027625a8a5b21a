"""Divides a plan into passes: which conditions run side by side, and for how many examples at a time."""

from toylab.budget import Budget
from toylab.subject.mask import QUERIES_AT_ONCE
from toylab.subject.plan import Plan
from toylab.subject.sites import PATTERN_SITES

MOST_BRANCH_TOKENS = 256
"""Branches of one row attend over each other's masked slots, so only this many tokens of them share a pass."""
OVERHEAD_TOKENS = {"cpu": 100, "cuda": 4000}
"""Merely starting a block costs about as much as so many tokens in it."""
CACHE_COST = 5
"""Reading one cached token costs about this many new tokens, divided by the model's width."""


def schedule(plan: Plan, budget: Budget) -> tuple[list[list[int]], list[slice]]:
    """Groups of conditions, and batches of examples whose passes fit the budget."""
    widths = ((plan.lengths - plan.starts).amax(dim=1) + plan.new_tokens).tolist()
    rows = budget.chunks(len(plan.examples), _numbers(plan, 1, max(widths)))[0].stop
    groups = _groups(plan, widths, rows)
    largest = max(_numbers(plan, len(group), max(widths[condition] for condition in group)) for group in groups)
    return groups, budget.chunks(len(plan.examples), largest)


def _groups(plan: Plan, widths: list[int], rows: int) -> list[list[int]]:
    """A condition joins the group before it if that is cheaper than a pass of its own."""
    reading_the_cache = CACHE_COST * rows * int(plan.starts.max()) / plan.backend.width
    overhead = (OVERHEAD_TOKENS.get(plan.backend.device.type, 1000) + reading_the_cache) * (1 + plan.new_tokens)

    def tokens(group: list[int]) -> int:
        return len(group) * max(widths[condition] for condition in group)

    def cost(group: list[int]) -> float:
        blocks = plan.depth - min(plan.skips[condition] for condition in group)
        masked_attention = tokens(group) / (3 * plan.backend.width)
        return (blocks + 0.5) * (overhead + rows * tokens(group) * (1 + masked_attention))

    groups: list[list[int]] = []
    for condition in sorted(range(len(widths)), key=lambda condition: (-plan.skips[condition], widths[condition])):
        joined = [*groups[-1], condition] if groups else []
        if joined and tokens(joined) <= MOST_BRANCH_TOKENS and cost(joined) <= cost(groups[-1]) + cost([condition]):
            groups[-1] = joined
        else:
            groups.append([condition])
    return groups


def _numbers(plan: Plan, branches: int, width: int) -> int:
    """About how many numbers a pass holds for one example."""
    backend = plan.backend
    slots = int(plan.starts.max()) + branches * width
    # For each token: keys and values in every layer, and about 16 vectors of one block's workings.
    numbers = slots * backend.width * (2 * backend.layers + 16)
    numbers += width * backend.width * len(set(plan.skips) - {0})

    def positions(*sites: str) -> int:
        reads = [read for read in plan.reads.values() if read.site in sites]
        return branches * max((plan.places.table(read.where).shape[1] for read in reads), default=0)

    queries = positions(*PATTERN_SITES)
    if any(edit.site in PATTERN_SITES for edit in plan.edits()):
        queries = max(queries, min(branches * width, QUERIES_AT_ONCE))
    logit_rows = positions("logits") if plan.reads else branches
    return numbers + 4 * queries * backend.heads * slots + 2 * logit_rows * backend.vocabulary_size
