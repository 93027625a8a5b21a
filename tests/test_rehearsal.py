"""Every command for a pretrained model that the manual gives, run to its report on `narrow_models`.

`make rehearse` runs them all, and the usual tests one. A command runs as it is written, in a folder where each model's
name on the Hub leads to its stand-in. These things are changed:

1. The sample is small and the passages are short: see `shrunk`. Gemma's command is run again, for three
   studies, on passages that exceed its window.
2. A random model gets nothing right, and most studies would stop at that. So each pass is run, but a prompter
   chooses the tokens: the right ones, or for a ninth of the inputs none. It also favours the right first token.
3. A sweep runs in this process and not on Slurm, and `hf.url` names the tests' own server.
"""

import json
import os
import re
import shlex
from dataclasses import replace
from pathlib import Path
from random import Random

import narrow_models
import pandas as pd
import pytest
from bridge.test_server import server  # noqa: F401  A fixture.
from support import ROOT, analyze

from toylab.jobs.overrides import compose
from toylab.papers.boxes.task.wording import NOUNS
from toylab.papers.counting.needles.haystack import Haystack
from toylab.subject import Subject
from toylab.subject.generation import Writer

PAGES = [
    *(ROOT / name for name in ("README.md", "Makefile", "conf/analyze.yaml")),
    *sorted([*ROOT.glob("docs/*.md"), *ROOT.glob("docs/tutorials/*.md"), *ROOT.glob("toylab/papers/*/README.md")]),
]
IS_WHOLE = bool(os.environ.get("TOYLAB_REHEARSE"))
ALWAYS = "hf.name=Qwen/Qwen3-8B task=needles mode=thinking trace=gold study=heads"
SHORT, OVER_A_WINDOW = 72, 520
"""Lengths of passages, in tokens."""
CONTINUED = 6
"""For how many tokens the prompter goes on with an output that has begun."""
NAMES_A_MODEL = re.compile(r"(?<![\w.])hf(\.name)?=\S")
CANNOT_APPLY = ("It is a test of counting with no trace", "task.lengths")
"""Why a study, or a part of one, is rightly left out: it is for the other mode, or for several lengths."""


def commands_in(text):
    """Each line of code, or span of it, that names a model and more. Shell variables are filled in."""
    text = re.sub(r"\$\(\w+\)", "", re.sub(r"\\\n\s*", "", text))
    for name, value in re.findall(r'^(\w+)="(.*)"$', text, re.MULTILINE):
        filled = re.search(rf'^{name}="(.*)"\n', text, re.MULTILINE)
        text = text.replace(filled[0], "").replace(f"${name}", filled[1] if "$" in value else value)
    for line in text.splitlines():
        for code in re.findall("`(.+?)`", line) or [line]:
            words = re.split(r"analyze\.py|toylab-analyze", code)[-1].strip()
            words = re.split(r"\s+#|\s{3}", words)[0]  # A comment may follow.
            if NAMES_A_MODEL.search(words) and len(words.split()) > 1:
                yield " ".join(words.split())


COMMANDS = list(dict.fromkeys(command for page in PAGES for command in commands_in(page.read_text(encoding="utf-8"))))
REHEARSALS = [
    *((command, SHORT) for command in COMMANDS),
    *((f"{command} study=[behavior,heads,removal]", OVER_A_WINDOW) for command in COMMANDS if "hf=gemma4" in command),
]


def models_of(arguments):
    (given,) = [argument for argument in arguments if NAMES_A_MODEL.match(argument)]
    key, _, values = given.partition("=")
    return [compose("analyze", [f"{key}={value}"])["hf"]["name"] for value in values.strip("[]").split(",")]


def shrunk(arguments, shortest):
    """The settings that are put after a command's own, and so replace them."""
    given = dict(argument.split("=", 1) for argument in arguments if "=" in argument)
    name = models_of(arguments)[0]
    settings = ["study.controls=1", "study.heads=2"]
    if name in narrow_models.IN_BFLOAT16:
        settings.append("hf.dtype=bfloat16")

    task = given.get("task", "needles")
    if given.get("mode") != "[nonthinking,thinking,bullet]":  # Only the paper's main command sweeps every layer.
        last = narrow_models.SHAPES[name]["num_hidden_layers"]
        settings.append(f"study.layers=[{last // 2},{last}]")
    if task == "needles":
        lengths = [shortest + 10 * index for index, _ in enumerate(given.get("task.lengths", "").split(","))]
        sample = ["task.counts=[2,3,4]", "task.seeds=3", "task.selection_seeds=2"]
        if given.get("study") == "variables":  # A pair needs two passages with different records.
            sample = ["task.counts=[3]", "task.seeds=11", "task.selection_seeds=8", "study.pairs=2"]
        return [*settings, *sample, f"task.lengths={lengths}".replace(" ", "")]
    if task == "boxes":
        world = ["task.boxes=3", "task.objects=10", "task.operations=2"]
        return [*settings, *world, "task.worlds=30", "task.examples=24", "task.trials=5"]
    return [*settings, "task.examples=10"] if task == "swaps" else settings


