"""Holds a back end against its model's own eager pass, so that an unknown family is never silently wrong.

1. What no short input would show is refused from the configuration.
2. The logits, the predictions and each layer's attention must be the model's own. In half precision no two kernels
   agree closely, so they may differ by a few times what the model's own rounding does to them.
3. Each site must be what its name says. One that is not is refused alone.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import takewhile
from typing import Any

import torch
import transformers
from torch import Tensor

from pretrained_bridge.backend import TransformersBackend, attention_implementation
from pretrained_bridge.layout import Unsupported
from pretrained_bridge.tokenizer import if_writable
from toylab.errors import UserError
from toylab.subject import Add, Read, Replace, Subject
from toylab.subject.sites import stream_after
from toylab.tasks.example import Example

TEXT = (
    "The ferry left the harbour at six in the morning, with twelve people on board. By noon the wind had "
    "dropped, and the captain said that they would reach the island before dark."
)
TOKENS = 24
TOLERANCE = 1e-3
"""A relative error that is always allowed."""
TIMES_OWN_ROUNDING = 3
MOST_NOISE = 0.25
"""Results that rounding moves by more than this say little about the weights, and would hide any fault."""
KNOWN_LAYERS = {"full_attention", "sliding_attention", "linear_attention", "conv", "mlp", "moe"}
STREAM_SITES = ("attn_input", "attn_out", "resid_mid", "mlp_input", "mlp_out", "resid_post")
LAYOUT_ERRORS = (TypeError, AttributeError, LookupError, ValueError)

Results = Mapping[str, Tensor]


@torch.no_grad()
def checked_backend(
    model: transformers.PreTrainedModel, max_positions: int, tokenizer: Any = None, trained: bool = True
) -> TransformersBackend:
    """A back end that has passed the check. If it fails, `Unsupported` has the reason.

    Args:
        model: A stock decoder.
        max_positions: The length of its context.
        tokenizer: Without one, the input is random tokens.
        trained: Random weights can magnify rounding from layer to layer in any precision. Such a baseline is judged
            in the layers before that, where a trained model would be refused.
    """
    try:
        backend = TransformersBackend(model, max_positions)
        _check_long_range(backend)
        tokens = _tokens(tokenizer, backend.vocabulary_size)[:max_positions]
        # The second half runs on a cached prefix, beside another branch, as it does in a study.
        example = Example(tuple(tokens), len(tokens), {"later": [range(len(tokens) // 2, len(tokens))]}, {}, 0)
        _check_results(backend, example, trained)
        for layer in _one_layer_of_each_kind(backend):
            _check_stream_sites(backend, example, layer)
        _check_mlp_sites(backend, example)
    except LAYOUT_ERRORS as error:
        raise Unsupported(f"its blocks are not laid out as expected ({type(error).__name__}: {error})") from error
    return backend


@torch.no_grad()
def check_continues_text(model: transformers.PreTrainedModel, name: str, tokenizer: Any) -> None:
    """Refuse a model that is not even fit to generate: its logits are not finite, or it sees later tokens."""
    tokens = _tokens(tokenizer, model.config.get_text_config().vocab_size)
    half = len(tokens) // 2
    with_another_end = [*tokens[:half], *reversed(tokens[: len(tokens) - half])]
    logits, other_logits = (
        model(torch.tensor([each], device=model.device), use_cache=False).logits[0, :half].float()
        for each in (tokens, with_another_end)
    )
    if not logits.isfinite().all():
        remedy = "Set hf.dtype=float32" if model.dtype == torch.float16 else "Use a checkpoint from before it diverged"
        raise UserError(f"The logits of {name} are not finite. {remedy}.")
    if _error(other_logits, logits) > _allowed_for_one_step(model):
        raise UserError(f"In {name}, a token sees those after it, so it is no decoder. Choose one that continues text.")


def _tokens(tokenizer: Any, vocabulary_size: int) -> Sequence[int]:
    """A trained model is far more sensitive to rounding on random tokens than on text."""
    if tokenizer is not None and if_writable(tokenizer, TEXT):
        tokens = tokenizer(TEXT)["input_ids"][:TOKENS]
        if max(tokens) < vocabulary_size:
            return tokens
    return torch.randint(vocabulary_size // 2, (TOKENS,), generator=torch.Generator().manual_seed(0)).tolist()


def _check_long_range(backend: TransformersBackend) -> None:
    config = backend.config
    layer_types = getattr(config, "layer_types", None) or ()
    if unknown := set(layer_types) - KNOWN_LAYERS:
        raise Unsupported(f"it has layers of the type {min(unknown)}")
    has_window = "sliding_attention" in layer_types if layer_types else getattr(config, "sliding_window", None)
    if has_window and not any(rule.window for rule in backend.rules.values()):
        raise Unsupported("its sliding window is only in its mask")
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    if any(parameters.get("rope_type") in ("dynamic", "longrope") for parameters in (rope, *by_layer_type)):
        raise Unsupported("its rotary angles change with the input's length, so a cached prefix would go stale")


def _check_results(backend: TransformersBackend, example: Example, trained: bool) -> None:
    """Each layer's attention is judged alone, so that the noise of one cannot hide a fault in another."""
    own = _own_pass(backend, example)
    rounding = _own_rounding(backend, example, own)
    judged = list(takewhile(lambda name: rounding[name] <= MOST_NOISE, own))
    if not judged or (trained and len(judged) < len(own)):
        precision = str(backend.model.dtype).removeprefix("torch.")
        remedy = "" if precision == "float32" else ". Set hf.dtype=float32"
        raise Unsupported(f"in {precision}, rounding alone moves its results by more than {MOST_NOISE:.0%}{remedy}")
    least = max(TOLERANCE, 2 * torch.finfo(backend.model.dtype).eps)
    allowed = {name: max(least, TIMES_OWN_ROUNDING * rounding[name]) for name in judged}

    subject = Subject(backend)
    logits = {"logits": Read("logits", "later")}
    rows = {_rows_of(layer): Read("attention", "later", layer) for layer in subject.attention_layers}
    both = subject.run_each([example], rows | logits, [[], [Add("embed", "later", 0, _push(backend))]])
    ours = _with_predictions({name: values[0, 0] for name, values in both.items()})
    for name in judged:
        error = _error(ours[name], own[name])
        if not error <= allowed[name]:
            beside = f"and its own rounding explains {rounding[name]:.2%}"
            raise Unsupported(f"its {name} differ from the model's own by {error:.2%}, {beside}")

    # Skipping blocks only saves time, so a model that fails at it, or cannot be judged, merely goes without.
    backend.can_skip &= len(judged) == len(own)
    if backend.can_skip:
        try:
            skipped = _with_predictions({"logits": subject.run_each([example], logits, [[]] * 3)["logits"][0, 0]})
            backend.can_skip = all(_error(skipped[name], own[name]) <= allowed[name] for name in skipped)
        except (*LAYOUT_ERRORS, RuntimeError):
            backend.can_skip = False


