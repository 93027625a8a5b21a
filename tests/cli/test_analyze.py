import re
import shutil

import numpy as np
import pandas as pd
import pytest
import yaml
from report.browser import rendered_dom
from scipy import stats
from support import BRIEF, ROOT, STUDIES, analyze, read_json, train

from toylab.runs import RunFolder
from toylab.studies.common.heads import Heads
from toylab.studies.registry import SUITES

SMALL = [*BRIEF, "task.window=10", "task.max_count=4", "task.set_size=1", "task.pool_size=3", "model.heads=2"]
SMALL += ["task.selection_blocks=5", "task.evaluation_blocks=6", "train.steps=120", "train.checkpoints=2"]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    train("-m", *SMALL, "mode=thinking,nonthinking", "seed=1,2,3", f"out={folder}")
    return folder


@pytest.fixture(scope="module")
def analysis(sweep, tmp_path_factory):
    folder = tmp_path_factory.mktemp("analysis")
    analyze(f"run={sweep}", f"out={folder}", "study.controls=2")
    return folder


@pytest.fixture
def run(sweep, tmp_path):
    return shutil.copytree(sweep / "thinking-seed1", tmp_path / "runs" / "copy")


def refusal(*arguments):
    with pytest.raises(SystemExit) as exit:
        analyze(*arguments)
    assert isinstance(exit.value.code, str) and "\n" not in exit.value.code
    return exit.value.code


def test_a_sweep_gives_one_report_with_every_study(analysis):
    page = (analysis / "report.html").read_text()
    for name in (study.name for study in SUITES["counting"].named("all", of_a_run=True)):
        assert f'id="{name}"' in page
        assert pd.read_csv(analysis / f"{name}_by_run.csv")["run"].nunique() == 6
    links = set(re.findall(r'href="([^"#]+\.(?:csv|pdf))"', page))
    assert sum(link.endswith(".pdf") for link in links) == 12
    assert all((analysis / link).stat().st_size for link in links)
    assert "<Sep>" not in "".join(path.read_text() for path in analysis.glob("*.csv"))


def test_the_report_works_in_a_browser(analysis):
    dom = rendered_dom(analysis / "report.html")
    assert "&lt;CountChar&gt;" in dom
    assert "confounded" in dom


def test_accuracy_is_trainings_and_is_pooled_with_students_t(sweep, analysis):
    trained = [read_json(sweep / f"nonthinking-seed{seed}" / "summary.json")["accuracy"] for seed in (1, 2, 3)]
    rows = pd.read_csv(analysis / "behavior.csv")
    assert rows[rows["run"].str.startswith("nonthinking")].groupby("run")["correct"].mean().tolist() == pytest.approx(
        trained
    )
    per_run = pd.read_csv(analysis / "heads_by_run.csv").query("measure == 'top_score' and score == 'T_h'")["value"]
    pooled = pd.read_csv(analysis / "heads_summary.csv").query("measure == 'top_score' and score == 'T_h'")
    expected = stats.ttest_1samp(per_run, 0).confidence_interval()
    assert pooled[["value", "low", "high", "runs"]].to_numpy().tolist() == [
        pytest.approx([per_run.mean(), *expected, 3])
    ]


def test_the_last_step_of_dynamics_is_the_study_itself(analysis):
    over_time = pd.read_csv(analysis / "dynamics.csv").query("step == 120 and measure == 'top_score'")
    at_end = pd.read_csv(analysis / "heads_by_run.csv").query("measure == 'top_score'")
    np.testing.assert_allclose(over_time["value"], at_end["value"], atol=1e-6)


def test_every_claim_is_judged_and_documented(analysis):
    claims, manual = (
        pd.read_csv(analysis / "claims.csv"),
        (ROOT / "docs" / "claims.md").read_text().partition("## Boxes")[0],
    )
    documented = re.findall(r"^\| (.+?) \|.*\| ((?:above|below) [\d.]+) \|$", manual, re.MULTILINE)
    assert sorted(zip(claims["claim"], claims["rule"], strict=True)) == sorted(documented)
    assert claims["value"].notna().sum() > 10


def test_an_untrained_model_has_no_effects_and_not_zero_effects(run):
    analyze(f"run={run}", "step=0")
    page = (run / "analysis" / "report.html").read_text()
    assert "never reaches the place of the answer" in page and "at least two checkpoints" in page
    claims = pd.read_csv(run / "analysis" / "claims.csv").set_index("claim")
    assert claims.loc["Thinking counts reliably", ["value", "verdict"]].tolist() == [0, "does not hold"]
    causal = [claim.text for name in ("ablation", "sources", "transplant") for claim in STUDIES[name].claims]
    assert claims.loc[causal, "value"].isna().all()
    assert (claims.loc[causal, "verdict"] == "undecided").all()


