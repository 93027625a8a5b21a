"""Reports on made-up logs and tables, for which the right numbers are plain to see."""

import html
import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest

from toylab.errors import UserError
from toylab.jobs.report import measure_and_report
from toylab.jobs.stored import report_stored
from toylab.report import page
from toylab.studies.behavior import Behavior
from toylab.study.analysis import Analysis, Case
from toylab.study.description import Description
from toylab.study.results import Results, RunFacts, RunLabel
from toylab.study.store import Store
from toylab.study.study import Context
from toylab.suite import suite_of


@pytest.fixture
def figures(monkeypatch):
    """The figures of the reports that a test makes, which are not rendered."""
    drawn = []
    monkeypatch.setattr(page, "_drawn", lambda figure: drawn.append(figure) or (b"", ""))
    monkeypatch.setattr("torch.get_num_threads", lambda: 1)
    return drawn


def log(accuracies, has_summary):
    """Evaluations 100 steps apart, with a row between them. A step has 10 tokens and costs 1,000 flops."""
    for index, accuracy in enumerate(accuracies):
        step = 100 * index
        spent = {"step": step, "tokens": 10 * step, "flops": 1000 * step, "window": 8 * (1 + (index > 1))}
        scores = {f"{name}/{of}": accuracy / 2 for name in ("train", "longer") for of in ("accuracy", "loss")}
        yield spent | scores | {"accuracy": accuracy, "evaluated": 20}
        yield spent | {"step": step + 50, "loss": 1.0, "mastery": 0.5}
        if index == 1 and has_summary:
            yield spent | {"step": 100 + len(accuracies), "mastered": 8}


def swept(folder, monkeypatch, runs, plot=(), without_summary=()):
    monkeypatch.setattr(
        "toylab.study.worked_example.worked_example", lambda *_: {"prompt": [], "gold": "", "labels": {}}
    )

    def context(history):
        return Context(None, suite_of("counting").spec, history=lambda: history)

    cases = [
        Case(
            RunLabel(f"{rate}-{seed}", "thinking", seed, f"optim.lr={rate}"),
            partial(context, list(log(curve, (rate, seed) not in without_summary))),
            {},
            settings={"seed": seed, "optim.lr": rate, "model.layers": 2},
        )
        for (rate, seed), curve in runs.items()
    ]
    suite = suite_of("counting")
    analysis = Analysis(cases, Store(folder), "fingerprint")
    report = measure_and_report(analysis, suite, suite.named("learning", True), "sweep", plot=plot)
    return html.unescape(report.read_text("utf-8"))


RUNS = {(0.01, 1): [0, 0.5, 0.9, 0.8, 1], (0.01, 2): [0, 0.95], (0.1, 1): [0, 0.2, 0.85], (0.1, 2): [0, 0, 0, 1]}


def test_the_cost_of_90_percent_is_that_of_the_first_evaluation_there(tmp_path, monkeypatch, figures):
    text = swept(tmp_path, monkeypatch, RUNS)
    runs = pd.read_csv(tmp_path / "runs.csv")
    assert list(runs)[:5] == ["run", "group", "mode", "seed", "optim.lr"] and "model.layers" not in runs
    np.testing.assert_array_equal(runs["steps_to_90"], [200, 100, np.nan, 300])
    np.testing.assert_array_equal(runs["flops_to_90"], 1000 * runs["steps_to_90"])
    assert "not reached" in text and "at step 300, in 1 of 2 seeds" in text
    assert "<td>104 [102 to 105]</td>" in text and "compute needed to master each window" in text

    axes = figures[0].axes[0]
    means, dots = axes.lines
    assert axes.get_xlabel() == "optim.lr" and axes.get_xscale() == "log" and len(dots.get_ydata()) == 4
    np.testing.assert_array_equal(means.get_xydata(), [[0.01, 150], [0.1, np.nan]])  # No mean of the lucky seeds.


def test_each_run_has_a_curve_to_its_own_end_for_each_set_of_inputs(tmp_path, monkeypatch, figures):
    swept(tmp_path, monkeypatch, RUNS)
    _, progress, outputs, _ = figures
    assert [line.get_xdata()[-1] for line in progress.axes[0].lines] == [400, 100, 200, 300]
    assert progress.axes[1].lines[0].get_xydata().tolist() == [[0, 8], [150, 8], [200, 16], [450, 16]]
    assert [text.get_text() for text in outputs.legends[0].texts] == ["train", "longer"]
    assert outputs.axes[0].lines[0].get_ydata().tolist() == [accuracy / 2 for accuracy in RUNS[0.01, 1]]


def test_a_level_that_was_not_mastered_is_told_from_one_whose_cost_is_lost(tmp_path, monkeypatch, figures):
    text = swept(tmp_path, monkeypatch, RUNS, without_summary=[(0.1, 2)])
    assert (tmp_path / "mastery.csv").read_text().splitlines() == [
        "run,group,mode,seed,window,steps,tokens,flops",
        '0.01-1,"thinking, optim.lr=0.01",thinking,1,8,105,1000,100000.0',
        '0.01-1,"thinking, optim.lr=0.01",thinking,1,16,,,',
        '0.01-2,"thinking, optim.lr=0.01",thinking,2,8,102,1000,100000.0',
        '0.1-1,"thinking, optim.lr=0.1",thinking,1,8,103,1000,100000.0',
        '0.1-1,"thinking, optim.lr=0.1",thinking,1,16,,,',
    ]
    assert "0.1-2: The cost of each level is in summary.json" in text and "<td>1 of 1 runs</td>" in text
    assert [line.get_ydata()[0] for line in figures[-1].axes[0].lines] == [105, 102, 103]


