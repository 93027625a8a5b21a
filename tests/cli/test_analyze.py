import csv
import html
import json
import re
import shutil
from itertools import chain
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import wandb
import yaml
from cli.test_sweeps_and_tracking import wandb_records
from report.browser import rendered_dom
from support import BRIEF, ROOT, STUDIES, analyze, read_json, refusal_of, train

from toylab import user_code
from toylab.report import Chart, Table
from toylab.runs import RunFolder
from toylab.studies.heads import Heads
from toylab.study import page as report_page
from toylab.study.page import drawings
from toylab.study.store import Store
from toylab.suite import suite_of

SMALL = [*BRIEF, "task.window=10", "task.max_count=4", "task.set_size=1", "task.pool_size=3", "model.heads=2"]
SMALL += ["task.selection_blocks=5", "task.evaluation_blocks=6", "train.steps=120", "train.checkpoints=2"]
FORMULA = "=1+1"
"""The name of the sweep's second Non-thinking run."""


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    train("-m", *SMALL, "mode=thinking,nonthinking", "seed=1,2", f"out={folder}")
    (folder / "nonthinking-seed2").rename(folder / FORMULA)
    return folder


@pytest.fixture(scope="module")
def whole(sweep, tmp_path_factory):
    """The folder of all the usual studies, and every block of their report."""
    folder = tmp_path_factory.mktemp("analysis")
    with (
        mock.patch.object(report_page, "write_report", wraps=report_page.write_report) as write,
        mock.patch.object(drawings, "draw_blocks", wraps=drawings.draw_blocks) as draw,
        mock.patch("toylab.report.page.svg_uri", return_value="data:,"),
    ):
        analyze(f"run={sweep}", f"out={folder}", "study.controls=1", "study.windows=[8,10]", "study.pairs=8")
    # The studies' parts reach the page already drawn.
    parts = [*draw.call_args.args[0], *(section.blocks for section in write.call_args.args[2])]
    return folder, [block for part in parts for block in part if not isinstance(block, dict)]


@pytest.fixture
def analysis(whole):
    return whole[0]


@pytest.fixture(autouse=True)
def _figures_are_made_and_not_rendered(monkeypatch):
    """Rendering is most of a small analysis. `whole` is made before this applies, and renders every PDF."""
    monkeypatch.setattr("toylab.report.page._drawn", lambda figure: (b"%PDF", "data:,"))


@pytest.fixture
def run(sweep, tmp_path):
    return shutil.copytree(sweep / "thinking-seed1", tmp_path / "runs" / "copy")


def refusal(*arguments):
    return refusal_of(analyze, *arguments)


def text_of(folder):
    return html.unescape((folder / "report.html").read_text("utf-8"))


def test_a_sweep_gives_one_report_with_every_study(whole):
    analysis, blocks = whole
    page = (analysis / "report.html").read_text()
    for study in suite_of("counting").named("all", of_a_run=True):
        assert f'id="{study.name}"' in page
    for name in ("learning", "behavior", "heads", "geometry", "ablation", "sources", "transplant", "dynamics"):
        assert pd.read_csv(analysis / f"{name}_by_run.csv")["run"].nunique() == 4
    links = set(re.findall(r'href="([^"#]+\.(?:csv|jsonl|pdf))"', page))
    assert sum(link.endswith(".pdf") for link in links) == sum(isinstance(block, Chart) for block in blocks) > 12
    assert all((analysis / link).stat().st_size > 20 for link in links)
    # Only a single token, in quotes, may stand in a CSV.
    assert "<Sep>" not in "".join(path.read_text() for path in analysis.glob("*.csv")).replace("'<Sep>'", "")


def test_a_run_named_like_a_formula_is_text_in_every_csv(analysis):
    cells = {path.name: set(chain(*csv.reader(path.read_text().splitlines()))) for path in analysis.glob("*.csv")}
    assert not [name for name, texts in cells.items() if any(text.startswith("=") for text in texts)]
    assert sum(f"'{FORMULA}" in texts for texts in cells.values()) > 20


def test_every_figure_has_named_axes_and_no_legend_over_its_data(whole):
    for chart in (block for block in whole[1] if isinstance(block, Chart)):
        legends = [legend.get_window_extent() for legend in chart.figure.legends]
        for axes in chart.figure.axes:
            if axes.axison and axes.has_data() and axes.get_label() != "<colorbar>":
                assert axes.get_xlabel() and axes.get_ylabel(), chart.name
                assert axes.get_legend() is None and not any(box.overlaps(axes.bbox) for box in legends), chart.name