@pytest.mark.parametrize(
    "damage", [lambda data: data[:100], lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]]
)
def test_a_damaged_checkpoint_is_named_and_passed_over(run, damage):
    folder = RunFolder(run)
    folder.checkpoint(60).write_bytes(damage(folder.checkpoint(60).read_bytes()))
    analyze(f"run={run}", "study=dynamics", "study.over=[sources]")
    assert set(pd.read_csv(run / "analysis" / "dynamics.csv")["step"]) == {0, 120}
    assert "step_000060.safetensors is damaged" in (run / "analysis" / "report.html").read_text()
    assert "is damaged" in refusal(f"run={run}", "step=60")

    folder.checkpoint(120).write_bytes(b"")
    analyze(f"run={run}", "study=behavior")
    assert "is analysed at step 0" in (run / "analysis" / "report.html").read_text()


def test_a_run_still_training_is_not_pooled_with_finished_ones(sweep, run):
    RunFolder(run).checkpoint(120).unlink()
    RunFolder(run).update_info(status="running")
    shutil.copytree(sweep / "thinking-seed2", run.parent / "done")
    shutil.copytree(sweep / "thinking-seed3", run.parent / "broken", ignore=shutil.ignore_patterns("task.json"))
    analyze(f"run={run.parent}", "study=behavior")
    assert set(pd.read_csv(run.parent / "analysis" / "behavior_summary.csv")["group"]) == {
        "thinking, step=60",
        "thinking, step=120",
    }
    page = (run.parent / "analysis" / "report.html").read_text()
    assert "copy has not finished training" in page and "broken is left out" in page


def test_group_by_compares_any_setting(sweep, tmp_path):
    analyze(f"run={sweep}", "study=behavior", "group_by=[seed]", f"out={tmp_path}")
    accuracy = pd.read_csv(tmp_path / "behavior_summary.csv").query("measure == 'accuracy'")
    assert len(accuracy) == 6 and (accuracy["runs"] == 1).all() and "thinking, seed=2" in set(accuracy["group"])
    assert set(pd.read_csv(tmp_path / "claims.csv")["variant"]) == {"seed=1", "seed=2", "seed=3"}


def test_an_interrupted_analysis_keeps_its_finished_studies(run, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Heads, "measure", interrupt)
        analyze(f"run={run}")
    written = (run / "analysis" / "behavior.csv").stat().st_mtime_ns
    analyze(f"run={run}", "study=heads")
    analyze(f"run={run}", "study=behavior")
    page = (run / "analysis" / "report.html").read_text()
    assert (run / "analysis" / "behavior.csv").stat().st_mtime_ns == written
    assert 'id="behavior"' in page and 'id="heads"' in page

    analyze(f"run={run}", "study=heads", "step=60")
    page = (run / "analysis" / "report.html").read_text()
    assert 'id="behavior"' not in page and "files for learning, behavior come from other checkpoints" in page


def test_interrupted_dynamics_goes_on_from_the_checkpoint_that_it_reached(run, monkeypatch, tmp_path):
    measure, calls, command = Heads.measure, [], [f"run={run}", "study=dynamics", "study.over=[heads]"]

    def interrupt_the_third(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return measure(*arguments)

    analyze(*command, f"out={tmp_path}/whole")
    monkeypatch.setattr(Heads, "measure", interrupt_the_third)
    with pytest.raises(SystemExit):
        analyze(*command)
    analyze(*command)
    assert len(calls) == len(list(run.glob("checkpoints/step_*"))) + 1
    assert (run / "analysis/dynamics.csv").read_bytes() == (tmp_path / "whole/dynamics.csv").read_bytes()


def test_users_text_stays_text_and_stored_settings_are_never_resolved(run, monkeypatch):
    monkeypatch.setenv("SECRET", "leaked")
    config = yaml.safe_load((run / "config.yaml").read_text()) | {"experiment": "${oc.env:SECRET}"}
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    folder = run.rename(run.with_name("<img src=x onerror=alert(1)> $\\oops$")).parent
    analyze(f"run={folder}", "study=heads", "group_by=experiment")
    page = (folder / "analysis" / "report.html").read_text()
    assert "<img src=x" not in page and "&lt;img src=x" in page
    assert "leaked" not in page and "${oc.env:SECRET}" in page


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run=null", "Give run=DIR"),
        ("run=absent", "no run in absent"),
        ("study=head", "Did you mean heads?"),
        ("study.over=[dynamics]", "Unknown study"),
        ("step=70", "The nearest is step=60"),
        ("group_by=[task.windw]", "Did you mean task.window?"),
        ("export=model", "export takes one run"),
        ("export=model study=heads", "cannot apply"),
    ],
)
def test_bad_input_gets_one_line(sweep, arguments, message):
    assert message in refusal(f"run={sweep}", *arguments.split())
    assert not (sweep / "analysis").exists()


def test_a_newer_format_is_refused(run):
    RunFolder(run).update_info(format_version=2)
    assert "Upgrade toylab" in refusal(f"run={run}")


def test_the_readmes_python_runs(run, monkeypatch):
    (snippet,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    monkeypatch.chdir(run.parent)
    names = {}
    exec(re.sub(r'"runs/[^"]+"', '"copy"', snippet), names)
    assert names["clean"]["correct"].mean() == pytest.approx(read_json(run / "summary.json")["accuracy"])
    assert not names["ablated"].equals(names["clean"])
    assert (run.parent / "heads.pdf").read_bytes().startswith(b"%PDF")
