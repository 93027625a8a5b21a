"""Check that a change leaves every number as it was: measure two revisions alike, and compare their tables.

    python scripts/compare.py main                                 all cases, main against the working tree
    python scripts/compare.py main counting:transplant training    one job of a case, and a whole case
    python scripts/compare.py main '*:heads' --other HEAD          one study in every case, between two commits

A table, column or row that is missing or has changed is a failure. New ones are listed. The order of rows does not
matter. A commit's results are kept in build/compare, or in $TOYLAB_COMPARE_CACHE. `compare_cases.py` has the cases.
"""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from fnmatch import fnmatch
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
from compare_cases import CASES

ROOT = Path(__file__).resolve().parents[1]
CASES_FILE = ROOT / "scripts" / "compare_cases.py"
CACHE = Path(os.environ.get("TOYLAB_COMPARE_CACHE", ROOT / "build" / "compare")).resolve()
LIBRARIES = ("torch", "numpy", "pandas", "scipy", "transformers")
TOLERANCE = 1e-4
"""Two numbers are the same if they are within `TOLERANCE * (1 + |base|)`."""
OUTCOMES = ("value", "low", "high", "n", "runs", "detail", "remark", "verdict")
"""Columns that never say which row it is."""
ROWS_SHOWN = 3
Jobs = dict[str, list[str]]
"""The names of jobs, by case."""


def choose(patterns: list[str]) -> Jobs:
    every = [(case, job) for case in CASES for job in CASES[case]]
    chosen: Jobs = {}
    for pattern in patterns:
        case_pattern, _, job_pattern = pattern.partition(":")
        matches = [
            (case, job) for case, job in every if fnmatch(case, case_pattern) and fnmatch(job, job_pattern or "*")
        ]
        if not matches:
            known = "\n".join(f"  {case}: {' '.join(jobs)}" for case, jobs in CASES.items())
            sys.exit(f"No CASE or CASE:JOB matches {pattern}. There are:\n{known}")
        for case, job in matches:
            if job not in chosen.setdefault(case, []):
                chosen[case].append(job)
    return chosen


def measure(tree: Path, jobs: Jobs, results: Path) -> None:
    """Each case gets a process of its own, so that what one registers does not reach the next."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(tree), str(tree / "tests")]),
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
    }
    for case, names in jobs.items():
        with tempfile.TemporaryDirectory() as scratch:
            subprocess.run([sys.executable, CASES_FILE, tree, results, case, *names], cwd=scratch, env=environment)


def results_of_working_tree(jobs: Jobs) -> Path:
    results = ROOT / "build" / "compare" / "working-tree"
    shutil.rmtree(results, ignore_errors=True)
    print("Measuring the working tree", file=sys.stderr)
    measure(ROOT, jobs, results)
    return results


def results_of_commit(revision: str, jobs: Jobs) -> Path:
    """Measures only what the cache lacks. Results stand for as long as the cases and the libraries do."""
    commit = git("rev-parse", "--verify", f"{revision}^{{commit}}").decode().strip()
    recipe = CASES_FILE.read_text(encoding="utf-8") + " ".join(map(version, LIBRARIES))
    results = CACHE / f"{commit[:12]}-{hashlib.sha256(recipe.encode()).hexdigest()[:8]}"
    lacking = {case: [job for job in names if not (results / case / job).exists()] for case, names in jobs.items()}
    lacking = {case: names for case, names in lacking.items() if names}
    if lacking:
        print(f"Measuring {revision}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as tree:
            subprocess.run(["tar", "-x", "-C", tree], input=git("archive", commit), check=True)
            measure(Path(tree), lacking, results)
    return results


def git(*arguments: str) -> bytes:
    done = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True)
    if done.returncode:
        sys.exit(f"git {' '.join(arguments)} failed: {done.stderr.decode().strip()}")
    return done.stdout


@dataclass
class Differences:
    failures: list[str] = field(default_factory=list)
    additions: list[str] = field(default_factory=list)


def compare_folders(base: Path, other: Path, tolerance: float) -> Differences:
    if not base.exists() or not other.exists():
        return Differences([f"the job failed in the {'other' if base.exists() else 'base'} revision: see above"])
    base_names = {path.name for path in base.iterdir()}
    other_names = {path.name for path in other.iterdir()}
    found = Differences(
        failures=[f"{name}: the table is missing" for name in sorted(base_names - other_names)],
        additions=[f"{name}: a new table" for name in sorted(other_names - base_names)],
    )
    for name in sorted(base_names & other_names):
        if (base / name).read_bytes() != (other / name).read_bytes():
            in_table = compare_tables(read(base / name), read(other / name), tolerance)
            found.failures += [f"{name}: {text}" for text in in_table.failures]
            found.additions += [f"{name}: {text}" for text in in_table.additions]
    return found


def read(path: Path) -> pd.DataFrame:
    if path.suffix == ".jsonl":
        return pd.read_json(path, lines=True, dtype=False, convert_dates=False, precise_float=True)
    return pd.read_csv(path, keep_default_na=False, na_values=[""], low_memory=False)


def compare_tables(base: pd.DataFrame, other: pd.DataFrame, tolerance: float = TOLERANCE) -> Differences:
    found = Differences(
        failures=[f"column {column} is missing" for column in base if column not in other],
        additions=[f"a new column, {column}" for column in other if column not in base],
    )
    columns = sorted((column for column in base if column in other), key=lambda column: column in OUTCOMES)
    if not columns:
        return found
    base, other = with_common_types(base[columns], other[columns])
    keys = key_columns(base, other)
    total = len(base)

    # Rows that are the very same pair off first. The others are paired by their keys.
    base, other = indexed(base, columns), indexed(other, columns)
    base, other = base[~base.index.isin(other.index)], other[~other.index.isin(base.index)]
    base, other = indexed(base, keys), indexed(other, keys)
    missing, added = base[~base.index.isin(other.index)], other[~other.index.isin(base.index)]
    if len(missing):
        found.failures.append(f"{len(missing)} of {total} rows are missing{listed(missing, keys or columns)}")
    if len(added):
        found.additions.append(f"{len(added)} new rows{listed(added, keys or columns)}")

    base = base[base.index.isin(other.index)]
    other = other.loc[base.index]
    for column in columns:
        if change := changed_cells(base, other, column, keys, tolerance):
            found.failures.append(change)
    return found


def with_common_types(base: pd.DataFrame, other: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each column as floats or else as text, so that 1 equals 1.0."""
    both = pd.concat([base, other], ignore_index=True)
    for column in both:
        try:
            both[column] = both[column].astype(float)
        except (ValueError, TypeError):
            both[column] = both[column].fillna("").map(str)
    return both[: len(base)], both[len(base) :]