def test_every_table_of_estimates_says_its_quantity_and_its_n(whole):
    tables = [block for block in whole[1] if isinstance(block, Table)]
    estimates = [table for table in tables if any("interval" in str(column) for column in table.rows)]
    assert len(estimates) > 3
    assert not [table.title for table in estimates if not {"quantity", "n"} <= set(table.rows)]


def test_the_report_opens_with_the_task_an_example_in_each_mode_and_what_was_measured(analysis):
    opening = text_of(analysis).partition('id="in-brief"')[2].partition('id="claims"')[0]
    assert suite_of("counting").spec.about in opening and "figures/attention_by_mode.pdf" in opening
    examples, outputs = map(Store(analysis).read, ("worked_example.jsonl", "behavior_outputs.jsonl"))
    for example in examples[examples["run"].isin(["thinking-seed1", FORMULA])].itertuples():
        own = outputs[(outputs["run"] == example.run) & (outputs["input"] == example.labels["input"])].iloc[0]
        assert "".join(text for text, _ in example.prompt) == own["prompt"]
        assert sum(len(text) for text, is_needle in example.prompt if is_needle) == own["count"]
        assert f"{own['output']} <span" in opening and example.correct == own["correct"]
    accuracy = outputs.query("not run.str.startswith('thinking')")["correct"].mean()
    assert f"right in {accuracy:.0%}" in opening.partition("Non-thinking: how it does the task")[2]


def test_the_viewer_opens_on_the_retrieval_head_at_a_trace_query(analysis):
    dom = rendered_dom(analysis / "report.html").partition("Attention in thinking-seed1")[2]
    top = pd.read_csv(analysis / "heads_by_run.csv").query("measure == 'top_score' and score == 'T_h'")["detail"]
    assert re.search(r'<option selected="">(\w+)', dom)[1] == top.iloc[0]
    assert re.search(r'name="query">Query: (\S+)', dom)[1] == "&lt;Sep&gt;"


def test_accuracy_is_trainings_and_runs_csv_has_it(sweep, analysis):
    runs = Store(analysis).read("runs.csv").set_index("run")
    trained = [read_json(sweep / name / "summary.json")["accuracy"] for name in runs.index]
    outputs = Store(analysis).read("behavior.csv").groupby("run")["correct"].mean()
    assert runs["accuracy"].tolist() == pytest.approx(trained) == outputs[runs.index].tolist()
    assert runs["seed"].tolist() == [1, 2, 2, 1] and not runs.filter(like=".").columns.size


def test_the_last_step_of_dynamics_is_the_study_itself(analysis):
    over_time = pd.read_csv(analysis / "dynamics.csv").query("step == 120 and measure == 'top_score'")
    at_end = pd.read_csv(analysis / "heads_by_run.csv").query("measure == 'top_score'")
    np.testing.assert_allclose(over_time["value"], at_end["value"], atol=1e-6)


def test_every_claim_is_judged_and_shown_seed_by_seed(whole):
    analysis, blocks = whole
    claims, seeds = pd.read_csv(analysis / "claims.csv"), pd.read_csv(analysis / "claims_by_seed.csv")
    studies = suite_of("counting").named("all", of_a_run=True)
    assert list(claims["claim"]) == [claim.text for study in studies for claim in study.claims]
    assert claims["value"].notna().sum() > 5
    shown = pd.concat(
        block.rows for block in blocks if isinstance(block, Table) and block.title.endswith(", seed by seed")
    )
    for seed in (1, 2):
        own = seeds[seeds["seed"] == seed].set_index("claim")["verdict"]
        assert shown[f"seed {seed}"].to_dict() == own[shown.index].to_dict()


