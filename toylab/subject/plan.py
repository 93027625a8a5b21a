"""Works out how little of each example, and of the model, each condition has to run."""

import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Int
from torch import Tensor

from toylab.subject.backend import Backend
from toylab.subject.interventions import Condition, Edit, Onward, Positions, Read
from toylab.subject.places import Places, padded
from toylab.subject.sites import PATTERN_SITES, stream_after
from toylab.tasks.example import Example

FEWEST_SHARED_TOKENS = 16
FEWEST_HANDED_ON = 1000
"""Shorter examples are run many at a time, and the first tokens of one would seldom serve all of the next batch."""
FEWEST_CONDITIONS_TO_SKIP = 3


def same_first_tokens(rows: Int[Tensor, "row token"], others: Int[Tensor, "#row token"]) -> Int[Tensor, " row"]:
    """How many tokens each row begins with that the other does too."""
    return (rows == others).cumprod(dim=1, dtype=torch.uint8).sum(dim=1)


class Plan:
    """A request that has passed `checks`.

    `new_tokens` is about how many tokens will be run after the examples. `awaited` names spans that lie among
    those. With `cached`, the examples' beginnings are at hand already, and are worth starting from. With
    `repeated`, the plan will be run many times.
    """

    def __init__(
        self,
        backend: Backend,
        examples: Sequence[Example],
        conditions: Sequence[Condition],
        reads: Mapping[str, Read],
        new_tokens: int = 0,
        *,
        awaited: Collection[str] = (),
        cached: bool = False,
        repeated: bool = False,
    ) -> None:
        self.backend, self.examples, self.conditions, self.reads = backend, examples, conditions, reads
        self.new_tokens, self.places = new_tokens, Places(examples, awaited, growing=not reads)
        self.tokens = padded([example.tokens for example in examples], 0)
        self.lengths = torch.tensor([len(example.tokens) for example in examples])
        self._check_places()

        self.depth = max((self.site_of(read)[1] for read in reads.values()), default=backend.layers)
        """The last layer that must run."""
        has_prefixes = backend.mixing == "attention"
        self.common = self._common_edits() if has_prefixes and not repeated else []
        """The edits that every condition begins with. They are made in the prefix, and so run once."""
        has_clean_prefixes = has_prefixes and not self.common
        self.shared = self._shared_tokens() if has_clean_prefixes else 0
        """How many first tokens are computed once for all examples."""
        self.handed_on = self._handed_on() if has_clean_prefixes else torch.zeros_like(self.lengths)
        """For each example, how many of its first tokens the next one can start from."""
        self.starts = self._starts(cached) if has_prefixes else self.lengths.new_zeros(len(conditions), len(examples))
        """For each condition and example, the first position that must be recomputed."""
        skipping_pays = repeated or (len(conditions) >= FEWEST_CONDITIONS_TO_SKIP and not self.common)
        self.skips = [self._skip(edits) if skipping_pays else 0 for edits in conditions]
        """For each condition, how many first blocks give what they give in the clean run."""
        requests: list[Read | Edit] = [*reads.values(), *self.edits()]
        self.sites = {*map(self.site_of, requests), *map(stream_after, (0, *self.skips, self.depth))}

    def edits(self) -> Iterator[Edit]:
        return (edit for condition in self.conditions for edit in condition)

    def has_users_edits(self) -> bool:
        return any(not type(edit).__module__.startswith("toylab.") for edit in self.edits())

    def site_of(self, request: Read | Edit) -> tuple[str, int]:
        return stream_after(self.backend.layers) if request.site == "logits" else (request.site, request.layer)

    def digest(self) -> str:
        """A hash of all that the results depend on."""
        digest = hashlib.sha256()
        hashed: dict[int, tuple[Tensor, bytes]] = {}  # Many edits may share a value.

        def add(value: object) -> None:
            if isinstance(value, Tensor):
                if id(value) not in hashed:
                    data = value.cpu().contiguous().flatten().view(torch.uint8).numpy().data
                    hashed[id(value)] = value, hashlib.sha256(data).digest()
                add((value.shape, value.dtype, hashed[id(value)][1]))
            else:
                digest.update(repr(value).encode())

        for value in (self.tokens, self.lengths, list(self.reads), [len(edits) for edits in self.conditions]):
            add(value)
        requests: list[Read | Edit] = [*self.reads.values(), *self.edits()]
        for request in requests:
            add(type(request).__name__)
            for name, value in vars(request).items():
                if name in ("where", "keys", "onto") and value is not None:
                    add(("after", value.after) if isinstance(value, Onward) else isinstance(value, str) and value)
                    value = self.places.bounds(value) if name == "onto" else self.places.table(value)
                add(value)
        return digest.hexdigest()

    def _check_places(self) -> None:
        """Making a place's table refuses one that holds no token."""
        of_reads = [place for read in self.reads.values() for place in (read.where, read.onto)]
        of_edits = [place for edit in self.edits() for place in (edit.where, edit.keys)]
        for place in (*of_reads, *of_edits):
            if place is not None:
                self.places.table(place)

    def _common_edits(self) -> list[Edit]:
        """Only if they begin far earlier than any other, since a prefix with edits can be shared with nothing else."""
        if len(self.conditions) < 2 or not all(self.conditions) or self.has_users_edits():
            return []
        common: list[Edit] = []
        for edit, *others in zip(*self.conditions, strict=False):
            is_plain = edit.site not in PATTERN_SITES and not edit.requires_grad and not isinstance(edit.where, Onward)
            if not is_plain or any(other is not edit for other in others):
                break
            common.append(edit)
        if not common:
            return []
        rest = [edit.where for edits in self.conditions for edit in edits[len(common) :]]
        branching = self._first([*rest, *(read.where for read in self.reads.values())], self.lengths - 1)
        spared = branching - self._first([edit.where for edit in common], branching)
        return common if 2 * spared.sum() > self.lengths.sum() else []

    def _shared_tokens(self) -> int:
        """What follows a cache needs a mask, which slows attention. That matters less in a wide model."""
        length = self.tokens.shape[1]
        least_share = min(1 / 4, length / (6 * self.backend.width))
        count = min(int(same_first_tokens(self.tokens, self.tokens[0]).min()), int(self.lengths.min()) - 1)
        worthwhile = len(self.examples) > 1 and count >= max(FEWEST_SHARED_TOKENS, int(least_share * length))
        return count if worthwhile else 0

    def _handed_on(self) -> Int[Tensor, " example"]:
        if self.tokens.shape[1] < FEWEST_HANDED_ON:
            return torch.zeros_like(self.lengths)
        alike = F.pad(same_first_tokens(self.tokens[:-1], self.tokens[1:]), (0, 1))
        return alike.where(alike >= FEWEST_HANDED_ON, 0)

    def _starts(self, cached: bool) -> Int[Tensor, "condition example"]:
        needed = self._first([read.where for read in self.reads.values()], self.lengths - 1)
        inherited = torch.minimum(self.handed_on[:-1], needed[1:])
        cached = cached or bool((inherited > self.tokens.shape[1] // 4).any())
        if not (self.new_tokens or cached or any(self.conditions)):
            # No two conditions share a prefix, so one pass does all that the examples do not share.
            needed = needed.clamp(max=self.shared)
        own = [edits[len(self.common) :] for edits in self.conditions]
        felt = [[edit.where for edit in edits if self._reaches_others(edit)] for edits in own]
        return torch.stack([self._first(places, needed) for places in felt])

    def _reaches_others(self, edit: Edit) -> bool:
        feeds_attention = self.backend.sites[edit.site].feeds_attention
        return edit.layer < self.depth or (edit.layer == self.depth and feeds_attention)

    def _first(self, places: Sequence[Positions | Onward], latest: Tensor) -> Int[Tensor, " example"]:
        return torch.stack([latest, *(self.places.first(place) for place in places)]).amin(dim=0)

    def _skip(self, edits: Condition) -> int:
        """Skipping costs one clean pass for the states to start from. New tokens would need every block."""
        if self.new_tokens or not self.backend.can_skip or self.backend.mixing != "attention":
            return 0
        requests: list[Read | Edit] = [*self.reads.values(), *edits]
        untouched = [layer if site == "resid_post" else layer - 1 for site, layer in map(self.site_of, requests)]
        return max(0, min([self.depth - 1, *untouched]))
