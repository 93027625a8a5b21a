"""The way into a forward pass."""

from torch import Tensor

from toylab.model.attention_rule import AttentionRule, Heads
from toylab.model.recurrence import Recurrence, Stream


class Hook:
    """What a forward pass calls at each named site, and for attention. This one changes nothing.

    A hook is an argument of one pass, so nothing ever stays attached to the model. Layers count from 1.

    >>> import torch
    >>> Hook().visit("mlp_out", 1, torch.ones(2))
    tensor([1., 1.])
    """

    def visit(self, site: str, layer: int, activation: Tensor) -> Tensor:
        """The activation `[batch, token, ...]` with which the pass goes on."""
        return activation

    def attend(self, layer: int, q: Heads, k: Heads, v: Heads, rule: AttentionRule) -> Heads:
        """Each head's output. A cache takes over here."""
        return rule.attend_causally(q, k, v)

    def recur(self, layer: int, recurrence: Recurrence, x: Stream) -> Stream:
        """A recurrent layer's output. A cache takes over here too, and a study reads and edits the states."""
        return recurrence(x)

    def wanted(self, layer: int, per_token: Tensor) -> Tensor:
        """The part of a tensor `[batch, token, ...]` for the tokens whose output from this layer is used."""
        return per_token
