"""The kit, as a user has it: a study, a claim and a figure of one's own."""

import ast
import importlib
import json
import re
import shutil
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
from planted import broad_counter
from support import ROOT, letters

import toylab
from toylab.errors import UserError
from toylab.methods.intervals import difference, wilson
from toylab.papers.counting.methods.findings import MARGIN
from toylab.report import page
from toylab.study import Measure, estimates, facets, identify, intervals, outcomes, sweep
from toylab.study.measures import flat_names
from toylab.study.study import StudySettings
from toylab.suite import own_names, suite_of
from toylab.tasks.registry import known_tasks

FEW = {"study.blocks": 5}


class Knockout(toylab.Study):
    """Its claims are true of the reference model in both modes: without its attention, it cannot count."""

    measures: ClassVar = {"accuracy": Measure("accuracy", by="removed")}
    claims = (toylab.Claim("Attention is needed", toylab.Quantity("accuracy", removed="all"), below=0.5, id="needed"),)

    def measure(self, context):
        examples = outcomes.through_answer_query(context.examples("evaluation"))
        every_head = toylab.zero_heads(context.subject.heads, toylab.EVERYWHERE)
        return {"knockout.csv": sweep(context, examples, [({"removed": "none"}, []), ({"removed": "all"}, every_head)])}

    def estimate(self, tables):
        return estimates(tables["knockout.csv"], {"accuracy": "correct"}, intervals.proportion, by="removed")


def needles(subject, task, examples):
    return {"needles": [len(example.spans["needle"]) for example in examples]}


@pytest.fixture(scope="module")
def behaviour(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(page, "_drawn", lambda figure: (b"", ""))
        return toylab.analyze("reference/counting", study="behavior", out=tmp_path_factory.mktemp("kit"), **FEW).parent


@pytest.fixture
def folder(behaviour, tmp_path, undrawn, forget_registered):
    return shutil.copytree(behaviour, tmp_path / "analysis")


def own_verdicts(report, file="claims.csv"):
    rows = pd.read_csv(report.parent / file, keep_default_na=False, na_values={"value": [""]})
    return rows[~rows["claim"].str.contains("hinking")]


def test_a_sweep_labels_its_rows_and_holds_them_against_a_clean_run():
    context = broad_counter()
    examples = outcomes.through_answer_query(context.examples("evaluation"))
    conditions = [({"head": str(head)}, toylab.zero_heads([head], "answer_query")) for head in context.subject.heads]
    rows = sweep(context, examples, conditions, against_clean=lambda rows, clean: {"was": clean["correct"]})
    assert len(rows) == len(conditions) * len(examples) and rows["was"].all() and not rows["correct"].all()
    for labels, edits in conditions:
        (alone,) = outcomes.answers(context, examples, [edits])
        assert rows.loc[rows["head"] == labels["head"], "correct"].tolist() == alone["correct"].tolist()


def test_estimates_are_those_of_each_part():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"block": np.arange(60) % 6, "n": rng.integers(1, 3, 60), "hits": rng.integers(0, 2, 60)})
    found = list(estimates(rows, {"rate": ("hits", "n")}, intervals.pooled_share, by={"size": "n"}, sort=True, of="x"))
    assert [(row["measure"], row["of"], row["size"]) for row in found] == [("rate", "x", 1), ("rate", "x", 2)]
    pairs = rows[rows["n"] == 2]
    assert (found[1]["value"], found[1]["n"]) == (pairs["hits"].mean() / 2, 2 * len(pairs))
    with pytest.raises(UserError, match="Did you mean hits"):
        list(estimates(rows, "hit", intervals.proportion))


def test_flat_names_follow_the_declared_keys_and_not_the_columns():
    rows = pd.DataFrame([{"measure": "m", "layer": 2.0, "place": "the end", "value": 1, "detail": "L2"}])
    assert flat_names(rows, {"m": Measure("", by=["place", "layer"])}) == ["m/the_end/2"]


@pytest.mark.parametrize(
    ("measures", "file", "message"),
    [
        ({"size": "size"}, "mine.csv", r"by count\. Declare it as Measure\(\.\.\., by=\['count'\]\)"),
        ({"sizes": "size"}, "mine.csv", "not among its measures. Did you mean sizes"),
        ({"size": Measure("size", by="count")}, "behavior.csv", "cannot write a table called behavior.csv"),
    ],
)
def test_a_study_keeps_to_what_it_declares(measures, file, message):
    members = {
        "name": "mine",
        "measures": measures,
        "measure": lambda self, context: {file: identify(context.examples("evaluation")).assign(size=1)},
        "estimate": lambda self, tables: estimates(tables[file], "size", intervals.bootstrap_mean, by="count"),
    }
    with pytest.raises(UserError, match=message):
        type("Mine", (toylab.Study,), members)().run(broad_counter())