def test_any_measure_can_be_plotted_and_an_absent_one_is_named(tmp_path, monkeypatch, figures, capsys):
    swept(tmp_path, monkeypatch, RUNS, plot=["learning/steps_to_master", "learning/accuracy/77"])
    assert pd.read_csv(tmp_path / "runs.csv")["learning/steps_to_master/8"].tolist() == [105, 102, 103, 104]
    assert figures[0].axes[0].lines[0].get_ydata().tolist() == [103.5, 103.5]
    assert "learning/accuracy/77, which was not measured" in capsys.readouterr().err


def stored_model(folder, name, success, counts=(1, 2, 3), question="count"):
    """Accuracy is that of `count` steps, each of which succeeds with this chance."""
    rows = [{"measure": "accuracy_by_cell", "window": 100, "count": n, "value": success**n} for n in counts]
    rows = pd.DataFrame([*rows, {"measure": "accuracy", "value": success}]).assign(run="thinking", low=0, high=1, n=9)
    store = Store(folder)
    store.save("behavior", folder.name, {"behavior_by_run.csv": rows}, {})
    runs, records = (
        [RunFacts(RunLabel("thinking", "thinking", 0), {"question": question})],
        {"behavior": store.record("behavior")},
    )
    store.files.write({"analysis.json": Description(name, "needles", runs, records, model=name).encoded()})


def test_stored_models_make_one_report_with_their_medians(tmp_path, figures, monkeypatch, capsys):
    monkeypatch.setattr("toylab.studies.behavior.Behavior.show", lambda *_: ())
    for name, success in {"a": 0.5, "b": 0.8, "c": 0.9}.items():
        stored_model(tmp_path / name, name, success, counts=(1, 2, 3, 4) if name == "c" else (1, 2, 3))
    shutil.copytree(tmp_path / "c", tmp_path / "c again")
    for _ in ("first", "beside the joined report"):
        assert report_stored(tmp_path) == tmp_path / "analysis" / "report.html"
    assert "is a copy of" in capsys.readouterr().err
    assert list(pd.read_csv(tmp_path / "analysis/runs.csv")["group"]) == [f"thinking, model={name}" for name in "abc"]
    medians = pd.read_csv(tmp_path / "analysis/across_models.csv")
    assert medians["median"].tolist() == pytest.approx([0.8, 0.64, 0.512]) and set(medians["models"]) == {3}
    assert medians["step success"].tolist() == pytest.approx([0.8, 0.64, 0.512], abs=1e-3)
    assert medians["step success, count held out"].tolist() == pytest.approx([0.8, 0.64, 0.512], abs=1e-3)
    assert medians.loc[0, ["lower_quartile", "upper_quartile"]].tolist() == pytest.approx([0.65, 0.85])
    assert "How well each law predicts the medians" in (tmp_path / "analysis/report.html").read_text()

    (tmp_path / "b" / "behavior_by_run.csv").write_text("edited")
    with pytest.raises(UserError, match="have changed since"):
        report_stored(tmp_path)


def test_a_model_analysed_twice_has_one_vote_and_unlike_questions_are_named(tmp_path, figures, monkeypatch, capsys):
    monkeypatch.setattr("toylab.studies.behavior.Behavior.show", lambda *_: ())
    stored_model(tmp_path / "a", "a", 0.2, counts=(1,))
    stored_model(tmp_path / "b", "b", 0.8, counts=(1,))
    stored_model(tmp_path / "b later", "b", 0.9, counts=(1,), question="sum")
    report_stored(tmp_path)
    assert pd.read_csv(tmp_path / "analysis/across_models.csv")[["median", "models"]].to_numpy().tolist() == [[0.5, 2]]
    told = capsys.readouterr().err
    assert "b later/thinking is of the same model as b/thinking" in told and "same question: count; sum" in told


def test_a_custom_label_called_length_is_no_grid_of_needles():
    rows = pd.DataFrame({"block": 0, "count": 0, "length": [1, 1, 2, 2], "carries": [0, 1, 1, 1], "solution": 7})
    rows = rows.assign(answer="7", correct=[True, True, True, False], exact_trace=pd.NA, error_malformed=False)
    estimates = pd.DataFrame(Behavior().estimate({"behavior.csv": rows})).assign(run="a")
    results = Results([RunLabel("a", "thinking", 1)], estimates, lambda name: pd.DataFrame())
    assert results.select("accuracy_by_label", label="length")["value"].tolist() == [1, 0.5]
    assert "window" not in estimates
    assert results.select("accuracy_by_label", label="carries")["value"].tolist() == pytest.approx([1, 2 / 3])
    _, chart = Behavior().show(results)
    assert [axes.get_xlabel() for axes in chart.figure.axes] == ["length", "carries", "kind"]
    assert "needle" not in chart.reading
