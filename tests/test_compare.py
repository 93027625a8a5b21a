"""What `scripts/compare.py` takes for a difference between two revisions, and what it lets pass."""

import importlib

import numpy as np
import pandas as pd
import pytest
from support import ROOT

ESTIMATES = pd.DataFrame(
    {
        "measure": ["accuracy", "score", "score", "score"],
        "value": [1.0, 0.25, 0.5, np.nan],
        "n": [50, 10, 10, 0],
        "layer": [np.nan, 1, 2, 3],
        "detail": ["", "L1H2", "L2H1", ""],
    }
)


@pytest.fixture
def compared(monkeypatch, tmp_path):
    """The differences between two folders of tables."""
    monkeypatch.syspath_prepend(ROOT / "scripts")
    script = importlib.import_module("compare")

    def compare(other, base=ESTIMATES, name="heads.csv"):
        for folder, file, table in (("base", "heads.csv", base), ("other", name, other)):
            (tmp_path / folder).mkdir()
            table.to_csv(tmp_path / folder / file, index=False)
        return script.compare_folders(tmp_path / "base", tmp_path / "other", script.TOLERANCE)

    return compare


def with_cell(row, column, value):
    changed = ESTIMATES.copy()
    changed.loc[row, column] = value
    return changed


def test_order_types_and_rounding_do_not_matter(compared):
    found = compared(ESTIMATES.assign(value=ESTIMATES["value"] + 1e-6).astype({"n": float}).iloc[::-1, ::-1])
    assert not found.failures and not found.additions


def test_new_rows_and_columns_are_listed_and_pass(compared):
    more = pd.concat([ESTIMATES[1:2].assign(value=0.1, layer=0), ESTIMATES]).assign(chance=0.1)
    found = compared(more.assign(value=more["value"] + 1e-6))
    assert not found.failures
    assert found.additions[0] == "heads.csv: a new column, chance" and "layer=0" in found.additions[1]


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (with_cell(2, "value", 0.501), ["value differs in 1 rows, by up to 0.001", "layer=2: 0.5 -> 0.501"]),
        (with_cell(2, "value", np.nan), ["layer=2: 0.5 -> nan"]),
        (with_cell(3, "value", 0), ["layer=3: nan -> 0"]),
        (with_cell(0, "n", 51), ["column n", "50 -> 51"]),
        (with_cell(1, "detail", "L1H3"), ["'L1H2' -> 'L1H3'"]),
        (ESTIMATES.assign(value=[1.0, 0.5, 0.25, np.nan]), ["value differs in 2 rows"]),
        (ESTIMATES.drop(index=1), ["1 of 4 rows are missing", "layer=1"]),
        (ESTIMATES[:0], ["4 of 4 rows are missing"]),
        (ESTIMATES.drop(columns="n"), ["column n is missing"]),
    ],
)
def test_a_change_fails_and_is_located(compared, other, words):
    (failure,) = compared(other).failures
    assert all(word in failure for word in words), failure


def test_one_of_two_equal_rows_is_missed(compared):
    (failure,) = compared(ESTIMATES, base=pd.concat([ESTIMATES, ESTIMATES[:1]])).failures
    assert "1 of 5 rows are missing" in failure


def test_a_renamed_table_is_missing(compared):
    found = compared(ESTIMATES, name="scores.csv")
    assert found.failures == ["heads.csv: the table is missing"] and found.additions == ["scores.csv: a new table"]
