"""Prompts from a user's file: reading it, its tokens, its splits, its pairs, and the studies on it."""

import json
from itertools import permutations

import pandas as pd
import pytest
import torch
import transformers
from families import saved, tiny_tokenizer

import toylab
from pretrained_bridge.models import audience_of
from pretrained_bridge.settings import HfSettings
from pretrained_bridge.tokenizer import PretrainedChatTokenizer
from toylab.settings import parse_settings
from toylab.tasks import SPLITS, NotMeasurable, continuation
from toylab.tasks.prompts.file import PromptsSettings
from toylab.tasks.prompts.task import PromptsTask

ROWS = [
    {
        "prompt": f"When {a} met {b}, then {b} gave it to",
        "answer": a,
        "corrupted": f"When {b} met {a}, then {a} gave it to",
        "wrong": b,
        "needles": a,
        "spans": {"subject": b},
        "labels": {"order": "up" if a < b else "down", "size": ord(a) % 3},
    }
    for a, b in permutations("QXZJVK", 2)
]


@pytest.fixture
def posed(tmp_path):
    def pose(text, suffix=".csv", chat=False, kind="bytes", **settings):
        path = tmp_path / f"prompts{suffix}"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        hf = HfSettings("tiny", chat=chat)
        tokenizer = PretrainedChatTokenizer(tiny_tokenizer(kind), hf, "nonthinking")
        task = parse_settings(PromptsSettings, {"path": str(path), **settings}, "task")
        return PromptsTask.for_pretrained(task, "nonthinking", audience_of(hf, "nonthinking", tokenizer))

    return pose


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def text(task, tokens):
    return "".join(task.spell(tokens))


def by_row(task):
    return sorted(next(task.cells()), key=lambda example: example.labels["input"])


def contents(task):
    return [
        (e.tokens, e.spans, e.labels, e.group, e.wrong, e.corrupted) for split in SPLITS for e in task.examples(split)
    ]


def test_a_row_becomes_an_example_with_its_spans_and_labels(posed):
    found = posed(jsonl(ROWS), ".jsonl")
    assert found.facts["label order"] == "0 is down, 1 is up" and not found.warnings
    for row, example in zip(ROWS, by_row(found.task), strict=True):
        assert text(found.task, example.tokens).endswith(f"{row['prompt']} {row['answer']}")
        marked = {
            name: [text(found.task, example.tokens[run.start : run.stop]).strip() for run in example.spans[name]]
            for name in ("needle", "subject")
        }
        assert marked == {"needle": [row["answer"]], "subject": [row["wrong"]] * 2}
        assert (example.labels["order"], example.labels["size"]) == (
            row["answer"] < row["wrong"],
            row["labels"]["size"],
        )
        assert found.task.score(example, example.output).correct


@pytest.mark.parametrize(
    "written",
    [
        {"numbers": "%.1e"},
        {"sep": ";", "lineterminator": "\r\n"},
        {"sep": "\t", "index": True},
        {"header": str.upper, "bom": True},
    ],
)
def test_a_table_gives_the_same_task_however_it_was_saved(written, posed):
    options = {"index": False} | written
    table = pd.json_normalize(ROWS).astype({"labels.size": float}).rename(columns=options.pop("header", str))
    saved_text = (
        "\ufeff" * options.pop("bom", False) + table.to_csv(float_format=options.pop("numbers", None), **options) + "\n"
    )
    assert contents(posed(saved_text).task) == contents(posed(jsonl(ROWS), ".jsonl").task)


