"""A block and a decoder from a user's file are the ones that are trained, loaded and studied."""

import re

import pytest
import torch
from support import BRIEF, ROOT, random_model, refusal_of, small_data, train

import toylab
from pretrained_bridge import export_run
from toylab.model.registry import PARTS
from toylab.runs import TensorFile
from toylab.subject.toy import ToyBackend
from toylab.training.checkpoints import load_weights, weights_file

CODE = """
import torch, toylab

@toylab.register
class Gated(toylab.Block):
    def __init__(self, layer, config):
        super().__init__(layer, config)
        self.gain = torch.nn.Parameter(torch.ones(config.width))

    def forward(self, x, positions, hook):
        return self.gain * super().forward(x, positions, hook)

@toylab.register
class Capped(toylab.Decoder):
    def unembed(self, x):
        return 0.01 * super().unembed(x).tanh()
"""


def test_a_files_block_and_decoder_are_trained_loaded_and_studied(tmp_path, forget_registered):
    (code := tmp_path / "mine.py").write_text(CODE)
    settings = [
        *BRIEF,
        "train.steps=3",
        "task.evaluation_blocks=1",
        "task.selection_blocks=1",
        "train.checkpoints=1",
        "model.block=gated",
        "model.decoder=capped",
    ]
    assert "code=FILE" in refusal_of(train, *settings, f"out={tmp_path / 'run'}")
    assert not (tmp_path / "run").exists()
    train(*settings, f"code={code}", f"out={tmp_path / 'run'}")

    del PARTS["block"]["gated"]
    with pytest.raises(toylab.UserError, match=r"model\.block=gated is not registered"):
        toylab.load_run(tmp_path / "run")
    run = toylab.load_run(tmp_path / "run", code=code)
    assert all((block.gain != 1).any() for block in run.model.blocks)
    example = run.task.examples("evaluation")[0]
    logits = run.subject.read_all([example], sites="logits")["logits", 0]
    assert 0 < logits.abs().max() <= 0.01
    torch.testing.assert_close(logits, run.model(torch.tensor([example.tokens])), atol=1e-7, rtol=0)
    with pytest.raises(toylab.UserError, match=r"model\.block=gated"):
        export_run(run, tmp_path / "stock")


def test_the_manuals_block_has_a_window_in_its_odd_layers(forget_registered):
    tutorial = (ROOT / "docs" / "tutorials" / "6-model.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", tutorial, re.DOTALL)[0], {})
    subject = toylab.Subject(ToyBackend(random_model(small_data().vocabulary, block="local", init_std=0.02)))
    read = subject.read_all([toylab.Example(tuple(range(12)), 12, {}, {}, 0)], sites="attention")
    assert [int(pattern[0, -1, 0].count_nonzero()) for pattern in read.values()] == [8, 12, 8]


def test_a_rotary_base_without_rotary_positions_is_refused(tmp_path):
    settings = ["model.positions=none", "model.rope_base=50", f"out={tmp_path}"]
    assert "model.rope_base cannot apply" in refusal_of(train, *BRIEF, *settings)


@pytest.mark.parametrize("noted", [True, False])
def test_weights_of_the_same_shape_do_not_load_under_other_positions(tmp_path, noted):
    vocabulary = small_data().vocabulary
    stored = weights_file(random_model(vocabulary), vocabulary.tokens)
    (stored if noted else TensorFile(stored.tensors, {})).write(tmp_path / "weights")
    load_weights(random_model(vocabulary), vocabulary.tokens, tmp_path / "weights")
    with pytest.raises(toylab.UserError, match="in its positions"):
        load_weights(random_model(vocabulary, positions="alibi"), vocabulary.tokens, tmp_path / "weights")