def key_columns(base: pd.DataFrame, other: pd.DataFrame) -> list[str]:
    """The first columns of text or whole numbers, as many as it takes to tell the rows apart."""
    keys: list[str] = []
    for column in base:
        is_fractional = base[column].dtype == float and (base[column].dropna() % 1 != 0).any()
        if column in OUTCOMES or is_fractional:
            continue
        keys.append(column)
        if not base.duplicated(keys).any() and not other.duplicated(keys).any():
            break
    return keys


def indexed(rows: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """The rows under an index made of their keys. Those that share their keys are numbered in sorted order."""
    rows = rows.sort_values(list(rows.columns), ignore_index=True)
    names = pd.Series([repr(values) for values in rows[keys].to_numpy(dtype=object).tolist()], dtype=str)
    return rows.set_axis(names + names.groupby(names).cumcount().astype(str))


def changed_cells(base: pd.DataFrame, other: pd.DataFrame, column: str, keys: list[str], tolerance: float) -> str:
    """How one column differs between paired rows, with the largest differences first; or nothing."""
    before, after = base[column], other[column]
    if before.dtype == float:
        changed = ~np.isclose(after, before, rtol=tolerance, atol=tolerance, equal_nan=True)
        gaps = (after - before)[changed].abs().fillna(np.inf).sort_values(ascending=False)
        rows, size = gaps.index, f", by up to {gaps.max():.3g}"
    else:
        rows, size = base.index[before != after], ""
    if rows.empty:
        return ""
    remarks = [f": {shown(before[row])} -> {shown(after[row])}" for row in rows[:ROWS_SHOWN]]
    return f"column {column} differs in {len(rows)} rows{size}{listed(base.loc[rows], keys, remarks)}"


def listed(rows: pd.DataFrame, keys: list[str], remarks: list[str] | None = None) -> str:
    lines = []
    for index, (_, row) in enumerate(rows.head(ROWS_SHOWN).iterrows()):
        name = ", ".join(f"{key}={shown(row[key])}" for key in keys if pd.notna(row[key]) and row[key] != "")
        lines.append(f"\n        {name}{remarks[index] if remarks else ''}")
    return "".join(lines)


def shown(cell: float | str) -> str:
    return repr(cell[:200]) if isinstance(cell, str) else f"{cell:.7g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("base", help="the revision whose numbers must stay")
    parser.add_argument("cases", nargs="*", default=["*"], help=f"CASE or CASE:JOB, with * for any: {', '.join(CASES)}")
    parser.add_argument("--other", help="the revision to check; by default, the working tree")
    parser.add_argument("--tolerance", type=float, default=TOLERANCE, help="absolute and relative; %(default)s")
    arguments = parser.parse_intermixed_args()

    jobs = choose(arguments.cases)
    base = results_of_commit(arguments.base, jobs)
    other = results_of_commit(arguments.other, jobs) if arguments.other else results_of_working_tree(jobs)
    every = [(case, job) for case, names in jobs.items() for job in names]
    failed = []
    for case, job in every:
        found = compare_folders(base / case / job, other / case / job, arguments.tolerance)
        for text in found.failures:
            print(f"FAIL {case}:{job} {text}")
        for text in found.additions:
            print(f"new  {case}:{job} {text}")
        if found.failures:
            failed.append(f"{case}:{job}")
    print(f"{len(every) - len(failed)} of {len(every)} jobs keep their numbers, within {arguments.tolerance:g}.")
    if failed:
        sys.exit(f"These do not: {' '.join(failed)}\nTheir tables are in {base} and {other}")


if __name__ == "__main__":
    main()
