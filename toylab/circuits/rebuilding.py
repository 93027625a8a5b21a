"""Holds a model's parts against the model itself.

Attribution, head tables and discovery rebuild a model from its weights. A block or a readout of one's own may do more
than its weights say, so nothing that is rebuilt is used until it has given what a real pass gives.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from toylab.circuits.pairs import Unpatchable
from toylab.errors import NotMeasurable
from toylab.methods.readout import last_tokens
from toylab.subject import Read, Subject
from toylab.subject.parts import Parts
from toylab.subject.sites import stream_after
from toylab.tasks.example import Example

NOT_LINEAR = (
    "This model's logits are not a linear map of its normalised last state, so they cannot be shared out among its "
    "parts. logit_lens, the patching maps and find_circuit still work on it."
)


def parts_of(subject: Subject) -> Parts:
    try:
        return subject.backend.parts()
    except NotMeasurable as reason:
        raise not_a_sum(str(reason).rstrip(".")) from None


def not_a_sum(reason: str) -> Unpatchable:
    return Unpatchable(
        f"This model cannot be taken apart into heads and MLPs: {reason}. "
        "patch_layers, patch_heads, patch_paths and logit_lens still work on it."
    )


def agrees(rebuilt: Tensor, real: Tensor, parts: Parts, noise: float = 0) -> bool:
    """Whether each row differs by no more than rounding explains, or than the `noise`."""
    errors = (rebuilt - real).flatten(1).norm(dim=1)
    return bool((errors <= (parts.tolerance * real.flatten(1).norm(dim=1)).clamp(min=noise)).all())


@torch.no_grad()
def with_real_readout(
    parts: Parts, subject: Subject, states: Float[Tensor, "state width"], tokens: Int[Tensor, "state token"]
) -> Parts:
    """The parts as they are, if they give these tokens' logits in these last states; or else with `own_unembed`."""
    for rows in subject.chunks(len(states), 2 * subject.vocabulary_size):
        real = subject.backend.unembed(states[rows]).to(states)
        typical = float(real.nan_to_num(0, 0, 0).square().mean().sqrt())
        rebuilt, real = parts.logits(states[rows], tokens[rows]), real.gather(1, tokens[rows])
        if not torch.allclose(rebuilt, real, rtol=parts.tolerance, atol=parts.tolerance * typical):
            return replace(parts, own_unembed=subject.backend.unembed)
    return parts


def require_linear_readout(
    parts: Parts, subject: Subject, states: Float[Tensor, "state width"], tokens: Int[Tensor, "state token"]
) -> None:
    if not has_linear_readout(with_real_readout(parts, subject, states, tokens), states):
        raise Unpatchable(NOT_LINEAR)


def has_linear_readout(parts: Parts, states: Float[Tensor, "state width"]) -> bool:
    """Whether shares of these states give shares of their logits: a norm of one's own may do more than scale."""
    even = states * (torch.arange(states.shape[1], device=states.device) % 2 == 0)
    shares = parts.normalised_within(torch.stack([even, states - even]), states)
    rebuilt = shares.sum(dim=0) + parts.final_norm(torch.zeros_like(states))
    return parts.own_unembed is None and agrees(rebuilt, parts.final_norm(states), parts)


def require_direct_path(parts: Parts, subject: Subject, examples: Sequence[Example], layer: int) -> Tensor:
    """Checks at the examples' last tokens how a layer's heads read, and that what they write reaches the last state.

    Returns those last states.
    """
    last, later = last_tokens(examples), range(layer, subject.layers[-1] + 1)
    wanted = [stream_after(layer - 1), *((site, layer) for site in ("q", "k", "v"))]
    wanted += [(site, each) for each in later for site in ("z", "resid_post")]
    wanted += [("mlp_out", each) for each in later if parts.blocks[each].mlp]
    readings = subject.run(examples, {f"{site} {each}": Read(site, last, each) for site, each in wanted})
    real = {(site, each): readings[f"{site} {each}"][:, 0].to(subject.device) for site, each in wanted}

    block, stream = parts.blocks[layer], real[stream_after(layer - 1)]
    positions = torch.tensor(last, device=subject.device)[:, 0]
    # A projection whose terms cancel holds nothing but rounding.
    noise = 5e-5 * max(float(real[site, layer].flatten(1).norm(dim=1).max()) for site in ("q", "k", "v"))
    for site in ("q", "k", "v"):
        rebuilt = block.project(site, block.attention_norm(stream), positions)
        if not agrees(rebuilt, real[site, layer], parts, noise):
            raise not_a_sum(f"the weights of layer {layer} do not give its {site}")
    for each in later:
        rebuilt = stream + parts.blocks[each].attention_output(real["z", each]) + real.get(("mlp_out", each), 0)
        stream = real["resid_post", each]
        if not agrees(rebuilt, stream, parts):
            raise not_a_sum(f"their outputs do not add up to the stream after layer {each}")
    return stream
