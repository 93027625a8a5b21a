"""Holds a back end against its model's own eager pass, so that an unknown family is never silently wrong."""

import torch
import transformers
from torch import Tensor

from pretrained_bridge.backend import TransformersBackend, Unsupported, attention_implementation
from toylab.subject import Add, Read, Subject
from toylab.tasks.example import Example

TOKENS = 24
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.06}
"""Relative errors. Half precision rounds differently in each attention kernel."""


def checked_backend(model: transformers.PreTrainedModel, max_positions: int) -> TransformersBackend:
    """Raises `Unsupported` with the reason, if the model fails."""
    try:
        backend = TransformersBackend(model, max_positions)
        _check_long_range(backend)
        _check_short_input(backend)
    except (TypeError, AttributeError, LookupError, ValueError) as error:
        raise Unsupported(f"its blocks are not laid out as expected ({type(error).__name__}: {error})") from error
    return backend


def _check_long_range(backend: TransformersBackend) -> None:
    """What no short input would show."""
    config = backend.config
    kinds = getattr(config, "layer_types", None) or ()
    if odd := set(kinds) - {"full_attention", "sliding_attention"}:
        raise Unsupported(f"it has layers of the type {min(odd)}")
    windowed = "sliding_attention" in kinds if kinds else getattr(config, "sliding_window", None)
    if windowed and not any(rule.window for rule in backend.rules.values()):
        raise Unsupported("its sliding window is only in its mask")
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if parameters.get("rope_type") in ("dynamic", "longrope"):
            raise Unsupported("its rotary angles change with the input's length, so a cached prefix would go stale")


@torch.no_grad()
def _check_short_input(backend: TransformersBackend) -> None:
    """The input's second half runs on a cached prefix, beside another branch, as it does in a study."""
    model, subject = backend.model, Subject(backend)
    length = min(TOKENS, backend.max_positions)
    tokens = torch.randint(backend.config.vocab_size // 2, (1, length), generator=torch.Generator().manual_seed(0))
    with attention_implementation(backend.config, "eager"):
        own = model(tokens.to(backend.device), use_cache=False, output_attentions=True)

    later = range(length // 2, length)
    example = Example(tuple(tokens[0].tolist()), length, {"later": [later]}, {}, 0)
    reads = {site: Read(site, "later", 1) for site in ("resid_mid", "mlp_out", "resid_post")}
    reads |= {"logits": Read("logits", "later")} | {str(n): Read("attention", "later", n) for n in subject.layers}
    push = torch.linspace(-100, 100, backend.width)
    both = subject.run_each([example], reads, [[], [Add("resid_mid", "later", 1, push)]])
    ours, pushed = ({name: values[condition, 0] for name, values in both.items()} for condition in range(2))

    tolerance = TOLERANCES[model.dtype]
    rows = torch.stack([weights[0, :, later].transpose(0, 1).float().cpu() for weights in own.attentions])
    errors = {
        "attention rows": _error(torch.stack([ours[str(layer)] for layer in subject.layers]), rows),
        "logits": _error(ours["logits"].log_softmax(1), own.logits[0, later].float().cpu().log_softmax(1)),
    }
    if not hasattr(backend.blocks[0], "layer_scalar"):  # Gemma 4 adds the token again, and scales the sum.
        errors["residual sums"] = _error(ours["resid_mid"] + ours["mlp_out"], ours["resid_post"])
    for name, error in errors.items():
        if not error <= tolerance:
            raise Unsupported(f"its {name} differ from the model's own by {error:.2%}")
    if torch.equal(ours["mlp_out"], pushed["mlp_out"]) and ours["mlp_out"].any():
        raise Unsupported("its MLP runs beside its attention, and not after it")


def _error(ours: Tensor, own: Tensor) -> float:
    """Against the spread along the last axis, which is all that a softmax sees."""
    return float((ours - own).norm() / (own - own.mean(dim=-1, keepdim=True)).norm().clamp(min=1e-12))
