import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from families import saved
from support import ROOT, analyze, finish, metric_rows, refusal_of, start, train

import toylab

HOPS, LENS = (ROOT / "examples" / name for name in ("hops.py", "logit_lens.py"))
SMOKE = ["experiment=smoke", "wandb.mode=disabled", "train.evaluations=1"]
TEMPLATE = """
import toylab

@toylab.register
class Mine(toylab.CustomTask):
    def tokens(self):
        return "01"

    def sample(self, rng):
        bits = rng.choices("01", k=12)
        return {}
"""


pytestmark = pytest.mark.usefixtures("forget_registered")


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """In processes of their own, which must each find the code."""
    folder = tmp_path_factory.mktemp("hops")
    settings = ["task.examples=100", "task.hops=2", "train.track=[logit_lens]", "train.checkpoints=2"]
    swept = ["-m", "mode=thinking,nonthinking", "hydra/launcher=joblib"]
    finish(start(*swept, f"code=[{HOPS},{LENS}]", "task=hops", *SMOKE, *settings, f"out={folder}"))
    return folder


def test_the_examples_are_short():
    assert len(HOPS.read_text().splitlines()) < 80 and len(LENS.read_text().splitlines()) < 40


def test_an_own_task_and_an_own_study_reach_the_log_the_report_and_dynamics(sweep, undrawn):
    assert "logit_lens/probability/2" in metric_rows(sweep / "thinking-seed1234")[-1]
    analyze(f"code=[{HOPS},{LENS}]", f"run={sweep}", "study.controls=1", "study.pairs=8")
    for study in ("learning", "behavior", "heads", "ablation", "sources", "logit_lens", "dynamics"):
        assert pd.read_csv(sweep / "analysis" / f"{study}_by_run.csv")["run"].nunique() == 2, study
    assert {"logit_lens.pdf", "dynamics_logit_lens.pdf"} <= {path.name for path in (sweep / "analysis").rglob("*.pdf")}

    run = toylab.load_run(sweep / "nonthinking-seed1234")
    tokens = torch.tensor([example.tokens for example in run.task.examples("evaluation")])
    due = run.model(tokens)[:, -3].softmax(dim=1).gather(1, tokens[:, -2:-1])[:, 0]
    rows = pd.read_csv(sweep / "analysis" / "logit_lens.csv").query("run == 'nonthinking-seed1234' and layer == 2")
    np.testing.assert_allclose(rows["value"], due, atol=1e-5)
    blocked = pd.read_csv(sweep / "analysis" / "sources.csv").query("run == 'nonthinking-seed1234' and role == 'clean'")
    assert blocked["correct"].tolist() == (run.model(tokens)[:, -3].argmax(dim=1) == tokens[:, -2]).tolist()

    for example in run.task.examples("evaluation"):
        *table, _, symbol = run.task.vocabulary.spell(example.tokens[1:-3])
        for needle in example.ends("needle"):
            assert needle - 1 == "abcdefgh".index(symbol)
            symbol = table[needle - 1]
        assert run.task.vocabulary.spell(example.output) == [symbol, "<EOS>"]


def test_an_own_study_runs_on_a_pretrained_model(tmp_path):
    small = ["task.lengths=[220]", "task.counts=[1,2]", "task.seeds=4"]
    analyze(f"code={LENS}", f"hf.name={saved(tmp_path / 'tiny')}", *small, "study=logit_lens", f"out={tmp_path}")
    assert pd.read_csv(tmp_path / "logit_lens.csv").query("measure == 'probability'")["value"].between(0, 1).all()


def test_a_stored_run_never_runs_code_by_itself(sweep, tmp_path):
    run = shutil.copytree(sweep / "thinking-seed1234", tmp_path / "run")
    assert "hops.py" not in (run / "config.yaml").read_text()
    for command, argument in ((analyze, f"run={run}"), (train, f"resume={run}")):
        assert "code=FILE.py" in refusal_of(command, argument)
    train(f"resume={run}", f"code=[{HOPS},{LENS}]")
    (tmp_path / "changed.py").write_text(HOPS.read_text().replace("answer=trace[-1]", "answer=trace[0]"))
    assert "another sample" in refusal_of(train, f"resume={run}", f"code=[{tmp_path / 'changed.py'},{LENS}]")


@pytest.mark.parametrize(
    ("problem", "cause"),
    [
        ("bits", "Return a toylab.Problem"),
        ("toylab.Problem(bits, 'odd', bits)", "the token 'odd'"),
        ("toylab.Problem(bits, '1')", "no trace"),
        ("toylab.Problem(bits, '1', ['1'], needles=[12])", "outside its prompt"),
        ("toylab.Problem(bits, '1', ['1'], needles=[1, 2])", "one needle for each"),
        ("toylab.Problem(bits[:1], '1', ['1'])", "too few different inputs"),
    ],
)
def test_a_faulty_task_is_told_what_is_wrong(problem, cause, tmp_path):
    (tmp_path / "mine.py").write_text(TEMPLATE.format(problem))
    assert cause in refusal_of(train, f"code={tmp_path / 'mine.py'}", "task=mine", *SMOKE, f"out={tmp_path / 'run'}")
    assert not (tmp_path / "run").exists()


def test_a_task_with_only_prompts_and_answers_gets_a_report(tmp_path, undrawn):
    (tmp_path / "mine.py").write_text(TEMPLATE.format("toylab.Problem(bits, bits[-1], [bits[0]])"))
    code = f"code={tmp_path / 'mine.py'}"
    train(code, "task=mine", "task.examples=50", *SMOKE, f"out={tmp_path / 'run'}")
    analyze(code, f"run={tmp_path / 'run'}")
    assert pd.read_csv(tmp_path / "run" / "analysis" / "behavior.csv")["correct"].mean() > 0.9
    assert "no span named needle" in (tmp_path / "run" / "analysis" / "report.html").read_text()


def test_built_in_names_are_not_to_be_taken():
    def heads(subject, task, examples): ...

    class Boxes(toylab.CustomTask): ...

    for definition in (heads, Boxes, int):
        with pytest.raises(toylab.UserError):
            toylab.register(definition)