def test_columns_are_mapped_by_name_and_answers_may_be_token_ids(posed):
    table = "text,other,gold_idx,foil_idx,who,kind\nQ met X,Z met X,70,71,X,1\n"
    columns = {"prompt": "text", "corrupted": "other", "answer": "gold_idx", "wrong": "foil_idx"}
    mapped = posed(table, columns=columns, spans="who", labels=["kind"])
    eap_ig = posed(",clean,corrupted,corrupted_hard,correct_idx,incorrect_idx\n0,Q met X,Z met X,X met X,70,71\n")
    for found in (mapped, eap_ig):
        (example,), ((pair,),) = by_row(found.task), (each.pairs for each in found.task.contrasts("evaluation", 5))
        assert (example.output, pair.right, pair.wrong) == ((70,), (70,), (71,))
        assert [found.task.score(example, [token, 72]).correct for token in (70, 71)] == [True, False]
        assert repr(text(found.task, [70])) in found.warnings[0]
    assert by_row(mapped.task)[0].labels["kind"] == 1 and by_row(mapped.task)[0].spans["who"]
    assert eap_ig.facts["columns not used"] == "corrupted_hard"


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
@pytest.mark.parametrize(
    ("prompt", "answer", "whole"),
    [
        ("gave it to", "Mary", "gave it to Mary"),
        ("gave it to ", "Mary", "gave it to Mary"),
        ("gave it to ", " Mary ", "gave it to Mary"),
        ("the sum is", 4, "the sum is 4"),
        ("the year 17", "45", "the year 1745"),
        ("1 2 3", " 4", "1 2 3 4"),
        ("2+2=", "4", "2+2=4"),
    ],
)
def test_one_space_stands_before_an_answer_where_it_is_due(prompt, answer, whole, kind, posed):
    task = posed(jsonl([{"prompt": prompt, "answer": answer}]), ".jsonl", kind=kind).task
    (example,) = by_row(task)
    assert text(task, example.tokens).endswith(whole) and not text(task, example.prompt().tokens).endswith(" ")


@pytest.mark.parametrize(
    ("answer", "output", "verdict"),
    [
        ("Mary", " Mary. They left", (True, "Mary", False)),
        ("Mary", "**Mary**", (True, "Mary", False)),
        ("Mary", " Maryland, and", (False, "Maryland", False)),
        ("Mary", " New York, and", (False, "New York", True)),
        ("New", " New York", (False, "New York", True)),
        ("New", " New Delhi", (True, "New", False)),
        ("4", " 4.5", (False, "4.5", False)),
        ("4", " 4. Then", (True, "4", False)),
        ("4", "", (False, None, False)),
    ],
)
def test_an_output_must_begin_with_the_answer_as_whole_words(answer, output, verdict, posed):
    task = posed(f"prompt,answer,wrong\nIt is,{answer},New York\n").task
    score = task.score(by_row(task)[0], continuation(task.tokenizer, "It is", output))
    assert (score.correct, score.answer, score.errors["wrong_answer"]) == verdict


def test_related_rows_stay_in_one_split_and_a_repeated_prompt_counts_once(posed):
    found = posed(jsonl([*ROWS, ROWS[3]]), ".jsonl")
    selection, evaluation = ({e.row.prompt for e in found.task.examples(split)} for split in SPLITS)
    assert (len(selection), len(evaluation), len(by_row(found.task))) == (14, 16, 30)
    assert {example.row.corrupted for example in found.task.examples("selection")} == selection
    assert found.warnings[0].startswith("Row 31 of")

    grouped = posed(jsonl({"prompt": r["prompt"], "answer": "a", "group": r["answer"]} for r in ROWS), ".jsonl").task
    blocks = {(split, e.group, e.row.group) for split in SPLITS for e in grouped.examples(split)}
    assert len(blocks) == len({block for _, block, _ in blocks}) == 6
    own = posed("prompt,answer,split\na,1,selection\nb,2,Evaluation\nc,3,selection\n").task
    assert [example.row.prompt for example in own.examples("evaluation")] == ["b"]


@pytest.mark.parametrize("without", [(), ("wrong",), ("corrupted", "wrong")])
def test_pairs_are_aligned_and_end_where_the_answers_first_differ(without, posed):
    rows = [{key: value for key, value in row.items() if key not in without} for row in ROWS]
    task = posed(jsonl(rows), ".jsonl").task
    golds = {example.tokens for example in by_row(task)}
    (contrast,) = task.contrasts("evaluation", 9)
    assert len(contrast.pairs) == 9 and contrast.spans == ("subject", "changed", "needle")
    for pair in contrast.pairs:
        assert {pair.clean.tokens + pair.right, pair.corrupted.tokens + pair.wrong} <= golds
        differing = [
            at for at, (a, b) in enumerate(zip(pair.clean.tokens, pair.corrupted.tokens, strict=True)) if a != b
        ]
        assert pair.clean.positions("changed") == differing and pair.right != pair.wrong