def test_facets_give_each_group_a_panel_and_refuse_a_key_that_is_not_shown():
    keys = pd.MultiIndex.from_product([["a", "b"], ["x", "y"], [1, 2, 3]], names=["group", "part", "layer"])
    rows = keys.to_frame(index=False).assign(measure="m", value=np.arange(12.0), low=0.0, high=12.0, n=1)
    figure = facets(rows, "m", x="layer", hue="part")
    assert [axes.get_title("left") for axes in figure.axes] == ["a", "b"]
    assert [list(line.get_ydata()) for line in figure.axes[1].lines] == [[6, 7, 8], [9, 10, 11]]
    with pytest.raises(UserError, match="also differ in part"):
        facets(rows, "m", x="layer")


@pytest.mark.parametrize("task", ["counting", "boxes", "needles"])
def test_each_file_of_a_paper_is_a_study_and_each_claim_has_an_id(task):
    spec = known_tasks()[task]
    same_paper = [name for name, other in known_tasks().items() if other.studies == spec.studies]
    assert set(own_names(spec)) <= {name for each in same_paper for name in suite_of(each).studies}
    assert all(claim.id and claim.paper for study in suite_of(task).studies.values() for claim in study.claims)


def test_a_study_may_have_no_keys_at_all():
    class Lengths(toylab.Study):
        name = "lengths"
        measures: ClassVar = {"tokens": "tokens in a prompt"}

        def measure(self, context):
            return {"lengths.csv": pd.DataFrame({"block": [1, 2], "tokens": [3, 5]})}

        def estimate(self, tables):
            return estimates(tables["lengths.csv"], "tokens", intervals.bootstrap_mean)

    _, found = Lengths().run(broad_counter())
    assert list(found["value"]) == [4]


def test_a_papers_file_whose_study_lacks_its_name_is_refused(tmp_path, monkeypatch):
    (tmp_path / "nameless_studies").mkdir()
    (tmp_path / "nameless_studies" / "last_layer.py").write_text("import toylab\nclass LastLayer(toylab.Study): ...")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(known_tasks()["counting"], "studies", "nameless_studies")
    with pytest.raises(UserError, match="name = 'last_layer'"):
        suite_of("counting").as_declared()


def test_a_number_in_a_quantity_is_described_with_its_key():
    measures = {"restored": Measure("share", by=["place", "layer"])}
    for quantity in (toylab.Quantity("mine/restored/needle/3"), toylab.Quantity("restored", place="needle", layer=3)):
        assert quantity.describe(measures) == "share (needle, layer=3)"


def test_the_papers_import_only_names_that_are_exported():
    for file in (ROOT / "toylab" / "papers").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and re.match(r"toylab(?!\.papers)", node.module):
                module = importlib.import_module(node.module)
                public = getattr(module, "__all__", [name for name in vars(module) if not name.startswith("_")])
                assert {alias.name for alias in node.names} <= set(public), (file, node.module)


