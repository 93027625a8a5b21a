"""Programs that were written against version 0.1.0 keep working. `released.yaml` has what that version offers."""

import inspect
import pkgutil
import tomllib

import pandas as pd
import pytest
import yaml
from support import ROOT, lost_since_release

import toylab
from toylab.jobs.code import load_code
from toylab.jobs.overrides import compose
from toylab.settings import flatten
from toylab.study.study import StudySettings
from toylab.suite import suite_of

RELEASED = yaml.safe_load((ROOT / "tests" / "api" / "released.yaml").read_text(encoding="utf-8"))
STORED = ROOT / "tests" / "stored_runs" / "format_1"
# The released name holds FP8 weights, which need a kernel from the Hub.
CORRECTED = {"analyze hf=ministral3-8b": {"hf.name": "mistralai/Ministral-3-8B-Instruct-2512-BF16"}}


def test_commands():
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["scripts"]
    assert all(callable(pkgutil.resolve_name(scripts[name])) for name in RELEASED["commands"])
    assert (ROOT / "train.py").is_file() and (ROOT / "analyze.py").is_file()


@pytest.mark.parametrize("line", RELEASED["settings"])
def test_keys_and_the_values_of_presets(line, forget_registered):
    command, *arguments = line.split()
    if "task=hops" in arguments:
        load_code([f"code='{ROOT / 'examples' / 'hops.py'}'"])
    composed, released = flatten(compose(command, arguments)), RELEASED["settings"][line] | CORRECTED.get(line, {})
    assert {key: composed.get(key, "missing") for key in released} == released


@pytest.mark.parametrize("name", RELEASED["exports"])
def test_exported_names_and_their_arguments(name):
    package, *path = name.split(".")
    thing = pkgutil.resolve_name(f"{package}:{'.'.join(path)}")
    if (released := RELEASED["exports"][name]) is None:
        return
    now = [each for each in inspect.signature(thing).parameters.values() if each.name != "self"]
    for position, argument in enumerate(released):
        keyword, _, default = argument.partition("=")
        (parameter,) = (each for each in now if each.name == keyword)
        assert parameter.kind is parameter.KEYWORD_ONLY or now.index(parameter) == position
        assert not default or repr(parameter.default) == default
    added = [each for each in now if each.name not in [argument.partition("=")[0] for argument in released]]
    assert all(each.default is not each.empty for each in added)


@pytest.mark.parametrize("task", RELEASED["studies"])
def test_names_of_studies_and_claims(task):
    studies = suite_of(task).studies
    assert not set(RELEASED["studies"][task]) - set(studies)
    assert not set(RELEASED["claims"].get(task, ())) - {
        claim.text for each in studies.values() for claim in each.claims
    }


@pytest.mark.parametrize("task", RELEASED["tables"])
def test_columns_and_measures_of_each_study(task):
    """Of the studies that the stored runs are good enough for. `planted.Found` checks the others."""
    context = toylab.load_run(STORED / task).context(StudySettings(blocks=5, layers=(1,)))
    for name, released in RELEASED["tables"][task].items():
        assert not lost_since_release(released, *suite_of(task).studies[name].run(context)), name


def test_columns_of_an_analysis_and_of_the_functions_results(tmp_path, undrawn):
    toylab.analyze(STORED / "counting", ["study.windows=[12]"], study="behavior", out=tmp_path)
    for file, columns in RELEASED["files"].items():
        assert not set(columns) - set(pd.read_csv(tmp_path / file)), file
    run = toylab.load_run(STORED / "counting")
    examples = run.task.examples("evaluation")[:2]
    assert not set(RELEASED["results"]["evaluate"]) - set(toylab.evaluate(run.subject, run.task, examples))
    assert not set(RELEASED["results"]["head_scores"]) - set(toylab.head_scores(run.subject, examples))
