import csv
import json

import pandas as pd
import pytest

from toylab.errors import UserError
from toylab.study.store import Store

TABLE = pd.DataFrame({"run": ["a"], "value": [-1.5]})
FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(1)", "\t=1", " =1"]
PLAIN = ["'=1+1", "''=1", "'a'", "-3", "'-3", "007", "NA", "a=b"]


def test_text_stays_text_in_a_spreadsheet_and_reads_back_unchanged(tmp_path):
    table = pd.DataFrame({"run": FORMULAS + PLAIN, "=heading": FORMULAS + PLAIN, "value": -1.5})
    Store(tmp_path).write({"table.csv": table})
    with (tmp_path / "table.csv").open(newline="") as file:
        heading, *rows = csv.reader(file)
    assert heading[1] == "'=heading"
    assert [row[1] for row in rows[: len(FORMULAS)]] == [f"'{text}" for text in FORMULAS]
    assert [row[0] for row in rows[-6:]] == PLAIN[2:] and rows[0][2] == "-1.5"
    assert Store(tmp_path).read("table.csv").to_dict("list") == table.to_dict("list")


def test_a_users_file_stops_the_whole_write(tmp_path):
    (tmp_path / "b.csv").write_text("mine")
    with pytest.raises(UserError, match=r"b\.csv, which it did not write"):
        Store(tmp_path).save("study", "1", {"a.csv": TABLE, "b.csv": TABLE}, {})
    assert [path.name for path in tmp_path.iterdir()] == ["b.csv"] and (tmp_path / "b.csv").read_text() == "mine"


def test_only_its_own_files_go_and_an_edited_one_is_kept(tmp_path):
    store = Store(tmp_path)
    store.save("study", "1", dict.fromkeys(["edited.csv", "dropped.csv", "edited_and_dropped.csv"], TABLE), {})
    store.keep("study", ["key"], lambda: {"rows": []})
    mine = ["edited.csv", "edited_and_dropped.csv", "study_summary.csv", "in_progress/notes.txt"]
    for name in mine:
        (tmp_path / name).write_text(name)
    assert not store.has("study", "1")
    store.save("study", "1", {"edited.csv": TABLE}, {})
    store.clear_progress("study", ["a"])
    left = {path.read_text() for path in tmp_path.rglob("[!.]*.*")}
    assert left == {*mine, "run,value\na,-1.5\n"} and len(store.files.set_aside) == 2
    assert store.has("study", "1") and not (tmp_path / "dropped.csv").exists()
    assert len(list(store.in_progress.iterdir())) == 1


@pytest.mark.parametrize("name", ["across_models.csv", "first.csv", "First_summary.csv", "second_summary.csv"])
def test_a_study_cannot_take_a_file_of_another_or_of_the_report(name, tmp_path):
    store = Store(tmp_path)
    store.save("first", "1", {"first.csv": TABLE}, {})
    with pytest.raises(UserError, match="would replace"):
        store.save("second", "1", {name: TABLE.assign(value=0)}, {})
    assert store.has("first", "1") and not store.record("second")
    for studies in (["mastery"], ["first_summary"], ["a", "a_by_run"]):
        with pytest.raises(UserError, match="Rename your study"):
            store.check_free(studies)


def test_two_analyses_share_a_folder_only_for_other_studies_of_the_same_inputs(tmp_path):
    (tmp_path / ".running-0a1b2c3d").write_text(json.dumps({"fingerprint": "of one that died", "studies": ["a"]}))
    with Store(tmp_path).reserved("same", ["a"]):
        for fingerprint, study in (("other", "b"), ("same", "a")):
            with pytest.raises(UserError, match="Another analysis"), Store(tmp_path).reserved(fingerprint, [study]):
                pass
        with Store(tmp_path).reserved("same", ["b"]):
            pass
    with Store(tmp_path).reserved("other", ["a"]):
        pass
    assert not list(tmp_path.glob(".running*"))