def _own_rounding(backend: TransformersBackend, example: Example, own: Results) -> dict[str, float]:
    """How far each result moves when the model's numbers are rounded otherwise: the worse of two tries."""
    tries = [_own_pass(backend, example, noise=torch.Generator().manual_seed(seed)) for seed in range(2)]
    return {name: max(_error(results[name], own[name]) for results in tries) for name in own}


def _own_pass(backend: TransformersBackend, example: Example, noise: torch.Generator | None = None) -> Results:
    """Each layer's attention in turn, and then the logits and the predictions, by the model's own code.

    With `noise`, what goes into each block is moved by up to one unit in its last place.
    """

    def nudge(_: object, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        x = inputs[0]
        share = torch.finfo(backend.model.dtype).eps * (torch.rand(x.shape, generator=noise) - 0.5)
        return (x * (1 + share.to(x.device))).to(x.dtype), *inputs[1:]

    with ExitStack() as hooks, attention_implementation(backend.config, "eager"):
        for block in backend.blocks if noise else ():
            hooks.enter_context(block.register_forward_pre_hook(nudge))
        tokens = torch.tensor([example.tokens], device=backend.device)
        output = backend.model(tokens, use_cache=False, output_attentions=True)
    later = example.positions("later")
    patterns = zip(sorted(backend.rules), getattr(output, "attentions", None) or (), strict=True)
    results = {_rows_of(layer): x[0, :, later].transpose(0, 1) for layer, x in patterns}
    results["logits"] = output.logits[0, later]
    return _with_predictions({name: values.float().cpu() for name, values in results.items()})


def _rows_of(layer: int) -> str:
    return f"attention rows in layer {layer}"


def _with_predictions(results: Results) -> Results:
    """Logits are mostly those of unlikely tokens. The roots of the probabilities show the likely ones."""
    return {**results, "predictions": results["logits"].softmax(dim=-1).sqrt()}


def _one_layer_of_each_kind(backend: TransformersBackend) -> list[int]:
    first_with: dict[tuple[bool, ...], int] = {}
    for layer in range(1, backend.layers + 1):
        first_with.setdefault(tuple(backend.why_not(site, layer) is None for site in STREAM_SITES), layer)
    return list(first_with.values())


def _check_stream_sites(backend: TransformersBackend, example: Example, layer: int) -> None:
    """In one block, the parts must add up to the stream, and each must read the stream."""
    subject = Subject(backend)
    reads = {site: Read(site, "later", layer) for site in STREAM_SITES if not backend.why_not(site, layer)}
    site_before, layer_before = stream_after(layer - 1)
    reads["resid_pre"] = Read(site_before, "later", layer_before)
    clean = {name: values[0] for name, values in subject.run([example], reads).items()}
    allowed = _allowed_for_one_step(backend.model)

    outputs = [clean[site] for site in ("attn_out", "mlp_out") if site in clean]
    # A recurrent part's output is no site, so there the sum starts after it.
    start = clean["resid_mid" if "resid_mid" in clean and "attn_out" not in clean else "resid_pre"]
    if outputs and not hasattr(backend.blocks[0], "layer_scalar"):  # Gemma 4 adds the token again, and scales the sum.
        error = _error(sum(outputs, start), clean["resid_post"])
        if not error <= allowed:
            raise Unsupported(f"its residual sums differ from the model's own by {error:.2%}")

    read_by_mlp = "resid_pre"
    if "resid_mid" in clean:
        pushed = subject.run([example], reads, [Add("resid_mid", "later", layer, _push(backend))])["mlp_out"][0]
        if _error(pushed, clean["mlp_out"]) <= allowed and clean["mlp_out"].any():
            backend.refused["resid_mid"] = "its MLP runs beside its attention, and not after it"
            if "mlp_input" not in clean:
                backend.refused["attn_input"] = "its attention and its MLP share one normalised input"
        else:
            read_by_mlp = "resid_mid"
    for site, stream in (("attn_input", "resid_pre"), ("mlp_input", read_by_mlp)):
        if site in clean and not _error(clean[site], clean[stream]) <= allowed:
            backend.refused[site] = "what its block reads there is not the residual stream"


def _check_mlp_sites(backend: TransformersBackend, example: Example) -> None:
    """With the MLP's input or its neurons held fixed, its output must not follow the stream."""
    subject = Subject(backend)
    for site, value in (("mlp_input", _push(backend)), ("neurons", 0.0)):
        layers = [layer for layer in subject.layers if not backend.why_not(site, layer)]
        if not layers:
            continue
        held = [Replace(site, "later", layer, value) for layer in layers]
        reads = {str(layer): Read("mlp_out", "later", layer) for layer in layers}
        outputs = subject.run_each([example], reads, [held, [*held, Add("embed", "later", 0, _push(backend))]])
        if any(_error(pushed, clean) > _allowed_for_one_step(backend.model) for clean, pushed in outputs.values()):
            backend.refused[site] = "a part of its MLP, such as its experts, goes round that site"


def _push(backend: TransformersBackend) -> Tensor:
    """A change to the stream that is too large to be missed."""
    return torch.linspace(-100, 100, backend.width)


def _allowed_for_one_step(model: transformers.PreTrainedModel) -> float:
    """The relative error between two results that differ by a few roundings."""
    return max(TOLERANCE, 4 * torch.finfo(model.dtype).eps)


def _error(ours: Tensor, own: Tensor) -> float:
    """Relative, and without the mean along the last axis, which neither a softmax nor a LayerNorm sees."""
    ours = ours - ours.mean(dim=-1, keepdim=True)
    own = own - own.mean(dim=-1, keepdim=True)
    return float((ours - own).norm() / own.norm().clamp(min=1e-12))
