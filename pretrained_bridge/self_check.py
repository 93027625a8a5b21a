"""Holds a back end against its model's own eager pass, so that an unknown family is never silently wrong.

In half precision no two kernels agree closely, and how far they part depends on the model and the text. So the
back end may differ from the model by a few times what the model's own rounding does to it.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import transformers
from torch import Tensor

from pretrained_bridge.backend import TransformersBackend, Unsupported, attention_implementation
from pretrained_bridge.tokenizer import if_writable
from toylab.subject import Add, Read, Subject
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
LAYOUT_ERRORS = (TypeError, AttributeError, LookupError, ValueError)

Results = Mapping[str, Tensor]


def checked_backend(
    model: transformers.PreTrainedModel, max_positions: int, tokenizer: Any = None
) -> TransformersBackend:
    """Raises `Unsupported` with the reason, if the model fails. Without a tokenizer, the input is random tokens."""
    try:
        backend = TransformersBackend(model, max_positions)
        _check_long_range(backend)
        tokens = _tokens(tokenizer, backend.vocabulary_size)[: min(TOKENS, max_positions)]
        # The second half runs on a cached prefix, beside another branch, as it does in a study.
        example = Example(tuple(tokens), len(tokens), {"later": [range(len(tokens) // 2, len(tokens))]}, {}, 0)
        with torch.no_grad():
            _check_results(backend, example)
            _check_sites(backend, example)
    except LAYOUT_ERRORS as error:
        raise Unsupported(f"its blocks are not laid out as expected ({type(error).__name__}: {error})") from error
    return backend


def _tokens(tokenizer: Any, vocabulary_size: int) -> Sequence[int]:
    """A trained model is far more sensitive to rounding on random tokens than on text."""
    if tokenizer is not None and if_writable(tokenizer, TEXT):
        return tokenizer(TEXT)["input_ids"]
    return torch.randint(vocabulary_size // 2, (TOKENS,), generator=torch.Generator().manual_seed(0)).tolist()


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


def _check_results(backend: TransformersBackend, example: Example) -> None:
    """Each layer's attention is judged alone, so that the noise of one cannot hide a fault in another."""
    own = _own_pass(backend, example)
    rounding = _own_rounding(backend, example, own)
    least = max(TOLERANCE, 2 * torch.finfo(backend.model.dtype).eps)
    allowed = {name: max(least, TIMES_OWN_ROUNDING * error) for name, error in rounding.items()}

    subject, logits = Subject(backend), {"logits": Read("logits", "later")}
    rows = {_rows_of(layer): Read("attention", "later", layer) for layer in subject.layers}
    both = subject.run_each([example], rows | logits, [[], [Add("embed", "later", 0, _push(backend))]])
    ours = _with_predictions({name: values[0, 0] for name, values in both.items()})
    for name, error in _errors(ours, own).items():
        if not error <= allowed[name]:
            beside = f"and its own rounding explains {rounding[name]:.2%}"
            raise Unsupported(f"its {name} differ from the model's own by {error:.2%}, {beside}")

    if backend.can_skip:  # It only saves time, so a model that fails this merely goes without.
        try:
            skipped = _with_predictions({"logits": subject.run_each([example], logits, [[]] * 3)["logits"][0, 0]})
            backend.can_skip = all(_error(skipped[name], own[name]) <= allowed[name] for name in skipped)
        except (*LAYOUT_ERRORS, RuntimeError):
            backend.can_skip = False


def _own_rounding(backend: TransformersBackend, example: Example, own: Results) -> dict[str, float]:
    """How far each result moves when the model's numbers are rounded otherwise: the worse of two tries."""
    tries = [_errors(_own_pass(backend, example, torch.Generator().manual_seed(seed)), own) for seed in range(2)]
    if not all(error <= MOST_NOISE for errors in tries for error in errors.values()):
        precision = str(backend.model.dtype).removeprefix("torch.")
        remedy = "" if precision == "float32" else ". Set hf.dtype=float32"
        raise Unsupported(f"in {precision}, rounding alone moves its results by more than {MOST_NOISE:.0%}{remedy}")
    return {name: max(errors[name] for errors in tries) for name in own}


