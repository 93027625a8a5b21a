"""Divides a plan into passes: which conditions run side by side, and for how many examples at a time."""

from dataclasses import dataclass
from typing import TypeVar

from toylab.budget import Budget
from toylab.model.attention_rule import QUERIES_AT_ONCE
from toylab.model.cache import with_spare
from toylab.subject.backend import Backend
from toylab.subject.plan import Plan
from toylab.subject.sites import PATTERN_SITES

T = TypeVar("T")

MOST_BRANCH_TOKENS = 256
"""Branches of one row attend over each other's masked slots, so only this many tokens of them share a pass."""
OVERHEAD_TOKENS = {"cpu": 100, "cuda": 4000}
"""Merely starting a block costs about as much as so many tokens in it."""
CACHE_COST = 5
"""Reading one cached token costs about this many new tokens, divided by the model's width."""
LARGE_MODEL = 12 * 768
"""The layers times the width of GPT-2."""
WORKINGS = 16
"""A block holds about so many vectors of the model's width for each token that it is working on."""
ENOUGH_FOR_A_STEP = {"cpu": 128, "cuda": 1024}
"""A step of generation with more tokens than this takes no less time for each."""
REFILL_SHARE = 0.125
"""New prompts are read once this share of a pool's rows has finished."""
MASKED_SLOTS_PER_WIDTH = 4
"""Attending over so many times the width in masked slots costs a token nearly as much as its own weights do."""


@dataclass(frozen=True)
class Writing:
    """Each group of conditions writes in a pool of `rows`, for the batches of one round after another.

    The groups share the prefixes of a round's batches, which are kept until the round ends.
    """

    groups: list[list[int]]
    rounds: list[list[list[int]]]
    rows: int


def schedule(plan: Plan, budget: Budget) -> tuple[list[list[int]], list[slice]]:
    """Groups of conditions, and batches of examples whose passes fit the budget."""
    groups, rows = _groups_and_rows(plan, budget, len(plan.conditions))
    return groups, [slice(first, min(first + rows, len(plan.examples))) for first in range(0, len(plan.examples), rows)]


def schedule_writing(plan: Plan, examples: list[int], max_tokens: int, budget: Budget) -> Writing:
    """For these examples of the plan. Every row has room for the longest output, so none is ever pushed out."""
    backend, caches = plan.backend, budget.for_caches(plan.backend.device)
    per_token, prefix = cached_numbers(plan), int(plan.starts.max())
    if backend.mixing == "anywhere":  # Each step is a pass over all the tokens.
        caches, per_token = budget, WORKINGS * backend.width
    steps = min(max_tokens - 1, backend.max_positions - int(plan.lengths.min()))
    rest_of_prompt = int((plan.lengths - plan.starts).max())
    branch = rest_of_prompt + steps

    fitting = (caches.holds(per_token) - 2 * prefix) // branch
    worthwhile = max(prefix, MASKED_SLOTS_PER_WIDTH * backend.width) // branch
    groups, batch = _groups_and_rows(plan, budget, max(1, min(fitting, worthwhile)))
    branches = max(map(len, groups))

    # The branches read the rest of the prompt into the prefix's own buffers, and those are kept for the next group.
    kept_prefix = with_spare(prefix + branches * rest_of_prompt) * per_token if len(groups) > 1 else 0
    slots = with_spare(prefix + branches * branch)
    fit = caches.holds(kept_prefix + slots * per_token + 4 * branches * backend.vocabulary_size)
    enough = max(1, ENOUGH_FOR_A_STEP[backend.device.type] // branches)
    rows = min(fit, max(batch, enough))
    # Half of a small pool would be too few rows, so it is refilled early.
    if len(groups) == 1 and rows < min(len(examples), 2 * enough):
        batch = min(batch, max(1, int(REFILL_SHARE * rows)))
    batch = min(batch, rows)

    lengths = plan.lengths.tolist()
    longest_first = sorted(examples, key=lambda example: -lengths[example])
    batches = _split(longest_first, batch)
    return Writing(groups, _split(batches, rows // batch) if len(groups) > 1 else [batches], rows)


def is_large(backend: Backend) -> bool:
    """Whether its weights are so many that a pass must hold many tokens to be worth reading them for."""
    return backend.layers * backend.width >= LARGE_MODEL


def tokens_at_once(backend: Backend, budget: Budget) -> int:
    """How many tokens of prompts are read in one piece."""
    return budget.holds(WORKINGS * backend.width + 3 * backend.state_size)


def cached_numbers(plan: Plan) -> int:
    """What one token's keys and values take in all layers, as so many float32 numbers."""
    unshared = {layer for site, layer in plan.sites if site in ("k", "v")}  # There each head gets a copy.
    total = 0
    for layer, keys in plan.backend.keys.items():
        heads = plan.backend.heads if layer in unshared else len(keys)
        total += 2 * heads * keys[0].nbytes
    return total // 4


def _split(things: list[T], size: int) -> list[list[T]]:
    return [things[first : first + size] for first in range(0, len(things), size)]


def _groups_and_rows(plan: Plan, budget: Budget, most_branches: int) -> tuple[list[list[int]], int]:
    """The groups of conditions, and how many examples a pass of the largest can take."""
    widths = ((plan.lengths - plan.starts).amax(dim=1) + plan.new_tokens).tolist()
    rows = min(len(plan.examples), budget.holds(_numbers(plan, 1, max(widths))))
    groups = _groups(plan, widths, rows, most_branches if plan.backend.mixing == "attention" else 1)
    sizes = {(len(group), max(widths[condition] for condition in group)) for group in groups}
    return groups, budget.holds(max(_numbers(plan, branches, width) for branches, width in sizes))


def _groups(plan: Plan, widths: list[int], rows: int, most_branches: int) -> list[list[int]]:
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
        fits = 0 < len(joined) <= most_branches and tokens(joined) <= MOST_BRANCH_TOKENS
        if fits and cost(joined) <= cost(groups[-1]) + cost([condition]):
            groups[-1] = joined
        else:
            groups.append([condition])
    return groups


def _numbers(plan: Plan, branches: int, width: int) -> int:
    """About how many numbers a pass holds for one example."""
    backend = plan.backend
    slots = int(plan.starts.max()) + branches * width
    numbers = slots * (cached_numbers(plan) + WORKINGS * backend.width + 3 * backend.state_size)
    numbers += width * backend.width * len(set(plan.skips) - {0})

    def positions(*sites: str) -> int:
        reads = [read for read in plan.reads.values() if read.site in sites]
        return branches * max((plan.places.table(read.where).shape[1] for read in reads), default=0)

    queries = positions(*PATTERN_SITES)
    if any(edit.site in PATTERN_SITES for edit in plan.edits()):
        queries = max(queries, min(branches * width, QUERIES_AT_ONCE))
    logit_rows = positions("logits") if plan.reads else branches
    return numbers + 4 * queries * backend.heads * slots + 2 * logit_rows * backend.vocabulary_size
