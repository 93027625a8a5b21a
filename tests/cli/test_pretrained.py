import re
import shutil
import sys
from types import SimpleNamespace

import httpx
import pandas as pd
import pytest
import torch
import transformers
from families import saved
from support import BRIEF, analyze, refusal_of, train

from pretrained_bridge import load_pretrained
from pretrained_bridge.checkpoint import Checkpoint
from pretrained_bridge.settings import HfSettings
from toylab import Decoding, Example, Subject
from toylab.errors import UserError
from toylab.jobs.progress import Countdown
from toylab.subject.journal import Journal

pytestmark = pytest.mark.usefixtures("undrawn")
FEW = ["study.controls=1", "study.heads=1", "study.layers=[1,2]", "study.pairs=6"]
SMALL = ["task.lengths=[220]", "task.counts=[1,2,3]", "task.seeds=4", "task.max_tokens=4", *FEW]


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
    assert "claims" in tables(tmp_path)
    assert "clean answers is a number" in (tmp_path / "report.html").read_text()


def test_traces_that_cannot_be_read_are_no_data(model, tmp_path):
    analyze(f"hf.name={model}", *SMALL, "mode=thinking", f"out={tmp_path}")
    assert {name.partition("_")[0] for name in tables(tmp_path)} == {"behavior", "claims", "runs"}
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


def test_a_model_that_cannot_be_read_gets_behaviour_and_is_otherwise_refused_by_name(tmp_path):
    analyze(f"hf.name={saved(tmp_path / 'model', 'bloom')}", *SMALL, f"out={tmp_path}")
    assert len(pd.read_csv(tmp_path / "behavior.csv")) == 12 and "heads" not in tables(tmp_path)
    assert "BloomForCausalLM only generates" in (tmp_path / "report.html").read_text()


def test_a_hybrid_gets_head_scores_in_its_layers_with_attention(tmp_path):
    hybrid = saved(tmp_path / "model", "lfm2", layer_types=["conv", "full_attention", "conv"], num_key_value_heads=2)
    analyze(f"hf.name={hybrid}", *SMALL, "study=[heads,probes]", f"out={tmp_path}")
    assert set(pd.read_csv(tmp_path / "heads.csv")["layer"]) == {2} and "probes_summary" in tables(tmp_path)


