import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import random_model, small_data
from torch.utils._python_dispatch import TorchDispatchMode

from toylab.model.decoder import Hook
from toylab.training.curriculum import Gate
from toylab.training.hardware import Hardware
from toylab.training.objective import task_objective, teacher_force
from toylab.training.optimizers import Muon, OptimSettings, orthogonalise
from toylab.training.schedule import Schedule
from toylab.training.settings import TrainSettings
from toylab.training.step import Stepper

CPU = Hardware(torch.device("cpu"))
WEIGHTS = {"count": 8, "marker": 5, "structure": 16}


def stepper(data, model, hardware=CPU, optim=None, **train):
    return Stepper(
        model,
        data.components,
        TrainSettings(lm_steps=1, loss_weights=WEIGHTS, **train),
        optim or OptimSettings(),
        hardware,
    )


def plain_loss(data, model, batch, first_phase):
    """The paper's two objectives as a loop over unpadded examples, with no shortcut in the model."""
    every, total = [], 0
    for row in batch.tokens:
        row = row[row != 0]
        losses = F.cross_entropy(model(row[None, :-1], hook=Hook())[0], row[1:], reduction="none")
        every.append(losses)
        parts = {name: [] for name in WEIGHTS}
        for token, loss in zip(
            data.vocabulary.spell(row[batch.output_from :].tolist()), losses[batch.output_from - 1 :], strict=True
        ):
            parts["marker" if len(token) == 1 else "count" if token[1].isdigit() else "structure"].append(loss)
        total += sum(WEIGHTS[name] * sum(part) / len(part) for name, part in parts.items() if part)
    return torch.cat(every).mean() if first_phase else total / len(batch.tokens)


@given(
    seed=st.integers(0, 99),
    mode=st.sampled_from(["thinking", "nonthinking"]),
    step=st.sampled_from([1, 2]),
    accumulation=st.sampled_from([1, 2, 7]),
    qk_norm=st.booleans(),
)
def test_loss_and_gradients_equal_a_plain_loop(seed, mode, step, accumulation, qk_norm):
    data = small_data(mode)
    model, batch = random_model(data.vocabulary, seed, qk_norm=qk_norm).double(), data.batch(seed, step, 7)
    plain = copy.deepcopy(model)
    expected = plain_loss(data, plain, batch, first_phase=step == 1)
    expected.backward()
    loss, *components = stepper(data, model, accumulation=accumulation).backward(batch, step == 1).losses.tolist()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    if step == 2:
        assert loss == pytest.approx(sum(w * c for w, c in zip(WEIGHTS.values(), components, strict=True)), rel=1e-5)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-5, rtol=1e-5)


def test_the_papers_schedule():
    rates = [3e-4 * Schedule(OptimSettings(), 10_000).share(step) for step in (1, 500, 5_250, 10_000)]
    assert rates == pytest.approx([6e-7, 3e-4, 1.5e-4, 0], abs=1e-15)


def test_steps_equal_stock_adamw_with_clipping_and_decay_on_everything():
    data = small_data()
    model = random_model(data.vocabulary).double()
    plain, ours = (
        copy.deepcopy(model),
        stepper(data, model, optim=OptimSettings(lr=1e-3, warmup_steps=4, weight_decay=0.5)),
    )
    adamw = torch.optim.AdamW(plain.parameters(), weight_decay=0.5)
    for step in (1, 2, 3):
        batch = data.batch(0, step, 4)
        _, norm = ours(step, batch, Schedule(ours.optim, 10).share(step))
        adamw.param_groups[0]["lr"] = 1e-3 * step / 4
        adamw.zero_grad()
        plain_loss(data, plain, batch, first_phase=step == 1).backward()
        assert norm.item() == pytest.approx(torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0).item(), rel=1e-4)
        adamw.step()
    for a, b in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(a, b, atol=2e-5, rtol=0)


