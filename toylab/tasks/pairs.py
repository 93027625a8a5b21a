"""Aligned pairs of inputs, which patching and circuit discovery compare token by token."""

from collections.abc import Sequence
from dataclasses import dataclass

from toylab.tasks.example import Example


@dataclass(frozen=True)
class Pair:
    """Two equally long inputs, each cut after the token from which the prediction under study is made.

    `right` has the token or tokens that are due after `clean`, and `wrong` those due after `corrupted` instead.
    Only the clean example's spans and group are used. Pairs need not be as long as one another.
    """

    clean: Example
    corrupted: Example
    right: tuple[int, ...]
    wrong: tuple[int, ...]


@dataclass(frozen=True)
class Contrast:
    """Pairs that all differ in one way. Patching shows only how that difference reaches the prediction.

    `description` is a sentence for the report: what is changed, and what is predicted. `spans` names the spans at
    which a head or an MLP is a node of its own. A token in several belongs to the first of them. Whatever is
    named, the last token is the span `last`, and the tokens left over are the span `rest`. `patch_layers` patches each
    of the named spans whole.

    >>> task = toylab.load_run("reference/counting/thinking").task
    >>> [contrast.name for contrast in task.contrasts("selection", 2)]
    ['count', 'next_needle', 'progress']
    """

    name: str
    description: str
    spans: tuple[str, ...]
    pairs: Sequence[Pair]

    @property
    def columns(self) -> tuple[list[Example], list[Example], list[tuple[int, ...]], list[tuple[int, ...]]]:
        """The clean examples, the corrupted ones, and the right and the wrong tokens, as `find_circuit` takes them."""
        pairs = self.pairs
        return (
            [pair.clean for pair in pairs],
            [pair.corrupted for pair in pairs],
            [pair.right for pair in pairs],
            [pair.wrong for pair in pairs],
        )