def test_a_claim_of_ones_own_is_judged_in_each_mode_from_the_stored_tables(folder):
    toylab.register(toylab.Claim("It is mostly right", measure="behavior/accuracy", above=0.9))
    toylab.register(toylab.Claim("One is hard", "behavior/accuracy_by_count/1", below=0.5, mode="nonthinking"))
    toylab.register(toylab.Claim("Which?", "behavior/accuracy_by_count", above=0.5, mode="thinking"))
    toylab.register(toylab.Claim("Both", "behavior/accuracy", minus="heads/picks", above=0, mode="thinking"))
    report = toylab.analyze(folder)
    rows = own_verdicts(report)
    outputs = pd.read_csv(folder / "behavior.csv")
    assert rows[["variant", "claim", "verdict"]].to_numpy().tolist() == [
        ["thinking", "It is mostly right", "holds"],
        ["nonthinking", "It is mostly right", "holds"],
        ["", "One is hard", "does not hold"],
        ["", "Which?", "not measured"],
        ["", "Both", "not measured"],
    ]
    assert rows["value"][:2].tolist() == pytest.approx(outputs.groupby("run", sort=False)["correct"].mean().tolist())
    assert "behavior/accuracy_by_count/1" in rows["remark"].iloc[3] and rows["remark"].iloc[4] == "run study=heads"
    assert own_verdicts(report, "claims_by_seed.csv")["run"].tolist()[:2] == ["thinking", "nonthinking"]
    assert "Your claims" in report.read_text("utf-8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"measure": "behavior/acuracy"}, "behavior has no measure acuracy. Did you mean accuracy"),
        ({"measure": "behaviour/accuracy"}, "Did you mean behavior"),
        ({"measure": "accuracy"}, "must say whose measure"),
        ({"measure": "behavior/accuracy/3"}, "has no keys"),
        ({"measure": toylab.Quantity("behavior/accuracy_by_count", cuont=3)}, "is told apart by count"),
        ({"measure": "behavior/accuracy", "minus": "haeds/picks"}, "Did you mean heads"),
        ({"measure": "behavior/accuracy", "needs": ["nothing"]}, "needs 'nothing', which is no claim"),
        ({"measure": "behavior/accuracy", "id": "me", "needs": ["me"]}, "needs itself"),
        ({"measure": "behavior/accuracy", "mode": "think"}, "Did you mean thinking"),
        ({"measure": "behavior/accuracy", "below": 1}, "needs one bound"),
    ],
)
def test_a_claim_that_cannot_be_judged_is_refused(folder, options, message):
    with pytest.raises(UserError, match=message):
        toylab.register(toylab.Claim("Mine", above=0.5, **options))
        toylab.analyze(folder)


def test_a_study_with_a_claim_and_claims_on_a_function(tmp_path, undrawn, forget_registered):
    toylab.register(toylab.Claim("Many needles", "needles_seen/needles", above=4, needs=["needed"]))
    toylab.register(Knockout)
    needles.__name__ = "needles_seen"
    toylab.register(needles)
    options = {"study": ["knockout", "needles_seen"], "out": tmp_path, **FEW}
    report = toylab.analyze("reference/counting/thinking", **options)
    rows = own_verdicts(report).set_index("claim")
    assert rows["verdict"].to_dict() == {"Attention is needed": "holds", "Many needles": "holds"}
    assert rows.loc["Many needles", "value"] == 5.5  # Each block has one input of each count from 1 to 10.
    assert (tmp_path / "figures" / "knockout_accuracy.pdf").exists()

    line = toylab.plot_measure(report, "needles_seen/needles", x="count").axes[0].lines[0]
    assert list(line.get_ydata()) == list(line.get_xdata()) == list(range(1, 11))

    toylab.register(toylab.Claim("Many needles", "needles_seen/nedles", above=4))
    with pytest.raises(UserError, match="Did you mean needles"):
        toylab.analyze(tmp_path)


def test_a_measure_against_a_label_is_estimated_on_that_labels_rows(behaviour):
    figure = toylab.plot_measure(behaviour, "behavior/accuracy", "count", chance=lambda count: 1 / count)
    thinking, nonthinking, chance = (line for line in figure.axes[0].lines if not line.get_label().startswith("_"))
    shares = pd.read_csv(behaviour / "behavior.csv").groupby(["run", "count"])["correct"].mean()
    assert list(thinking.get_ydata()) == pytest.approx(list(shares["thinking"]))
    assert list(nonthinking.get_ydata()) == pytest.approx(list(shares["nonthinking"]))
    assert chance.get_ydata()[3] == 0.25
    (trained,) = figure.axes[0].patches
    assert (trained.get_x(), trained.get_width()) == (1, 9)
    assert [text.get_text() for text in figure.legends[0].texts] == ["Thinking", "Non-thinking", "chance", "trained"]


def seeds_of(tmp_path, accuracies):
    """An analysis of made-up runs, with an accuracy for each width and seed."""
    from toylab.study.description import Description
    from toylab.study.results import RunFacts, RunLabel
    from toylab.study.store import Store

    runs, rows = [], []
    for (width, rate, seed), value in accuracies.items():
        label = RunLabel(f"{width}-{rate}-{seed}", "thinking", seed, f"model.width={width}, optim.lr={rate}")
        runs.append(RunFacts(label, {}, {"model.width": width, "optim.lr": rate, "seed": seed}))
        rows.append({"run": label.name, "measure": "accuracy", "value": value, "low": value, "high": value, "n": 9})
    store = Store(tmp_path)
    store.save("behavior", "", {"behavior_by_run.csv": pd.DataFrame(rows)}, {})
    description = Description("", "a task whose code is gone", runs, {"behavior": store.record("behavior")})
    (tmp_path / "analysis.json").write_bytes(description.encoded())
    return tmp_path