def _rows_of(layer: int) -> str:
    return f"attention rows in layer {layer}"


def _with_predictions(results: Results) -> Results:
    """Logits are mostly those of unlikely tokens. The roots of the probabilities show the likely ones."""
    return {**results, "predictions": results["logits"].softmax(dim=-1).sqrt()}


def _own_pass(backend: TransformersBackend, example: Example, noise: torch.Generator | None = None) -> Results:
    """With `noise`, what goes into each block is moved by up to one unit in its last place."""

    def nudge(_: object, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        x = inputs[0]
        share = torch.finfo(backend.model.dtype).eps * (torch.rand(x.shape, generator=noise) - 0.5)
        return (x * (1 + share.to(x.device))).to(x.dtype), *inputs[1:]

    with ExitStack() as hooks, attention_implementation(backend.config, "eager"):
        for block in backend.blocks if noise else ():
            hooks.enter_context(block.register_forward_pre_hook(nudge))
        tokens = torch.tensor([example.tokens], device=backend.device)
        own = backend.model(tokens, use_cache=False, output_attentions=True)
    later = example.positions("later")
    rows = {_rows_of(layer): x[0, :, later].transpose(0, 1) for layer, x in enumerate(own.attentions, start=1)}
    return _with_predictions({name: x.float().cpu() for name, x in (rows | {"logits": own.logits[0, later]}).items()})


def _check_sites(backend: TransformersBackend, example: Example) -> None:
    """See in the first block whether each site is what its name says. One that is not is refused alone."""
    sites = ("attn_input", "attn_out", "resid_mid", "mlp_input", "mlp_out", "resid_post")
    reads = {site: Read(site, "later", 1) for site in sites if not backend.why_not(site, 1)}
    reads["embed"] = Read("embed", "later")
    both = Subject(backend).run_each([example], reads, [[], [Add("resid_mid", "later", 1, _push(backend))]])
    clean, pushed = ({name: values[condition, 0] for name, values in both.items()} for condition in range(2))
    allowed = max(TOLERANCE, 4 * torch.finfo(backend.model.dtype).eps)

    if not hasattr(backend.blocks[0], "layer_scalar"):  # Gemma 4 adds the token again, and scales the sum.
        error = _error(clean["embed"] + clean["attn_out"] + clean["mlp_out"], clean["resid_post"])
        if not error <= allowed:
            raise Unsupported(f"its residual sums differ from the model's own by {error:.2%}")
    parallel = _error(pushed["mlp_out"], clean["mlp_out"]) <= allowed and clean["mlp_out"].any()
    if parallel:
        backend.refused["resid_mid"] = "its MLP runs beside its attention, and not after it"
        if "mlp_input" not in clean:
            backend.refused["attn_input"] = "its attention and its MLP share one normalised input"
    for site, stream in (("attn_input", "embed"), ("mlp_input", "embed" if parallel else "resid_mid")):
        if site in clean and not _error(clean[site], clean[stream]) <= allowed:
            backend.refused[site] = "what its block reads there is not the residual stream"


def _push(backend: TransformersBackend) -> Tensor:
    return torch.linspace(-100, 100, backend.width)


def _errors(ours: Results, own: Results) -> dict[str, float]:
    return {name: _error(ours[name], own[name]) for name in own}


def _error(ours: Tensor, own: Tensor) -> float:
    """Without the mean along the last axis, which neither a softmax nor a LayerNorm sees."""
    ours, own = (x - x.mean(dim=-1, keepdim=True) for x in (ours, own))
    return float((ours - own).norm() / own.norm().clamp(min=1e-12))
