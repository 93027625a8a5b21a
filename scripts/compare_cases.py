"""What `compare.py` measures: each case has jobs, and each job writes tables into a folder.

This one file drives both revisions, so it keeps to the documented commands and exports. Only the planted models and the
tiny transformers model are built by the revision's own tests. Inputs are few, and just enough for a study to measure.

    PYTHONPATH=TREE:TREE/tests python compare_cases.py TREE RESULTS CASE JOB...
"""

import contextlib
import functools
import importlib
import io
import json
import runpy
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import pandas as pd
import yaml

import toylab

Job = Callable[[Path], None]
Options = dict[str, Any]
SMOKE = "experiment=smoke wandb.mode=disabled train.threads=1"
FEW = "study.blocks=5 study.controls=1 study.heads=2 study.pairs=6 study.dynamics_blocks=5"


def tree() -> Path:
    """The checkout of the revision that is being measured."""
    return Path(toylab.__file__).parents[1]


def command(line: str) -> str:
    """Run `train.py` or `analyze.py` in this process, and return what it prints."""
    script, *arguments = line.split()
    with mock.patch.object(sys, "argv", [script, *arguments]), contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(tree() / script), run_name="__main__")
    return printed.getvalue()


def analysis(settings: str, prepare: Callable[[], object], out: Path) -> None:
    prepare()
    last_of_each_key = {setting.partition("=")[0]: setting for setting in settings.split()}
    toylab.analyze(overrides=list(last_of_each_key.values()), out=out)


def studies(settings: str, names: str, prepare: Callable[[], object] = lambda: None, **own: str) -> dict[str, Job]:
    """A job for each named study. A study's `own` settings replace the common ones."""
    return {
        name: partial(analysis, f"{FEW} {settings} study={name} {own.get(name, '')}", prepare)
        for name in [*names.split(), *own]
    }


@functools.cache
def tiny_models() -> None:
    """A random transformers model; and, as `laws` needs some right answers, one that says 1 and then stops."""
    families = importlib.import_module("families")
    families.saved(Path("tiny"))
    model, tokenizer = families.tiny_model("qwen3"), families.tiny_tokenizer()
    for parameter in model.parameters():
        parameter.zero_()
    one = tokenizer.convert_tokens_to_ids("1")
    model.model.norm.weight[:] = 1
    model.model.embed_tokens.weight[:, 0] = model.lm_head.weight[one, 0] = 1
    model.model.embed_tokens.weight[one, 1] = model.lm_head.weight[tokenizer.eos_token_id, 1] = 2
    model.save_pretrained("guesser")
    tokenizer.save_pretrained("guesser")


@functools.cache
def exported_run() -> None:
    toylab.analyze("reference/counting/nonthinking", export="exported")


@functools.cache
def custom_run() -> None:
    for name in ("hops.py", "logit_lens.py"):
        shutil.copy(tree() / "examples" / name, name)
    task = "code=hops.py task=hops task.hops=2 task.symbols=6 task.examples=40"
    command(f"train.py {SMOKE} {task} mode=thinking train.steps=300 train.checkpoints=2 out=hops")


@functools.cache
def swept_runs() -> None:
    sweep = "-m seed=1,2 mode=thinking,nonthinking"
    command(f"train.py {sweep} {SMOKE} train.track=[] train.evaluations=2 train.checkpoints=2 out=sweep")


def found_in(model: str, study: str, options: Options) -> Any:
    """What a study finds in a planted model. The tests keep it for the rest of the process."""
    sys.path.append(str(tree() / "tests" / "studies"))
    models = importlib.import_module("test_planted_boxes" if model.startswith("boxes") else "planted")
    return importlib.import_module("planted").found(getattr(models, model), study, **options)


def planted_tables(model: str, study: str, options: Options, out: Path) -> None:
    found = found_in(model, study, options)
    for name, table in {**found.tables, "estimates.csv": found.estimates}.items():
        if name.endswith(".csv"):
            table.to_csv(out / name, index=False)


def planted_claims(model: str, options: dict[str, Options], out: Path) -> None:
    """The verdicts on all of a model's studies together, as a claim may rest on one of another study."""
    results = {study: found_in(model, study, options[study]).results for study in options}
    support = importlib.import_module("support")
    every_study = support.TRACKING if model.startswith("boxes") else support.STUDIES
    judge = importlib.import_module("proofs").judge_studies
    verdicts = judge(list(every_study.values()), results, next(iter(results.values())).runs)
    verdicts.summary.to_csv(out / "claims.csv", index=False)


def planted_studies(model: str, names: str, **own: Options) -> dict[str, Job]:
    options: dict[str, Options] = {name: {} for name in names.split()} | own
    jobs: dict[str, Job] = {name: partial(planted_tables, model, name, options[name]) for name in options}
    return jobs | {"claims": partial(planted_claims, model, options)}


def training(settings: str, out: Path) -> None:
    """The metrics of a short run, but for its timings, and every weight of its last checkpoint."""
    from safetensors.numpy import load_file

    run = Path(f"{out.name}-run")
    command(f"train.py {SMOKE} {settings} out={run}")
    metrics = pd.read_json(run / "metrics.jsonl", lines=True, precise_float=True)
    metrics[[key for key in metrics if "second" not in key]].to_csv(out / "metrics.csv", index=False)
    weights = load_file(max(run.glob("checkpoints/step_*.safetensors")))
    tensors = [pd.DataFrame({"tensor": name, "value": tensor.ravel()}) for name, tensor in weights.items()]
    pd.concat(tensors).to_csv(out / "weights.csv", index_label="element")


