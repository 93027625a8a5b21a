"""Training a block that draws random numbers, keeps statistics, leaves weights unused, or has been edited."""

import linecache
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import BRIEF, last_checkpoint

import toylab
from toylab.jobs.training import Job

pytestmark = pytest.mark.usefixtures("forget_registered")
FEW = ["task.evaluation_blocks=1", "task.selection_blocks=1", "train.batch_size=4", "train.checkpoints=1"]


def train(out, *settings, steps=4):
    return toylab.train([*BRIEF, *FEW, "mode=nonthinking", f"train.steps={steps}", *settings], out=out)


class Noisy(toylab.Block):
    def forward(self, x, positions, hook):
        x = F.dropout(super().forward(x, positions, hook), 0.5, self.training)
        return x * random.uniform(0.5, 1) * np.random.uniform(0.5, 1) if self.training else x


def test_what_a_block_draws_follows_from_the_seed_and_survives_resuming(tmp_path, monkeypatch):
    toylab.register(Noisy)
    drawn, forward = [], Noisy.forward
    monkeypatch.setattr(Noisy, "forward", lambda *given: drawn.append(torch.rand(()).item()) or forward(*given))
    before = random.getstate()
    train(tmp_path / "whole", "model.block=noisy")
    assert len(set(drawn)) >= 2 * 4, "Each layer must get new numbers at each step."
    assert random.getstate() == before

    torch.manual_seed(1), random.seed(1), np.random.seed(1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        answers = iter([False, False, True])
        patch.setattr(Job, "should_stop", lambda job: next(answers))
        train(tmp_path / "broken", "model.block=noisy")
    train(tmp_path / "broken", "model.block=noisy")
    assert last_checkpoint(tmp_path / "broken") == last_checkpoint(tmp_path / "whole")


def test_validation_and_a_loaded_model_are_without_dropout(tmp_path):
    toylab.register(Noisy)
    noisy = train(tmp_path / "noisy", "model.block=noisy")
    plain = train(tmp_path / "plain")
    assert noisy.metrics["validation/loss"][0] == pytest.approx(plain.metrics["validation/loss"][0], rel=1e-5)
    assert noisy.metrics["loss"][4] != pytest.approx(plain.metrics["loss"][4], rel=1e-3)
    tokens = torch.tensor([[1, 2, 3]])
    assert torch.equal(noisy.model(tokens), noisy.model(tokens))


def test_a_batch_norm_learns_from_the_training_batches_alone(tmp_path):
    @toylab.register
    class Normed(toylab.Block):
        def __init__(self, layer, config):
            super().__init__(layer, config)
            self.norm = torch.nn.BatchNorm1d(config.width)

        def forward(self, x, positions, hook):
            return self.norm(super().forward(x, positions, hook).mT).mT

    run = train(tmp_path, "model.block=normed", "train.evaluations=2")
    assert run.model.blocks[0].norm.num_batches_tracked == 4


def test_muon_leaves_unused_and_frozen_weights_as_they_are(tmp_path):
    @toylab.register
    class Spare(toylab.Block):
        def __init__(self, layer, config):
            super().__init__(layer, config)
            self.attn.key.requires_grad_(False)
            self.spare = torch.nn.Linear(config.width, 3)

    last = train(tmp_path, "model.block=spare", "optim.muon_lr=0.01").model.blocks[0]
    first = toylab.load_run(tmp_path, step=0).model.blocks[0]
    assert torch.equal(last.spare.weight, first.spare.weight)
    assert torch.equal(last.attn.key.weight, first.attn.key.weight)
    assert not torch.equal(last.attn.query.weight, first.attn.query.weight)


def test_a_run_does_not_train_on_under_changed_code(tmp_path):
    code, run = tmp_path / "gain.py", tmp_path / "run"
    source = (
        "import toylab\n@toylab.register\nclass Gain(toylab.Block):\n"
        "    def forward(self, *given): return {} * super().forward(*given)\n"
    )
    code.write_text(source.format(1))
    train(run, f"code={code}", "model.block=gain", "optim.schedule=constant", steps=1)
    longer = [f"resume={run}", f"code={code}", "train.steps=2"]
    code.write_text(source.format(-1))
    with pytest.raises(toylab.UserError, match=r"has changed since.*init_from=.*step_000001"):
        toylab.train(longer)
    code.write_text(source.format(1))
    assert toylab.train(longer).step == 2


def test_a_block_that_failed_before_anything_was_saved_may_be_mended(tmp_path):
    code, run = tmp_path / "mended.py", tmp_path / "run"
    source = (
        "import toylab\n@toylab.register\nclass Mended(toylab.Block):\n"
        "    def forward(self, *given): return 1 / {} * super().forward(*given)\n"
    )
    code.write_text(source.format(0))
    with pytest.raises(ZeroDivisionError):
        train(run, f"code={code}", "model.block=mended", steps=1)
    code.write_text(source.format(1))
    assert not train(run, f"code={code}", "model.block=mended", steps=1).warnings


def test_a_run_does_not_train_on_under_a_changed_cell(tmp_path, monkeypatch):
    def run_cell(name, body):
        """As IPython does it: the source is kept in memory, and the module has no file."""
        source = f"@toylab.register\nclass {name}(toylab.Block):\n    def forward(self, *given): {body}\n"
        monkeypatch.setitem(linecache.cache, "<cell>", (len(source), None, source.splitlines(True), "<cell>"))
        exec(compile(source, "<cell>", "exec"), {"__name__": "notebook", "toylab": toylab})

    run_cell("Gain", "return 1 * super().forward(*given)")
    run_cell("Unused", "return 1")
    train(tmp_path, "model.block=gain", "optim.schedule=constant", steps=1)
    run_cell("Unused", "return 2")
    run_cell("Gain", "return -1 * super().forward(*given)")
    with pytest.raises(toylab.UserError, match="has changed since"):
        toylab.train([f"resume={tmp_path}", "train.steps=2"])
    run_cell("Gain", "return 1*super().forward(*given)  # As it was.")
    assert toylab.train([f"resume={tmp_path}", "train.steps=2"]).step == 2


def test_what_a_block_draws_as_it_is_made_is_there_when_it_is_loaded(tmp_path):
    @toylab.register
    class Shifted(toylab.Block):
        def __init__(self, layer, config):
            super().__init__(layer, config)
            self.shift = np.random.rand() + random.random()

    assert (
        train(tmp_path, "model.block=shifted").model.blocks[0].shift == toylab.load_run(tmp_path).model.blocks[0].shift
    )
