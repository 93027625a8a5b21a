import re
import sys
from types import SimpleNamespace

import httpx
import pandas as pd
import pytest
import transformers
from families import saved
from support import BRIEF, analyze, refusal_of, train

from pretrained_bridge.checkpoint import Checkpoint
from pretrained_bridge.settings import HfSettings
from toylab.jobs.overrides import CONF
from toylab.studies.registry import APPENDIX_G

SMALL = ["task.lengths=[220]", "task.counts=[1,2,3]", "task.seeds=4", "task.max_tokens=4", "study.controls=1"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("tiny"))


def tables(folder):
    return {path.stem for path in folder.glob("*.csv")}


def test_every_study_runs_without_a_trace_and_on_a_gold_one(model, tmp_path):
    analyze(f"hf.name={model}", "task=needles", *SMALL, "mode=[nonthinking,bullet]", "trace=gold", f"out={tmp_path}")
    both = {"behavior", "heads", "geometry", "ablation", "sources", "transfer"}
    expected = {
        "nonthinking": {"restoration", "steering", "serial"},
        "bullet": {"ablation_successor", "transplant_counter"},
    }
    for name in both.union(*expected.values()):
        rows = pd.read_csv(tmp_path / f"{name}.csv")
        assert set(rows["run"]) == {mode for mode, own in expected.items() if name in both | own}, name
        assert "bullet" not in set(rows["run"]) or (rows.loc[rows["run"] == "bullet", "trace"] == "gold").all()
    assert "bullet, trace=gold" in (tmp_path / "heads_summary.csv").read_text()
    assert "claims" not in tables(tmp_path)
    assert "clean answers is a number" in (tmp_path / "report.html").read_text()


def test_traces_that_cannot_be_read_are_no_data(model, tmp_path):
    analyze(f"hf.name={model}", *SMALL, "mode=thinking", f"out={tmp_path}")
    assert tables(tmp_path) == {"behavior", "behavior_by_run", "behavior_summary"}
    assert "has an item and an answer" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("question", "mode"), [("kth", ["mode=nonthinking"]), ("category", ["mode=bullet", "trace=gold"])]
)
def test_appendix_h_gets_head_ablation(model, tmp_path, question, mode):
    analyze(
        f"hf.name={model}",
        *SMALL,
        "task.lengths=[300]",
        *mode,
        f"task.question={question}",
        "study=ablation",
        f"out={tmp_path}",
    )
    assert set(pd.read_csv(tmp_path / "ablation.csv")["role"]) == {"clean", "selected", "control"}


def test_a_hybrid_gets_behaviour_and_is_otherwise_refused_by_name(tmp_path):
    hybrid = saved(tmp_path / "model", "lfm2", layer_types=["conv", "full_attention", "conv"], num_key_value_heads=2)
    analyze(f"hf.name={hybrid}", *SMALL, f"out={tmp_path}")
    assert len(pd.read_csv(tmp_path / "behavior.csv")) == 12 and "heads" not in tables(tmp_path)
    assert "Lfm2ForCausalLM only generates" in (tmp_path / "report.html").read_text()


def test_a_run_and_its_export_give_the_same_tables(tmp_path):
    run, stock = tmp_path / "a/same", tmp_path / "b/same"
    train(*BRIEF, "train.checkpoints=1", "task.selection_blocks=4", "task.evaluation_blocks=3", f"out={run}")
    analyze(f"run={run}", f"export={stock}")
    analyze(f"run={run}", "study.controls=2", "study.over=[]")
    analyze(f"hf.name={stock}", "task=counting", "study.controls=2", f"out={tmp_path / 'bridge'}")
    compared = tables(tmp_path / "bridge") - {"claims"}
    assert {name.partition("_")[0] for name in compared} == {study.name for study in APPENDIX_G}
    for name in compared:
        ours, bridged = (pd.read_csv(folder / f"{name}.csv") for folder in (run / "analysis", tmp_path / "bridge"))
        pd.testing.assert_frame_equal(ours, bridged, atol=2e-3, rtol=1e-2, obj=name)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["task.lengths=[3000]"], r"context of .* is 2,048"),
        (["task.lengths=[40]"], "too short for 3 records"),
        (["task.haystack={short}"], "too few for a passage of 220"),
        (["task.haystack={short}/none"], "not a folder with text"),
        (["task.counts=[0]"], r"task\.counts=0 is not valid"),
        (["mode=musing"], "Unknown mode"),
        (["trace=gold"], "cannot apply without a trace"),
        (["task.found=true"], "cannot apply to mode=nonthinking"),
        (["hf.retries=2"], "no hf.url, so hf.retries cannot apply"),
        (["step=3"], "step cannot apply"),
        (["run=somewhere"], "hf.name cannot apply"),
        (["hf.url=http://me:secret@127.0.0.1/v1"], "may hold no secret"),
        (["hf.name={short}"], "Cannot load"),
    ],
)
def test_bad_input_is_refused_before_the_weights_load(model, tmp_path, monkeypatch, arguments, message):
    monkeypatch.delattr(Checkpoint, "load")
    (tmp_path / "a.txt").write_text("A short text. " * 5)
    given = [argument.format(short=tmp_path) for argument in arguments]
    assert re.search(message, refusal_of(analyze, f"hf.name={model}", *SMALL, f"out={tmp_path / 'out'}", *given))
    assert not (tmp_path / "out").exists()


def test_what_the_machine_or_the_checkpoint_lacks_is_named(model, tmp_path, monkeypatch):
    arguments = [*SMALL, "study=behavior", f"out={tmp_path / 'out'}"]
    assert "folder that export wrote" in refusal_of(analyze, f"hf.name={model}", "task=counting")
    base = saved(tmp_path / "base", template=None)
    assert "no chat template" in refusal_of(analyze, f"hf.name={base}", *arguments)
    analyze(f"hf.name={base}", "hf.chat=false", *arguments)
    transformers.AutoModel.from_pretrained(base).save_pretrained(base)
    assert "no weights for lm_head" in refusal_of(analyze, f"hf.name={base}", "hf.chat=false", *arguments)

    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1000))
    assert "GB are free" in refusal_of(analyze, f"hf.name={model}", *arguments)

    def gated(*_, **__):
        raise OSError("We couldn't connect.") from httpx.HTTPStatusError("", request=None, response=httpx.Response(403))

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", gated)
    assert "gated" in refusal_of(analyze, "hf=gemma2-2b", *arguments)

    for name in [name for name in sys.modules if name.startswith(("pretrained_bridge", "toylab.jobs.pretrained"))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install transformers" in refusal_of(analyze, "hf=gpt2")


def test_yarn_stretches_the_angles_and_the_context(tmp_path):
    import torch

    saved(tmp_path, "llama")
    plain, stretched = (
        Checkpoint(HfSettings(str(tmp_path), yarn=yarn), "bullet", torch.device("cpu")) for yarn in (None, 4)
    )
    assert (plain.max_positions, stretched.max_positions) == (2048, 8192)
    slow, slower = (checkpoint.load().model.rotary_emb.inv_freq[-1] for checkpoint in (plain, stretched))
    assert slow / slower == pytest.approx(4)


@pytest.mark.parametrize("preset", sorted(path.stem for path in (CONF / "hf").iterdir()))
def test_every_preset_composes_and_is_in_the_help(preset):
    from hydra import compose, initialize_config_dir

    with initialize_config_dir(str(CONF), version_base="1.3"):
        assert "/" in HfSettings(**compose("analyze", [f"hf={preset}", "~hf.thinking"]).hf).name
    assert re.search(rf"\s{preset}[,\n]", (CONF / "analyze.yaml").read_text())