def presets(lines: Callable[[], list[str]], out: Path) -> None:
    """What each command line composes to, a setting to a row."""
    shutil.copy(tree() / "examples" / "hops.py", "hops.py")
    rows = []
    for line in lines():
        composed = yaml.safe_load(command(f"{line} out=unused --cfg job"))
        (flat,) = pd.json_normalize(composed).to_dict("records")
        rows += [{"command": line, "key": key, "value": json.dumps(value)} for key, value in flat.items()]
    pd.DataFrame(rows).to_csv(out / "settings.csv", index=False)


def training_presets() -> list[str]:
    experiments = {
        "task=counting": "standard quick laptop long paper smoke",
        "task=boxes": "standard quick smoke",
        "code=hops.py task=hops": "standard quick smoke",
    }
    return [f"train.py {task} experiment={name}" for task, names in experiments.items() for name in names.split()]


def analysis_presets() -> list[str]:
    models = sorted(path.stem for path in tree().glob("**/conf/hf/*.yaml") if ".venv" not in path.parts)
    return ["analyze.py", "analyze.py task=boxes", *(f"analyze.py hf={model}" for model in models)]


PATHWAY = "restoration steering removal serial"
FEW_STORIES = "test_on={worlds:60,examples:40,trials:5} study.layers=[1,3]"
CASES: dict[str, dict[str, Job]] = {
    "counting": studies(
        "run=reference/counting",
        f"learning heads geometry ablation sources transplant {PATHWAY} discovery probes patching dynamics",
        behavior="study.windows=[48]",
    ),
    "boxes": studies(
        f"run=reference/boxes {FEW_STORIES}",
        "behavior state_probes tag_probes circuit subspace rank_shift erase failures put_shift erase_variants "
        "remove_patching heads ablation sources discovery patching dynamics",
        learning="test_on=null",
        probes="study.labels=[size]",
        erase_along="test_on={worlds:200,examples:200,trials:5} study.layers=[1]",
    ),
    "planted_broad": planted_studies("broad_counter", f"behavior heads geometry ablation sources transplant {PATHWAY}"),
    "planted_targeted": planted_studies("targeted_counter", "behavior heads geometry ablation sources transplant"),
    "planted_last_needle": planted_studies("last_needle_counter", "steering removal"),
    "planted_boxes": planted_studies(
        "boxes_tracker",
        "behavior circuit erase put_shift remove_patching",
        rank_shift={"primed": True},
        subspace={"layers": (2, 4)},
        state_probes={"layers": (2,)},
        tag_probes={"layers": (1,)},
        erase_variants={"layers": (1,)},
        erase_along={"layers": (1,)},
        failures={"layers": (1,)},
    ),
    "hf_needles": studies(
        "hf.name=tiny task=needles mode=[nonthinking,bullet] trace=gold study.layers=[1,2] "
        "task.lengths=[220] task.counts=[1,2,3] task.seeds=4 task.max_tokens=4",
        "behavior heads geometry ablation sources transplant restoration steering serial transfer probes patching",
        tiny_models,
        laws="hf.name=guesser task.lengths=[220,260,300]",
    ),
    "hf_boxes": studies(
        "hf.name=tiny task=boxes task.boxes=3 task.operations=2 task.worlds=40 task.examples=20 task.trials=3 "
        "study.layers=[1]",
        "behavior state_probes tag_probes heads",
        tiny_models,
    ),
    "hf_exported": studies("hf.name=exported task=counting", "heads ablation restoration", exported_run),
    "custom": studies(
        "run=hops code=[hops.py,logit_lens.py]",
        "learning behavior heads ablation sources probes patching discovery dynamics logit_lens",
        custom_run,
    ),
    "sweep": studies(
        "run=sweep",
        "learning geometry dynamics",
        swept_runs,
        behavior="study.windows=[12]",
        heads="plot=[heads/top_score/B_h]",
    ),
    "training": {
        "thinking": partial(training, "mode=thinking"),
        "nonthinking": partial(training, "mode=nonthinking train.track=[]"),
        "both": partial(training, "mode=both train.track=[]"),
        "boxes": partial(training, "task=boxes mode=thinking"),
    },
    "presets": {"train": partial(presets, training_presets), "analyze": partial(presets, analysis_presets)},
}


def run(job: Job, results: Path) -> None:
    """The folder of results appears only once it is whole, so a job that fails or is stopped leaves none."""
    out = Path(results.name + "-tables")
    out.mkdir()
    job(out)
    results.parent.mkdir(parents=True, exist_ok=True)
    whole = Path(tempfile.mkdtemp(dir=results.parent, prefix="."))
    for table in [*out.glob("*.csv"), *out.glob("*.jsonl")]:
        shutil.copy(table, whole)
    if not results.exists():  # Another comparison that shares the cache may have been quicker.
        whole.rename(results)


def main(checkout: str, results: str, case: str, *jobs: str) -> None:
    if tree().resolve() != Path(checkout).resolve():
        sys.exit(f"toylab was imported from {tree()}, and not from {checkout}.")
    # Laying figures out and saving them is most of the time of a small analysis.
    mock.patch("matplotlib.figure.Figure.savefig").start()
    mock.patch("matplotlib.layout_engine.ConstrainedLayoutEngine.execute").start()
    for name in jobs:
        started = time.process_time()
        try:
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                run(CASES[case][name], Path(results, case, name))
        except (Exception, SystemExit):
            traceback.print_exc(limit=-6)
        print(f"  {case}:{name} took {time.process_time() - started:.1f} core-seconds", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