def write_inputs():
    """The files that commands name."""
    Path("DIR").mkdir()
    Path("DIR/essay.txt").write_text(Haystack(None).text(0, 50_000))
    pairs = [Random(seed).sample(NOUNS, 2) for seed in range(20)]
    stories = [
        f"The {a} is in Box 0, the {b} is in Box 1. Remove the {b} from Box 1. Box 0 contains the {a}."
        for a, b in pairs
    ]
    Path("stories.jsonl").write_text("\n".join(json.dumps({"sentence": story}) for story in stories))
    prompts = [{"prompt": f"The {a} and the {b}. Not the {b} but the", "answer": a, "needles": a} for a, b in pairs]
    pd.DataFrame(prompts).to_csv("names.csv", index=False)


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    return tmp_path_factory.mktemp("hub")


@pytest.fixture
def prompter(monkeypatch):
    write, run_each = Writer.write, Subject.run_each

    def prompted_write(writer, *arguments):
        stop = min(writer.decoding.stop)

        def right_token(example, output):
            right = example.cut_off[:CONTINUED] if example.output else example.cut_off
            if example.labels.get("input", 1) % 9 == 0 and not example.output:
                right = ()
            return right[len(output)] if len(output) < len(right) else stop

        writer.decoding = replace(writer.decoding, force=writer.decoding.force or right_token)
        return write(writer, *arguments)

    def prompted_run_each(subject, examples, reads, conditions):
        readings = run_each(subject, examples, reads, conditions)
        for name in (name for name, read in reads.items() if read.site == "logits"):
            for index, example in enumerate(examples):
                readings[name][:, index, -1, example.cut_off[:1]] += 10
        return readings

    monkeypatch.setattr(Writer, "write", prompted_write)
    monkeypatch.setattr(Subject, "run_each", prompted_run_each)


def test_commands_are_found_however_they_are_written():
    page = (
        'A="hf=a x=1"\nB="$A y=2"\npython analyze.py $B z=3    # why\n\t$(BIN)/python analyze.py hf=b \\\n\t\tw=4\n'
        "| Row | `hf.name=c 'v=[5]'` |\nThe preset `hf=d` alone, or `run=e study=f`, is no such command.\n"
    )
    assert list(commands_in(page)) == ["hf=a x=1 y=2 z=3", "hf=b w=4", "hf.name=c 'v=[5]'"]


def test_every_command_has_its_stand_ins():
    presets = {word for command in COMMANDS for word in shlex.split(command) if NAMES_A_MODEL.match(word)}
    assert {name for preset in presets for name in models_of([preset])} <= narrow_models.SHAPES.keys()
    assert ALWAYS in COMMANDS


@pytest.mark.parametrize(("command", "length"), REHEARSALS if IS_WHOLE else [(ALWAYS, SHORT)], ids=str)
def test_a_command_reaches_its_report(command, length, hub, prompter, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    write_inputs()
    arguments = [word for word in shlex.split(command) if not word.startswith(("hydra/launcher", "hydra.launcher"))]
    for name in {*models_of(arguments), "Qwen/Qwen3-8B"}:  # Its tokenizer measures other models' passages.
        if not (hub / name).exists():
            narrow_models.save(name, hub / name)
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(hub / name)
    arguments += shrunk(arguments, length)
    if "hf.url=" in command:
        arguments += [f"hf.url={request.getfixturevalue('server').url}", "hf.served_name=served"]
    if "out=DIR" in arguments:
        arguments.append("out=analysis")
    if not IS_WHOLE:
        request.getfixturevalue("undrawn")

    analyze(*arguments)

    if "dry_run=true" in arguments:
        (plan,) = map(pd.read_csv, tmp_path.rglob("plan.csv"))
        assert not plan["note"].str.contains("raised").any()
        return
    reports = [json.loads(path.with_name("analysis.json").read_text()) for path in tmp_path.rglob("report.html")]
    notes = {note for report in reports for record in report["records"].values() for note in record["notes"]}
    left_out = [note for note in notes if "not measured" in note.lower()]
    assert reports and not [note for note in left_out if not any(reason in note for reason in CANNOT_APPLY)]
