"""Programs that follow the released manual keep working. `released.yaml` has what that manual offers."""

import inspect
import pkgutil
import tomllib

import pandas as pd
import pytest
import yaml
from families import saved
from planted import broad_counter, found
from support import ROOT, lost_since_release

import pretrained_bridge
import toylab
from toylab import user_code
from toylab.jobs.overrides import compose
from toylab.settings import flatten
from toylab.study.study import StudySettings
from toylab.suite import suite_of

RELEASED = yaml.safe_load((ROOT / "tests" / "api" / "released.yaml").read_text(encoding="utf-8"))
STORED = ROOT / "tests" / "stored_runs" / "format_1"
CORRECTED = {
    "train": {"experiment": "fast"},
    "analyze": {"hf.memory_mb": None},
    # The released name holds FP8 weights, which need a kernel from the Hub.
    "analyze hf=ministral3-8b": {"hf.name": "mistralai/Ministral-3-8B-Instruct-2512-BF16"},
}


def test_commands():
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["scripts"]
    assert all(callable(pkgutil.resolve_name(scripts[name])) for name in RELEASED["commands"])
    assert (ROOT / "train.py").is_file() and (ROOT / "analyze.py").is_file()


@pytest.mark.parametrize("line", RELEASED["settings"])
def test_keys_and_the_values_of_presets(line, forget_registered):
    command, *arguments = line.split()
    if "task=hops" in arguments:
        user_code.run_file(ROOT / "examples" / "hops.py")
    composed, released = flatten(compose(command, arguments)), RELEASED["settings"][line] | CORRECTED.get(line, {})
    assert {key: composed.get(key, "missing") for key in released} == released


def broken_calls(released, function):
    """Why a call that fitted the released arguments would now fail, or mean something else."""
    signature = inspect.signature(function)
    now = {name: each for name, each in signature.parameters.items() if name != "self"}
    by_position = [name for name, each in now.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
    kinds = {each.kind for each in now.values()}
    for position, argument in enumerate(released):
        name, _, default = argument.partition("=")
        if name == "*":
            continue
        if name.startswith("*"):
            if (
                inspect.Parameter.VAR_KEYWORD if name.startswith("**") else inspect.Parameter.VAR_POSITIONAL
            ) not in kinds:
                yield f"{name} is gone"
        elif name not in now:
            yield f"{name} is gone"
        elif "*" not in released[:position] and by_position[position : position + 1] != [name]:
            yield f"{name} has moved"
        elif default and repr(now[name].default) != default:
            yield f"{name} has another default"
    known = [argument.partition("=")[0] for argument in released]
    for name, each in now.items():
        if (
            name not in known
            and each.default is each.empty
            and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        ):
            yield f"{name} is new and has no default"


@pytest.mark.parametrize("name", RELEASED["exports"])
def test_exported_names_and_their_arguments(name):
    package, *path = name.split(".")
    thing = pkgutil.resolve_name(f"{package}:{'.'.join(path)}")
    assert path[0] in pkgutil.resolve_name(package).__all__
    if (released := RELEASED["exports"][name]) is not None:
        assert not list(broken_calls(released, thing))


@pytest.mark.parametrize(
    ("function", "broken"),
    [
        (lambda a, b=1, new=0, *, c=2, **more: None, []),
        (lambda a, *, b=1, c=2: None, ["b has moved"]),
        (lambda a, new=0, b=1, c=2: None, ["b has moved"]),
        (lambda a, b=1, *, c=3: None, ["c has another default"]),
        (lambda a, b=1, *, d: None, ["c is gone", "d is new and has no default"]),
    ],
)
def test_a_signature_that_breaks_calls_is_noticed(function, broken):
    assert list(broken_calls(["a", "b=1", "*", "c=2"], function)) == broken


def test_attributes_and_sites(tmp_path):
    run = toylab.load_run("reference/counting/nonthinking")
    example, block = run.task.examples("evaluation")[0], run.model.blocks[0]
    instances = {
        "Run": run,
        "Subject": run.subject,
        "Task": run.task,
        "Example": example,
        "Contrast": run.task.contrasts("selection", 2)[0],
        "Score": run.task.score(example, example.tokens[example.prompt_length :]),
        "Decoding": run.task.decoding,
        "Head": toylab.Head(1, 1),
        "Problem": toylab.Problem(["a"], "b"),
        "Span": toylab.Span,
        "Circuit": toylab.Circuit(),
        "Decoder": run.model,
        "Block": block,
        "Attention": block.attn,
        "ModelSettings": run.model.config,
        "Pretrained": pretrained_bridge.load_pretrained(str(saved(tmp_path))),
    }
    for kind, names in RELEASED["attributes"].items():
        assert not [name for name in names if not hasattr(instances[kind], name)], kind
    assert not set(RELEASED["sites"]) - set(run.subject.sites)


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


def test_columns_and_measures_of_discovery():
    """`found` holds a study to `released_planted.yaml`, and no other test asks it for this one."""
    assert "discovery_edges.csv" in found(broad_counter, "discovery").tables


def test_columns_of_an_analysis(tmp_path, undrawn):
    toylab.analyze(STORED / "counting", ["study.windows=[12]"], study="behavior", out=tmp_path)
    for file, columns in RELEASED["files"].items():
        assert not set(columns) - set(pd.read_csv(tmp_path / file)), file


def test_columns_of_the_functions_results():
    run = toylab.load_run("reference/counting/nonthinking")
    subject, fit, examples = run.subject, run.task.examples("selection")[:20], run.task.examples("evaluation")[:20]
    (pairs,) = run.task.contrasts("selection", 2)
    clean, _, right, wrong = pairs.columns
    traced = toylab.load_run(STORED / "counting")
    results = {
        "evaluate": toylab.evaluate(traced.subject, traced.task, traced.task.examples("evaluation")[:2]),
        "head_scores": toylab.head_scores(subject, examples),
        "probe": toylab.probe(subject, fit, examples, "count", layers=[1]),
        "patch_layers": toylab.patch_layers(subject, *pairs.columns, spans=pairs.spans),
        "patch_heads": toylab.patch_heads(subject, *pairs.columns),
        "patch_paths": toylab.patch_paths(subject, *pairs.columns),
        "attribute_logits": toylab.attribute_logits(subject, clean, right, wrong),
        "logit_lens": toylab.logit_lens(subject, clean, right),
    }
    for name, columns in RELEASED["results"].items():
        assert not set(columns) - set(results[name]), name