def test_a_measure_against_a_setting_has_its_seeds_and_no_mean_of_the_survivors(tmp_path):
    accuracies = {(32, 1, 0): 0.2, (32, 1, 1): 0.4, (64, 1, 0): 0.9, (64, 1, 1): np.nan, (32, 2, 0): 0.7}
    folder = seeds_of(tmp_path, accuracies)
    figure = toylab.plot_measure(folder, "behavior/accuracy", "model.width", names={"lr=2": "fast"})
    assert [text.get_text() for text in figure.legends[0].texts] == ["lr=1", "fast"]
    slow, fast, dots = figure.axes[0].lines
    np.testing.assert_allclose(slow.get_xydata(), [[32, 0.3], [64, np.nan]])
    np.testing.assert_allclose(fast.get_xydata(), [[32, 0.7]])
    np.testing.assert_allclose(dots.get_ydata(), [0.2, 0.4, 0.9, np.nan])
    with pytest.raises(UserError, match="would count as two seeds"):
        toylab.plot_measure([folder, folder], "behavior/accuracy", "model.width")


@pytest.mark.parametrize(
    ("measure", "x", "message"),
    [
        ("heads/picks", "count", "Unknown study with estimates"),
        ("behavior/acuracy", "count", "Did you mean accuracy"),
        ("behavior/accuracy", "cuont", "Did you mean count"),
        ("behavior/accuracy", "window", "cannot be split by window"),
        ("behavior/accuracy", "input", "an axis takes"),
        ("behavior/error", "count", "also differ in kind"),
        ("behavior/accuracy_by_count/99", "count", "accuracy_by_count/1"),
    ],
)
def test_a_figure_that_would_mislead_is_refused(behaviour, measure, x, message, monkeypatch):
    monkeypatch.setattr("toylab.plotting.MOST_VALUES", 20)
    with pytest.raises(UserError, match=message):
        toylab.plot_measure(behaviour, measure, x)


def test_a_report_is_drawn_again_only_where_it_has_changed(folder, monkeypatch):
    drawn = []
    monkeypatch.setattr(page, "_drawn", lambda figure: drawn.append(figure) or (b"", ""))
    before = toylab.analyze(folder).read_bytes()
    assert not drawn

    (folder / "figures" / "behavior.pdf").unlink()
    assert toylab.analyze(folder).read_bytes() == before and len(drawn) == 1

    description = json.loads((folder / "analysis.json").read_bytes())
    description["runs"][0]["label"]["variant"] = "renamed"
    (folder / "analysis.json").write_text(json.dumps(description))
    toylab.analyze(folder)
    assert len(drawn) == 2

    monkeypatch.setattr("toylab.jobs.provenance.source_hash", lambda: "edited")
    toylab.analyze(folder)
    assert len(drawn) == 3


def test_precision_adds_inputs_after_the_stored_ones(tmp_path):
    small = ["experiment=smoke", "task.evaluation_blocks=2", "train.steps=1"]
    run = toylab.train(small, tmp_path / "run")
    stored = run.task.examples("evaluation")
    larger = run.context(StudySettings(precision=0.1)).task
    assert len(stored) < 97 <= len(larger.examples("evaluation")) < 97 + len(stored)
    assert larger.examples("evaluation")[: len(stored)] == stored
    assert larger.examples("selection") == run.task.examples("selection")
    assert run.context(StudySettings(precision=0.5)).task is run.task


def test_the_papers_preset_gets_the_inputs_that_its_claims_need(tmp_path):
    corpus = tmp_path / "corpus.txt"
    corpus.write_text(letters())
    small = ["model=smoke", "task.window=24", "task.max_count=3", "task.pool_size=5", "train.steps=1", "train.track=[]"]
    run = toylab.train(["experiment=paper", f"corpus.path={corpus}", "train.lm_steps=0", *small], tmp_path / "run")
    inputs = len(run.context(StudySettings()).task.examples("evaluation"))
    half = wilson(np.arange(inputs) % 2)
    assert difference(half, half).high < MARGIN
    assert run.context(StudySettings(precision=0.5)).task is run.task

    corpus.unlink()
    context = toylab.load_run(tmp_path / "run").context(StudySettings())
    assert len(context.task.examples("evaluation")) == 30 and "Cannot read the corpus" in context.notes[0]
