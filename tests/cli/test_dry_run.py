import re
from collections import Counter

import pandas as pd
import pytest
import torch
import transformers
from families import saved, tiny_tokenizer
from support import analyze, refusal_of

from pretrained_bridge import pretrained
from pretrained_bridge.backend import TransformersBackend
from pretrained_bridge.checkpoint import Checkpoint
from pretrained_bridge.settings import HfSettings
from toylab.studies import ablation
from toylab.study.study import COARSE, Study
from toylab.subject import Read
from toylab.subject.hollow import HollowSubject, Tally
from toylab.tasks import Example

pytestmark = pytest.mark.usefixtures("undrawn")
SMALL = ["task.lengths=[220]", "task.counts=[1,2,3]", "task.seeds=4", "study.controls=1", "study.heads=2"]
QWEN3_8B = {
    "vocab_size": 151_936,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "eos_token_id": 2,
}


def counted(monkeypatch):
    """From now on, the forward passes and their tokens, by study. The self-check on loading is left out."""
    counts, running = {"passes": Counter(), "tokens": Counter()}, ["no study"]
    forward = TransformersBackend.forward

    def under(name_of, function):
        def named(*arguments, **options):
            running.append(name_of(*arguments))
            try:
                return function(*arguments, **options)
            finally:
                running.pop()

        return named

    def counted_forward(backend, tokens, *rest):
        counts["passes"][running[-1]] += 1
        counts["tokens"][running[-1]] += tokens.numel()
        forward(backend, tokens, *rest)

    monkeypatch.setattr(Study, "run", under(lambda study, _: study.name, Study.run))
    monkeypatch.setattr(pretrained, "checked_backend", under(lambda *_: "no study", pretrained.checked_backend))
    monkeypatch.setattr(TransformersBackend, "forward", counted_forward)
    return counts


def test_the_plan_agrees_with_a_real_run(tmp_path, monkeypatch):
    """A random model never ends an output, so outputs are held to the length of a right one."""
    model = saved(tmp_path / "model")
    command = [f"hf.name={model}", *SMALL, "task.max_tokens=2", "hf.memory_mb=8", f"out={tmp_path / 'out'}"]
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "load", lambda _: pytest.fail("A dry run loaded the weights."))
        analyze(*command, "dry_run=true")
    plan = pd.read_csv(tmp_path / "out/plan.csv").set_index("study")
    assert not (tmp_path / "out/report.html").exists()

    monkeypatch.setattr(ablation, "_breaks_the_format", lambda rows: False)  # That would add an experiment.
    real = counted(monkeypatch)
    analyze(*command)
    assert len(real["passes"]) >= 9
    for study, row in plan.iterrows():
        assert row["passes"] == pytest.approx(real["passes"][study], rel=0.1), study
        assert row["tokens_read"] == pytest.approx(real["tokens"][study], rel=0.1, abs=row["tokens_written"]), study


def test_a_model_that_is_not_here_is_planned_at_its_real_size(tmp_path, capsys):
    transformers.AutoConfig.for_model("qwen3", **QWEN3_8B).save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    settings = ["hf.dtype=bfloat16", "mode=[nonthinking,thinking]", "task.max_tokens=400", "study=[behavior,sources]"]
    analyze(f"hf.name={tmp_path / 'model'}", *SMALL, *settings, "dry_run=true", f"out={tmp_path}")
    plan = pd.read_csv(tmp_path / "plan.csv").set_index(["study", "mode"])
    assert set(plan["note"].dropna()) == {COARSE} and (plan["seconds"] > 0).all()
    assert plan["device_gb"].between(16.38, 19).all()  # Its 8.19 billion weights take 16.38 GB.
    assert plan.loc[("behavior", "thinking"), "tokens_written"] == 12 * 100
    assert re.search("assumes right outputs, of up to .* 100 tokens in thinking", capsys.readouterr().err)


def test_a_hollow_model_knows_the_right_next_token(tmp_path):
    checkpoint = Checkpoint(HfSettings(str(saved(tmp_path))), "nonthinking", torch.device("cpu"))
    subject = HollowSubject(checkpoint.shape(), Tally(lambda work: 0), None)
    prompts = [Example(tokens, 3, {}, {}, 0).prompt() for tokens in [(5, 6, 7, 80), (9, 10, 11, 120)]]
    logits = subject.run(prompts, {"logits": Read("logits", [[0, 2], [1, 2]])})["logits"]
    assert logits.argmax(dim=2).tolist() == [[6, 80], [11, 120]]


def test_a_dry_run_is_refused_where_it_cannot_apply(tmp_path):
    assert "dry_run" in refusal_of(analyze, "run=reference/counting", "dry_run=true", f"out={tmp_path}")
    assert "dry_run" in refusal_of(analyze, "-m", "hf=smollm2,gpt2", "dry_run=true", f"out={tmp_path}")
    (tmp_path / "plan.csv").write_text("mine")
    model = saved(tmp_path / "model")
    assert "would replace" in refusal_of(analyze, f"hf.name={model}", *SMALL, "dry_run=true", f"out={tmp_path}")
    assert (tmp_path / "plan.csv").read_text() == "mine"