def test_rows_that_make_no_pair_are_named(posed):
    found = posed("prompt,answer,corrupted,wrong\nQ is,Q,X is,X\nZ is,Z,J or V is,J\n", selection=0)
    assert found.warnings[0].startswith("Row 2 of") and len(found.task.contrasts("evaluation", 5)[0].pairs) == 1
    with pytest.raises(NotMeasurable, match="column wrong"):
        posed("prompt,answer,corrupted\nQ is,Q,X is\n").task.contrasts("evaluation", 5)


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("prompt,answer\na,1\n\nWell, b,2\n", r"row 2 \(line 4\).*3 cells"),
        ('prompt,answer\n"a\nb",1\nc,\n', r"row 2 \(line 4\).*nothing under answer"),
        ('prompt,answer\na,1\n"b,2\nc,3\n', r"row 2 \(line 3\).*not CSV"),
        ("prompt,answer\na,1\na,2\n", r"row 2 .*Row 1 has the same prompt"),
        ("prompt,answer,wrong\na,1, 1\n", "row 1 .*same as its answer"),
        ("prompt,answer,labels.n\na,1,3\nb,1,N/A\n", "row 2 .*label n is 'N/A'"),
        ("prompt,answer,labels.n\na,1,0.5\n", "row 1 .*label n is '0.5'"),
        ("prompt,answer,labels.n\na,1,3.000\n", "row 1 .*label n is '3.000'"),
        ("prompt,answer,labels.kind\na,1,ABBA\nb,1,abba.\n", "row 2 .*Spell them alike"),
        ("prompt,answer,spans.who\nAnn met Bo,1,Cy\n", "row 1 .*'Cy' is not in the text"),
        ("clean,correct_idx,incorrect_idx\na,999999,1\n", "row 1 .*no token 999999"),
        ("clean,corrupted,correct_idx\na,b,45\n", "no column answer.*clean, corrupted, correct_idx"),
        ("prompt,answer,labels.correct\na,1,1\n", "column 'correct' for their own use"),
        ("prompt,answer,Answer\na,1,2\n", "two columns"),
        ("My prompts\nprompt,answer\na,1\n", "must begin with the names"),
        ("prompt,answer\n", "no rows"),
        ("prompt,answer\ncaf\xe9,1\n".encode("latin-1"), "not UTF-8"),
        ('{"prompt": "a", "answer": "1"}\n{"prompt": "b",\n', r"row 2 \(line 2\).*not whole JSON"),
        ('{"prompt": "a", "answer": ["1", "2"]}\n', "row 1 .*not text"),
        ('[{"prompt": "a", "answer": "1"}]', "is a JSON array"),
    ],
)
def test_a_bad_file_is_refused_with_the_row_and_the_cause(written, cause, posed):
    with pytest.raises(toylab.UserError, match=cause):
        posed(written, ".jsonl" if written[:1] in ("{", "[") else ".csv")


def test_sizes_have_limits(posed):
    with pytest.raises(toylab.UserError, match="over 100,000 rows"):
        posed("prompt,answer\n" + "a,1\n" * 100_001)
    with pytest.raises(toylab.UserError, match="over 100,000 characters"):
        posed(f"prompt,answer\n{'a' * 100_001},1\n")


def test_the_studies_run_and_behaviour_is_that_of_stock_transformers(tmp_path, undrawn):
    saved(tmp_path / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    with torch.no_grad():
        likeliest = [int(model(**tokenizer(row["prompt"], return_tensors="pt")).logits[0, -1].argmax()) for row in ROWS]
    # Every third row is given an answer that the model does not write.
    other = next(token for token in range(70, 200) if token not in likeliest)
    rows = [
        row | {"answer": other if index % 3 == 0 else token, "wrong": token if index % 3 == 0 else other}
        for index, (row, token) in enumerate(zip(ROWS, likeliest, strict=True))
    ]
    (tmp_path / "rows.jsonl").write_text(jsonl(rows))
    typed = [f"hf.name={tmp_path / 'model'}", "hf.chat=false", "task=prompts", f"task.path={tmp_path / 'rows.jsonl'}"]
    for study in ("behavior", "probes", "heads"):
        out = toylab.analyze(overrides=[*typed, "task.answers=token_ids"], study=study, out=tmp_path / "out").parent
        assert len(pd.read_csv(out / f"{study}_summary.csv"))
    table = pd.read_csv(out / "behavior.csv").sort_values("input")
    assert table["correct"].tolist() == [index % 3 > 0 for index in range(len(ROWS))]