@pytest.mark.parametrize("shape", [(16, 16), (32, 8), (8, 32)])
def test_muon_follows_torchs_own(shape):
    generator = torch.Generator().manual_seed(0)
    ours, stock = (torch.nn.Parameter(torch.ones(shape)) for _ in range(2))
    optimizers = Muon([ours], 0.1, 0.5), torch.optim.Muon([stock], 0.1, 0.5)
    for _ in range(3):
        ours.grad = torch.randn(shape, generator=generator)
        stock.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, stock, atol=0.01, rtol=0)  # torch's iterates in bfloat16.
    assert torch.linalg.svdvals(orthogonalise(ours.grad[None])).max() < 1.25


def test_nothing_in_a_step_reads_a_tensor_back_or_has_a_shape_that_depends_on_data():
    """Each of these would make a GPU wait."""
    called = set()

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            called.add(function.__name__.split(".")[0])
            if function.__name__.startswith("index.") and any(
                i is not None and i.dtype == torch.bool for i in arguments[1]
            ):
                called.add("masked_select")
            return function(*arguments, **options or {})

    class RecordMethods(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            called.add(function.__name__)
            return function(*arguments, **options or {})

    data = small_data(trace="jittered", curriculum=0.5)
    step = stepper(data, random_model(data.vocabulary), optim=OptimSettings(muon_lr=0.01))
    gate = Gate(data, 0, step.train, CPU, modes=1)
    with Record(), RecordMethods():
        for number in (1, 2):
            step(number, data.batch(0, number, 4, progress=0.2))
            batch = gate.batch(number)
            gate.observe(number, batch, step(number, batch)[0].predicted)
    assert {"_fused_adamw_", "backward"} <= called and not called & {"tolist", "cpu", "numpy"}
    assert not called & {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "masked_select", "_unique2", "equal"}


def test_the_loss_compiles_as_one_graph():
    data = small_data()
    model, batch = random_model(data.vocabulary, layers=2), data.batch(0, 1, 4)
    objective = task_objective(batch, [8, 8, 16])
    arguments = (model, batch.tokens, objective.weights, objective.first_target)
    compiled = torch.compile(teacher_force, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(*arguments), teacher_force(*arguments), atol=1e-4, rtol=1e-5)


def test_bfloat16_keeps_float32_weights_and_nearly_the_same_loss():
    data = small_data()
    model, batch = random_model(data.vocabulary, qk_norm=True), data.batch(0, 1, 4)
    exact = stepper(data, copy.deepcopy(model)).backward(batch, first_phase=False).losses[0].item()
    rough = stepper(data, model, Hardware(torch.device("cpu"), bf16=True))(2, batch)[0].losses[0].item()
    assert rough != exact and rough == pytest.approx(exact, rel=0.02)
    assert all(parameter.dtype == torch.float32 for parameter in model.parameters())


def test_bfloat16_keeps_the_gradient_of_the_first_blocks_table():
    model = random_model(small_data().vocabulary)
    tokens, gradients = torch.randint(4, 6, (64, 32), generator=torch.Generator().manual_seed(0)), []
    for bf16 in (False, True):
        with Hardware(torch.device("cpu"), bf16=bf16).autocast():
            total = model(tokens)[:, :, 0].float().sum()
        gradients += torch.autograd.grad(total, model.blocks[0].attn.value.weight)
    assert (gradients[1] - gradients[0]).norm() < 0.05 * gradients[0].norm()


def test_checkpoint_steps():
    assert sorted(TrainSettings().checkpoint_steps()) == list(range(0, 10_001, 100))
    assert sorted(TrainSettings(steps=1000, checkpoints=4, checkpoint_spacing="log").checkpoint_steps()) == [
        0,
        1,
        10,
        100,
        1000,
    ]
    assert TrainSettings(steps=2, checkpoints=6).checkpoint_steps() == {0, 1, 2}
    assert TrainSettings(steps=9, checkpoints=1, checkpoint_spacing="log").checkpoint_steps() == {0, 9}
