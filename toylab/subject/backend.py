"""The little that a model must offer. Caching, masking, reading and editing are written once, above it."""

from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Literal, Protocol

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from toylab.model import AttentionRule, Hook
from toylab.subject.parts import Parts
from toylab.subject.sites import Site
from toylab.tasks.example import Example
from toylab.tasks.task import Decoding

Mixing = Literal["attention", "states", "anywhere"]
"""Where a model's tokens meet: only in `hook.attend`; also through the states of `hook.recur`; or elsewhere too."""


def cached_bytes(keys: Mapping[int, Tensor]) -> int:
    """Of one token's keys and values in all layers, given a backend's `keys`."""
    return sum(2 * own.nbytes for own in keys.values())


class Generator(Protocol):
    """The part of a subject that only generates: all that a remote server could offer."""

    @property
    def max_positions(self) -> int: ...

    @property
    def limit(self) -> str:
        """Why its activations cannot be read."""

    def generate(self, examples: Sequence[Example], decoding: Decoding) -> list[tuple[int, ...]]:
        """The tokens that follow each example, up to and including a stop token."""


class Backend(Protocol):
    layers: int
    heads: int
    width: int
    vocabulary_size: int
    max_positions: int
    device: torch.device
    mixing: Mixing
    rules: Mapping[int, AttentionRule]
    """Of the layers that have attention."""
    keys: dict[int, Float[Tensor, "head dim"]]
    """One token's keys in each layer, which show how much room a cache takes."""
    state_size: int
    """How many numbers the largest state of `hook.recur` has."""
    sites: Mapping[str, Site]
    """The sites that a model of its kind may have. `why_not` says whether this one does."""
    last_writer: int
    """The last layer that computes keys and values of its own."""
    can_skip: bool
    """Whether a block depends on earlier ones through the residual stream alone."""

    def why_not(self, site: str, layer: int) -> str | None:
        """Why the model has no such site, or None if it has."""

    def forward(
        self,
        tokens: Int[Tensor, "batch token"],
        positions: Int[Tensor, "#batch token"],
        hook: Hook,
        sites: Container[tuple[str, int]],
        skip: int = 0,
    ) -> None:
        """Run the blocks, calling the hook for all attention, and at least at these sites. It may raise to end early.

        If tokens meet in `hook.attend` alone, a row may hold several branches of one example side by side. Keys
        and values may be shared by groups of heads, but in a layer whose `k` or `v` is named, each head has its own.
        The first `skip` blocks pass the stream on unchanged.
        """

    def unembed(self, states: Float[Tensor, "*token width"]) -> Float[Tensor, "*token vocabulary"]:
        """Logits from states after the last block."""

    def parts(self) -> Parts:
        """The pieces that read and write the stream. Raises `NotMeasurable` if they cannot be found."""


@contextmanager
def skipping(blocks: Iterable[nn.Module]) -> Iterator[None]:
    """Within this, the blocks return the stream that they are given, which a user's hooks have changed already."""
    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(_with_attributes(block, forward=lambda stream, *_, **__: stream))
            stack.enter_context(_with_attributes(block, _forward_hooks=OrderedDict(), _forward_pre_hooks=OrderedDict()))
        yield


@contextmanager
def with_forwards(forwards: Mapping[nn.Module, Callable[..., Tensor]]) -> Iterator[None]:
    """Within this, each module calls the given function in place of its `forward`."""
    with ExitStack() as stack:
        for module, forward in forwards.items():
            stack.enter_context(_with_attributes(module, forward=forward))
        yield


@contextmanager
def _with_attributes(module: nn.Module, **attributes: object) -> Iterator[None]:
    own = vars(module)
    before = {name: own[name] for name in attributes if name in own}  # accelerate gives a module its own `forward`.
    try:
        own.update(attributes)
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)