def test_an_untrained_model_has_no_effects_and_not_zero_effects(run, capsys):
    analyze(f"run={run}", "step=0", "study.controls=1", "study.windows=[10]")
    page = (run / "analysis/step_0/report.html").read_text()
    assert "never reaches the place of the answer" in page and "at least two checkpoints" in page
    assert capsys.readouterr().err.count("Skipping dynamics: It needs at least two checkpoints.") == 1
    claims = pd.read_csv(run / "analysis/step_0/claims.csv").set_index("claim")
    assert claims.loc["Thinking counts reliably", ["value", "verdict"]].tolist() == [0, "does not hold"]
    causal = [claim.text for name in ("ablation", "sources", "transplant") for claim in STUDIES[name].claims]
    causal = claims[claims.index.isin(causal)]
    assert len(causal) and causal["value"].isna().all() and (causal["verdict"] == "not measured").all()


def test_an_analysis_that_can_measure_nothing_says_why_before_the_work_and_fails(run, monkeypatch, capsys):
    arguments = [f"run={run}", "step=0", "study=dynamics"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("toylab.study.analysis.Analysis.measure", mock.Mock(side_effect=KeyboardInterrupt))
        analyze(*arguments)
    assert "Skipping dynamics: It needs at least two" in capsys.readouterr().err
    for _ in ("measured", "stored"):
        assert "Nothing could be measured. dynamics: It needs at least two" in refusal(*arguments)
    assert "The report is" not in capsys.readouterr().out


def test_a_damaged_checkpoint_is_named_and_passed_over(run):
    folder = RunFolder(run)
    data = folder.checkpoint(60).read_bytes()
    folder.checkpoint(60).write_bytes(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
    analyze(f"run={run}", "study=dynamics", "study.over=[sources]")
    assert set(pd.read_csv(run / "analysis" / "dynamics.csv")["step"]) == {0, 120}
    assert "step_000060.safetensors is damaged" in (run / "analysis" / "report.html").read_text()
    assert "is damaged" in refusal(f"run={run}", "step=60")

    folder.checkpoint(120).write_bytes(data[:100])
    analyze(f"run={run}", "study=learning")
    assert "is analysed at step 0" in (run / "analysis" / "report.html").read_text()


def test_a_run_still_training_is_not_pooled_with_finished_ones(sweep, run):
    RunFolder(run).checkpoint(120).unlink()
    RunFolder(run).update_info(status="running")
    shutil.copytree(sweep / "thinking-seed2", run.parent / "done")
    shutil.copytree(sweep / "nonthinking-seed1", run.parent / "broken", ignore=shutil.ignore_patterns("task.json"))
    analyze(f"run={run.parent}", "study=behavior")
    assert set(pd.read_csv(run.parent / "analysis" / "behavior_summary.csv")["group"]) == {
        "thinking, step=60",
        "thinking, step=120",
    }
    page = (run.parent / "analysis" / "report.html").read_text()
    assert "copy has not finished training" in page and "broken is left out" in page


def test_a_copy_and_a_seed_trained_twice_count_once(sweep, run, capsys):
    shutil.copytree(run, run.with_name("copy of it"))
    RunFolder(shutil.copytree(run, run.with_name("trained again"))).update_info(id="another")
    shutil.copytree(
        sweep / "thinking-seed2", run.with_name("no summary"), ignore=shutil.ignore_patterns("summary.json")
    )
    analyze(f"run={run.parent}", "study=behavior")
    store = Store(run.parent / "analysis")
    assert store.read("behavior_summary.csv").query("measure == 'accuracy'")["runs"].item() == 2
    assert list(store.read("runs.csv")["run"]) == ["copy", "no summary"]
    for told in (text_of(store.folder), capsys.readouterr().err):
        assert "copy of it is a copy of copy" in told and "trained again has the same settings and seed as copy" in told


def test_a_run_in_a_hidden_folder_is_no_seed_and_lost_metrics_are_named(sweep, run, capsys):
    shutil.copytree(sweep / "thinking-seed2", run.parent / ".Trash" / "deleted")
    RunFolder(run).drop_metrics_after(60)
    analyze(f"run={run.parent}", "study=learning")
    assert list(Store(run.parent / "analysis").read("runs.csv")["run"]) == ["copy"]
    for told in (text_of(run.parent / "analysis"), capsys.readouterr().err):
        assert "lost the rows of steps 70 to 120" in told


def test_a_sweep_of_analyses_never_replaces_one_with_the_next(sweep, run):
    other = shutil.copytree(sweep / "thinking-seed2", run.with_name("other"))
    assert "each step would replace" in refusal(f"run={run}", "-m", "step=60,120", f"out={run.parent / 'both'}")
    assert "each run would replace" in refusal(f"run={run},{other}", "-m", f"out={run.parent / 'both'}")
    analyze(f"run={run},{other}", "-m", "study=learning")
    assert [Store(each / "analysis").read("runs.csv")["seed"].item() for each in (run, other)] == [1, 2]


def test_runs_that_finished_at_different_steps_are_seeds_of_one_group(sweep, run):
    shutil.copytree(sweep / "thinking-seed2", run.with_name("slower"))
    folder = RunFolder(run)
    folder.checkpoint(120).unlink()
    analyze(f"run={run.parent}", "study=learning")
    assert pd.read_csv(run.parent / "analysis/runs.csv")["group"].nunique() == 2  # Its end was lost, not earlier.

    folder.drop_metrics_after(60)
    analyze(f"run={run.parent}", "study=dynamics", "study.over=[behavior]")
    curve = pd.read_csv(run.parent / "analysis/dynamics_summary.csv").query("measure == 'accuracy'")
    assert curve[["group", "step", "runs"]].to_numpy().tolist() == [
        ["thinking", 0, 2],
        ["thinking", 60, 2],
        ["thinking", 120, 1],
    ]


def test_a_missing_or_changed_code_file_is_named_in_the_terminal_and_the_report(tmp_path, capsys, forget_registered):
    code, run = tmp_path / "mine.py", tmp_path / "run"
    code.write_text("SCALE = 1")
    train(*SMALL, "train.steps=1", f"code={code}", f"out={run}")
    for arguments, source, is_doubted in [
        ([], "", True),
        ([f"code={code}"], "SCALE = 1", False),
        ([f"code={code}"], "SCALE = 2", True),
    ]:
        user_code.forget()
        code.write_text(source)
        analyze(f"run={run}", "study=learning", *arguments)
        for told in (capsys.readouterr().err, text_of(run / "analysis")):
            assert ("code=FILE.py" in told) == is_doubted


def test_a_window_that_was_edited_in_the_configuration_is_refused(run):
    config = (run / "config.yaml").read_text()
    (run / "config.yaml").write_text(config.replace("window: 10", "window: 12"))
    assert "task.window=12" in refusal(f"run={run}") and not (run / "analysis").exists()


def test_odd_paths_are_ordinary(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(run.parent)
    odd = run.rename(run.with_name("données [1], a=b 数据 (x)")).name
    analyze(f"run={odd}", "study=learning", f"out=~/{odd}")
    assert list(pd.read_csv(tmp_path / odd / "runs.csv")["run"]) == [odd] and not (run.parent / "~").exists()


def test_a_users_own_report_is_refused_before_the_work(run, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    assert "report.html, which it did not write" in refusal(f"run={run}", f"out={tmp_path}")
    assert (tmp_path / "report.html").read_text() == "mine" and not list(tmp_path.glob("*.csv"))


def test_nothing_is_written_into_the_package(run):
    assert "Give a folder for it, as out=DIR" in refusal(f"run={run}", f"out={ROOT / 'toylab' / 'analysis'}")


def test_fresh_inputs_and_an_earlier_step_get_folders_of_their_own(run):
    analyze(f"run={run}", "study=behavior")
    main = {path: path.read_bytes() for path in run.glob("analysis/*.*")}
    analyze(f"run={run}", "study=behavior", "test_on={window:8}")
    analyze(f"run={run}", "study=learning", "step=60")
    assert {path: path.read_bytes() for path in main} == main
    shorter = Store(run / "analysis/test_on-window_8")
    assert set(shorter.read("behavior_summary.csv")["group"]) == {"thinking, test_on.window=8"}
    assert shorter.read("behavior_outputs.jsonl")["prompt"].str.fullmatch(r"(?s).*<Sep>.{8}<Think>").all()
    assert Store(run / "analysis/step_60").read("runs.csv")["seed"].item() == 1
    assert "60 of 120" in text_of(run / "analysis/step_60")
    analyze(f"run={run}", "study=learning", "step=120")
    assert (run / "analysis/learning.csv").exists()


def test_a_report_is_drawn_again_from_its_tables_when_the_run_is_gone(run, tmp_path, monkeypatch):
    analyze(f"run={run}", "study=heads", f"out={tmp_path / 'kept'}")
    before = text_of(tmp_path / "kept")
    shutil.rmtree(run)
    for hidden in tmp_path.glob("kept/.*"):  # As after cp kept/* elsewhere.
        hidden.unlink()
    monkeypatch.setattr(Heads, "title", "Another caption")
    analyze(f"run={tmp_path / 'kept'}")
    assert text_of(tmp_path / "kept") == before.replace("Attention heads", "Another caption") != before
    assert "step cannot apply" in refusal(f"run={tmp_path / 'kept'}", "step=0")


def test_a_model_of_both_modes_is_two_subjects_apart_from_the_others(run):
    train(*SMALL, "mode=both", "seed=1", "train.steps=20", f"out={run.with_name('one for both')}")
    analyze(f"run={run.parent}", "study=learning", "group_by=[]")
    runs = pd.read_csv(run.parent / "analysis/runs.csv").set_index("run")["group"]
    assert runs.to_dict() == {
        "copy": "thinking",
        "one for both/thinking": "thinking, mode=both",
        "one for both/nonthinking": "nonthinking, mode=both",
    }
    curves, logged = (
        pd.read_csv(run.parent / "analysis/learning.csv"),
        RunFolder(run.with_name("one for both")).metrics(),
    )
    for mode in ("thinking", "nonthinking"):
        losses = curves.loc[curves["run"] == f"one for both/{mode}", "validation/loss"]
        assert losses.iloc[-1] == pytest.approx(logged[-1][f"{mode}/validation/loss"])


def test_wandb_gets_the_summary_samples_and_head_maps_in_the_runs_own_id(run, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_RUN_ID", "agents")
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    before, out = sorted(run.rglob("*")), tmp_path / "out"
    try:
        analyze(f"run={run}", "study=behavior", "wandb.mode=offline", f"out={out}")
    finally:
        wandb.teardown()
    assert "wandb failed" not in capsys.readouterr().err and sorted(run.rglob("*")) == before
    records = list(wandb_records(out))
    assert {record.run.run_id for record in records if record.HasField("run")} == {RunFolder(run).info()["id"]}
    summary = {item.key: json.loads(item.value_json) for record in records for item in record.summary.update}
    assert summary["analysis/behavior/accuracy"] == pytest.approx(summary["accuracy"])
    (samples,) = out.glob("wandb/offline-run-*/files/media/table/**/samples*.json")
    outputs = Store(out).read("behavior_outputs.jsonl")[["prompt", "gold", "output", "correct"]]
    assert read_json(samples)["data"] == outputs.head(10).to_numpy().tolist()
    assert len(list(out.glob("wandb/offline-run-*/files/media/images/**/?_h*.png"))) == 3


def test_group_by_compares_any_setting(sweep, tmp_path):
    analyze(f"run={sweep}", "study=behavior", "study.windows=[10]", "group_by=[seed]", f"out={tmp_path}")
    accuracy = pd.read_csv(tmp_path / "behavior_summary.csv").query("measure == 'accuracy'")
    assert len(accuracy) == 4 and (accuracy["runs"] == 1).all() and "thinking, seed=2" in set(accuracy["group"])
    assert set(pd.read_csv(tmp_path / "claims.csv")["variant"]) == {"seed=1", "seed=2"}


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

    analyze(f"run={run}", "study=learning", "step=60", f"out={run / 'analysis'}")
    page = (run / "analysis" / "report.html").read_text()
    assert 'id="behavior"' not in page and "files for behavior, heads come from other checkpoints" in page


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
    RunFolder(run).update_info(trained_with={})
    folder = run.rename(run.with_name("<img src=x onerror=alert(1)> $\\oops$")).parent
    analyze(f"run={folder}", "study=heads", "group_by=experiment")
    page = (folder / "analysis" / "report.html").read_text()
    assert "<img src=x" not in page and "&lt;img src=x" in page
    assert "leaked" not in page and "${oc.env:SECRET}" in page


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run=null", "Give run=DIR"),
        ("out=", "out= is empty"),
        ("run=absent", "no run in absent"),
        ("study=head", "Did you mean heads?"),
        ("study.over=[dynamics]", "Unknown study"),
        ("step=70", "The nearest is step=60"),
        ("group_by=[task.windw]", "Did you mean task.window?"),
        ("plot=[heads/top_scor]", "Did you mean top_score?"),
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