def test_a_run_and_its_export_give_the_same_tables(tmp_path):
    run, stock = tmp_path / "a/same", tmp_path / "b/same"
    train(*BRIEF, "train.checkpoints=1", "task.selection_blocks=4", "task.evaluation_blocks=3", f"out={run}")
    analyze(f"run={run}", f"export={stock}")
    analyze(f"run={run}", *FEW, "study.over=[]")
    analyze(f"hf.name={stock}", "task=counting", *FEW, f"out={tmp_path / 'bridge'}")
    compared = {name for name in tables(tmp_path / "bridge") if not name.startswith(("claims", "runs"))}
    assert compared > {"behavior", "heads", "geometry", "ablation", "sources", "transplant_counter"}
    for name in compared:
        ours, bridged = (pd.read_csv(folder / f"{name}.csv") for folder in (run / "analysis", tmp_path / "bridge"))
        pd.testing.assert_frame_equal(ours, bridged, atol=2e-3, rtol=1e-2, obj=name)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["task.lengths=[3000]"], r"context of .* is 2,048"),
        (["task.lengths=[2000000]", "task.seeds=300"], r"at least 1,000,000 tokens"),
        (["task.lengths=[40]"], "too short for 3 records"),
        (["task.haystack={short}"], "too few for a passage of 220"),
        (["task.haystack={short}/none"], "not a folder with text"),
        (["task.counts=[0]"], r"task\.counts=0 is not valid"),
        (["task.seeds=1000000000"], "less than or equal to 1000"),
        (["hf.checkpoints=[step1,step2]", "study=heads"], "Use study=dynamics"),
        (["mode=musing"], "Unknown mode"),
        (["trace=gold"], "cannot apply without a trace"),
        (["task.found=true"], "cannot apply to mode=nonthinking"),
        (["hf.retries=2"], "no hf.url, so hf.retries cannot apply"),
        (["step=3"], "step cannot apply"),
        (["run=somewhere"], "A run has its own"),
        (["hf.url=http://me:secret@127.0.0.1/v1"], "may hold no secret"),
        (["hf.name={short}"], "Cannot load"),
        (["hf.name={short}/modèle (1)"], r"modèle \(1\): there is no such folder"),
        (["hf.revision=step1000"], "has no revisions"),
        (["task.selection_seeds=4"], "leaves none of the 4"),
        (["hf.name=[{short}/a/m,{short}/b/m]"], "Two of the models are called m"),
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

    monkeypatch.setattr(transformers.utils, "find_adapter_config_file", lambda *_, **__: None)
    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", gated)
    assert "gated" in refusal_of(analyze, "hf=gemma2-2b", *arguments)

    for name in [name for name in sys.modules if name.startswith(("pretrained_bridge", "toylab.jobs.pretrained"))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install transformers" in refusal_of(analyze, "hf=gpt2")


def test_yarn_stretches_the_angles_and_the_context(tmp_path):
    saved(tmp_path, "llama")
    plain, stretched = (
        Checkpoint(HfSettings(str(tmp_path), yarn=yarn), "bullet", torch.device("cpu")) for yarn in (None, 4)
    )
    assert (plain.max_positions, stretched.max_positions) == (2048, 8192)
    slow, slower = (checkpoint.load().model.rotary_emb.inv_freq[-1] for checkpoint in (plain, stretched))
    assert slow / slower == pytest.approx(4)


def test_a_context_that_is_too_short_gets_only_advice_that_works(tmp_path):
    for family, yarn in (("gpt2", False), ("llama", True)):
        folder = saved(tmp_path / family, family, max_position_embeddings=128)
        assert ("hf.yarn" in refusal_of(analyze, f"hf.name={folder}", *SMALL)) == yarn


def test_dynamics_follows_a_list_of_folders_in_the_order_of_their_steps(model, tmp_path, capsys):
    """The early checkpoint can only end its turn, and the late one can never end it."""
    folders = []
    for name, sign in (("checkpoint-1000", -1), ("step20-tokens5B", 1)):
        stock = transformers.AutoModelForCausalLM.from_pretrained(model).requires_grad_(False)
        stock.model.embed_tokens.weight[:, 0] = 1000
        stock.model.norm.weight.fill_(1)
        stock.lm_head.weight[[2, 4], 0] = 100 * sign
        stock.save_pretrained(tmp_path / name)
        folders.append(str(tmp_path / name))
    (tmp_path / "a.txt").write_text("The baker mended a gate. " * 80)
    arguments = [f"hf.name={model}", *SMALL, "study=dynamics", "study.over=[behavior]", f"out={tmp_path / 'out'}"]
    analyze(*arguments, f"hf.checkpoints=[{','.join(folders)}]", f"task.haystack={tmp_path / 'a.txt'}")
    rows = pd.read_csv(tmp_path / "out/dynamics.csv").query("kind == 'truncated'")
    assert rows[["step", "value"]].to_numpy().tolist() == [[20, 0], [1000, 1]]
    said = capsys.readouterr().err
    assert "haystack: 1 file, 1,999 characters" in said
    assert "Seeds share background" in (tmp_path / "out/report.html").read_text()

    saved(tmp_path / "step5", vocab_size=700)
    for other, message in (("step5", "other tokens"), ("out", "does not say its step"), ("step9", "is no folder")):
        assert message in refusal_of(analyze, *arguments, f"hf.checkpoints=[{folders[0]},{tmp_path / other}]")
    assert "List them in hf.checkpoints" in refusal_of(analyze, *arguments)


def test_a_list_of_models_gives_one_report_from_any_paths(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model, tmp_path / "modèle (1)")
    shutil.copytree(model, tmp_path / "模型=2")
    (tmp_path / "foin [a,b].txt").write_text(" ".join(f"On day {day} the baker mended a gate." for day in range(200)))
    arguments = ["hf.name=[~/modèle (1),~/模型=2]", "task.haystack=~/foin [a,b].txt", "out=~/rés"]
    analyze(*arguments, *SMALL, "task.seeds=1", "study=behavior")
    rows = pd.read_json(tmp_path / "rés/analysis/behavior_outputs.jsonl", lines=True)
    assert rows.groupby("run").size().to_dict() == {"modèle_1_/nonthinking": 3, "模型_2/nonthinking": 3}
    assert rows["prompt"].nunique() == 3 and rows["prompt"].str.contains("On day").all()
    assert not (tmp_path / "~").exists()


def test_finished_studies_are_kept_when_only_the_memory_or_the_placement_changes(model, tmp_path):
    arguments = [f"hf.name={model}", *SMALL, "task.seeds=1", "study=behavior", "device=cpu", f"out={tmp_path}"]
    written = []
    for changes in ([], ["hf.memory_mb=64", "hf.device_map=cpu"], ["task.max_tokens=3"]):
        analyze(*arguments, *changes)
        written.append((tmp_path / "behavior.csv").stat().st_mtime_ns)
    assert written[0] == written[1] != written[2]


def test_a_sweep_over_models_modes_and_studies_gives_the_tables_of_one_job(model, tmp_path):
    other = shutil.copytree(model, tmp_path / "other")
    common = [*SMALL, "task.counts=[2]", "task.seeds=2", "task.selection_seeds=1"]
    swept = [f"hf.name={model},{other}", "mode=nonthinking,bullet", "study=behavior,restoration"]
    analyze("-m", *swept, *common, f"out={tmp_path / 'split'}")
    listed = [f"{key}=[{values}]" for key, _, values in (line.partition("=") for line in swept)]
    analyze(*listed, *common, f"out={tmp_path / 'whole'}")
    for name in ("behavior_summary.csv", "claims.csv"):
        split, whole = ((tmp_path / out / "analysis" / name).read_text() for out in ("split", "whole"))
        assert split == whole and "model=other" in split
    assert (tmp_path / "split/other-bullet/.restoration.json").exists() and not list(tmp_path.glob("split/.sweep-*"))
    assert "Give the sweep an out" in refusal_of(analyze, "-m", f"hf.name={model}", "mode=nonthinking,bullet")


def test_the_cpu_device_asks_nothing_of_a_gpu(model, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for opens_a_context in ("mem_get_info", "get_rng_state", "get_device_name", "is_bf16_supported", "_lazy_init"):
        monkeypatch.setattr(torch.cuda, opens_a_context, lambda *_, name=opens_a_context, **__: pytest.fail(name))
    lm = load_pretrained(model, device="cpu")
    assert lm.generate("At dawn", 2) and lm.untrained().heads and lm.facts()["run on"] == "CPU, float32"
    with pytest.raises(UserError, match="would use a GPU"):
        load_pretrained(model, device="cpu", device_map="auto")


def test_reading_the_prompts_does_not_set_the_pace_of_writing(model, tmp_path):
    clock, said = SimpleNamespace(now=0), []
    countdown = Countdown(said.append, lambda: clock.now)
    lm = load_pretrained(model, memory_mb=1)
    subject = Subject(lm.subject.backend, journal=Journal(tmp_path / "journal", "", countdown.on_part))
    forward = subject.backend.forward

    def timed(tokens, *rest):
        clock.now += 1 if tokens.shape[1] == 1 else 100
        return forward(tokens, *rest)

    subject.backend.forward = timed
    prompts = [Example(tuple(range(first, first + length)), length, {}, {}, 0) for first, length in ((3, 200), (5, 4))]
    subject.generate(prompts, Decoding(50))
    first = next(line for line in said if "left" in line)
    assert re.fullmatch(r"2% of this part done, at most 0:00:(48|49|50) left", first)


def test_one_long_output_is_not_hidden_by_many_that_have_ended():
    clock, said = SimpleNamespace(now=0), []
    countdown = Countdown(said.append, lambda: clock.now)
    for clock.now, done, steps_left in ((0, 0, 100), (10, 910, 90)):
        countdown.on_part(done, 1000, steps_left)
    assert said[-1] == "91% of this part done, at most 0:01:30 left"


def test_the_time_left_follows_the_pace_so_far():
    clock, said = SimpleNamespace(now=0), []
    countdown = Countdown(said.append, lambda: clock.now)
    countdown.on_grid(0)
    for clock.now, done in ((50, 1), (60, 2), (70, 3)):
        countdown.on_part(done, 5)
    countdown.on_grid(0.1)
    countdown.on_part(1, 2)
    assert said[2:] == [
        "60% of this part done, 0:00:20 left",
        "50% of this part done; 10% of its inputs done, 0:10:30 left for this mode",
    ]
