"""The table of sites: the named points of a forward pass at which activations can be read and edited.

These are the sites that toy and pretrained models have in common. A toy decoder also has a site wherever else its code
calls `hook.visit`, so a new one needs no entry here.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Site:
    """What the engine must know of a site.

    Attributes:
        axes: Those of one token's activation.
        feeds_attention: Whether an edit there reaches other tokens within its own layer.
        in_blocks: Whether it lies in the layers, which count from 1. If not, it is under layer 0.
    """

    axes: tuple[str, ...]
    feeds_attention: bool = False
    in_blocks: bool = True

    @property
    def has_heads(self) -> bool:
        return self.axes[:1] == ("head",)


SITES = {
    "embed": Site(("width",), in_blocks=False),
    # An edit of an `_input` changes the stream for that reader alone.
    "attn_input": Site(("width",), feeds_attention=True),
    # Queries and keys are taken after normalisation and rotation.
    "q": Site(("head", "dim")),
    "k": Site(("head", "dim"), feeds_attention=True),
    "v": Site(("head", "dim"), feeds_attention=True),
    "z": Site(("head", "dim")),
    "attn_out": Site(("width",)),
    "resid_mid": Site(("width",)),
    "mlp_input": Site(("width",)),
    "neurons": Site(("neuron",)),
    "mlp_out": Site(("width",)),
    "resid_post": Site(("width",)),
    "attention_logits": Site(("head", "key")),
    "attention": Site(("head", "key")),
    "logits": Site(("vocabulary",), in_blocks=False),
}

PATTERN_SITES = tuple(name for name, site in SITES.items() if site.axes == ("head", "key"))
"""Sites with a number for each head and key: before the softmax, and after it."""
ATTENTION_SITES = ("attn_input", "q", "k", "v", "z", *PATTERN_SITES, "attn_out")
"""The sites that a layer lacks if its tokens meet in another way."""


def stream_after(layers: int) -> tuple[str, int]:
    """The site of the residual stream after so many blocks."""
    return ("resid_post" if layers else "embed", layers)
