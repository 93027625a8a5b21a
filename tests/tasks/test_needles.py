import re
from functools import partial

import pytest
from families import TEMPLATE, tiny_tokenizer
from hypothesis import given
from hypothesis import strategies as st

from pretrained_bridge.server import CharacterTokenizer
from pretrained_bridge.settings import HfSettings, ThinkingSettings
from pretrained_bridge.tokenizer import PretrainedChatTokenizer, encode
from toylab.errors import UserError
from toylab.papers.counting.needles.haystack import Haystack
from toylab.papers.counting.needles.passage import PassageBuilder
from toylab.papers.counting.needles.records import NAMES, draw_records
from toylab.papers.counting.needles.settings import NeedlesSettings
from toylab.papers.counting.needles.task import NeedlesTask
from toylab.settings import parse_settings
from toylab.tasks.task import Audience, Workload
from toylab.tasks.text import continuation

TOKENIZERS = {kind: tiny_tokenizer(kind) for kind in ("bytes", "spaces")}
BUILDER = PassageBuilder(Haystack(None), partial(encode, TOKENIZERS["bytes"]))
RECORD = re.compile(r"In the 2024 (\w+) score audit, (\w+) received a score of (\d+)\.")


def tokenizer_of(mode, kind="bytes", **hf):
    return PretrainedChatTokenizer(TOKENIZERS[kind], HfSettings("tiny", **hf), mode)


def task_of(mode="bullet", tokenizer=None, **changes):
    settings = NeedlesSettings(**{"lengths": (300,), "counts": (1, 3, 4), "seeds": 3} | changes)
    return NeedlesTask(settings, mode, tokenizer or tokenizer_of(mode), BUILDER)


def texts(task, example, name):
    pieces = task.spell(example.tokens)
    return ["".join(pieces[span.start : span.stop]).strip() for span in example.spans[name]]


def test_names_are_distinct_words():
    names = [name for domain in NAMES.values() for name in domain]
    assert len(set(names)) == len(names) and len(NAMES["city"]) == 100 and min(map(len, NAMES.values())) > 51


@given(seed=st.integers(0, 9999), length=st.integers(250, 600), active=st.integers(1, 4), labelled=st.booleans())
def test_a_passage_has_exactly_its_length_and_its_records(seed, length, active, labelled):
    records = draw_records(seed, "city", 4)
    passage = BUILDER.build(seed, length, records, active, labelled)
    assert len(TOKENIZERS["bytes"].encode(passage.text)) == length
    found = list(RECORD.finditer(passage.text))
    assert [match[0] for match in found] == [str(record) for record in records[:active]]
    assert [range(*match.span()) for match in found] == passage.needles
    assert passage.text.count("[Note]") == 4 * labelled
    if not labelled and active == 4:
        assert all(0.05 <= match.start() / len(passage.text) <= 0.95 for match in found)


def test_passages_are_shared_by_modes_and_models_and_nested_over_lengths():
    def passages(task):
        return [texts(task, example, "passage")[0] for cell in task.cells() for example in cell]

    first = passages(task_of(lengths=(300, 400)))
    for mode, tokenizer in (("thinking", tokenizer_of("thinking", "spaces")), ("nonthinking", CharacterTokenizer())):
        assert passages(task_of(mode, tokenizer, lengths=(300, 400))) == first
    short, long = (" ".join(RECORD.sub("", first[index]).split()) for index in (0, 9))
    assert long.startswith(short[:-2]) and len(long) > len(short)


@pytest.mark.parametrize("kind", TOKENIZERS)
@pytest.mark.parametrize("mode", ["nonthinking", "thinking", "bullet"])
def test_ids_are_the_templates_and_spans_decode_to_their_text(mode, kind):
    tokenizer, task = TOKENIZERS[kind], task_of(mode, tokenizer_of(mode, kind), counts=(1, 12), lengths=(700,))
    for example in next(task.cells()):
        message = re.search(r"user\n(.*)<\|end\|>", tokenizer.decode(example.prompt().tokens), re.DOTALL)[1]
        messages = [{"role": "user", "content": message}]
        own = tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=mode == "thinking")
        assert list(example.prompt().tokens) == own["input_ids"] and example.tokens.count(tokenizer.bos_token_id) == 1
    for example in task.examples("evaluation"):
        records = draw_records(example.group, "city", example.labels["count"])
        assert texts(task, example, "needle") == [str(record) for record in records]
        assert texts(task, example, "answer") == [str(len(records))]
        (query,) = example.ends("answer_query")
        assert tokenizer.decode(example.tokens[: query + 1]).rstrip().endswith("Total:")
        assert task.following_answer(example.through(query), example.tokens[query + 1 :]) == len(records)
        assert task.score(example, example.output).correct
        assert example.tokens[-1] == tokenizer.convert_tokens_to_ids("<|end|>")
        if mode == "nonthinking":
            assert example.output == task.answer_tokens(len(records)) and query == example.prompt_length - 1
        else:
            assert texts(task, example, "item") == [f"- {record.name}: {record.score}" for record in records]
            assert texts(task, example, "item_content") == task.names(example, "item") == [r.name for r in records]
            assert example.spans["item_source"] == example.spans["needle"]
            assert task.score(example, example.output).exact_trace


@pytest.mark.parametrize(("selection_seeds", "sizes"), [(None, [4, 2]), (1, [1, 5])])
def test_no_seed_both_selects_and_evaluates(selection_seeds, sizes):
    task = task_of(seeds=6, counts=(1,), selection_seeds=selection_seeds)
    first, second = ({example.group for example in task.examples(split)} for split in ("selection", "evaluation"))
    assert [len(first), len(second)] == sizes and not first & second


def test_1_10_and_12_are_distinct_answers():
    task = task_of("nonthinking")
    one, *longer = (task.answer_tokens(count) for count in (1, 10, 12))
    assert all(tokens[: len(one)] != one for tokens in longer) and longer[0] != longer[1]


def test_pieces_join_up_across_split_characters():
    tokenizer, text = tokenizer_of("bullet"), "naïve 東京 🙂 Paris"
    assert "".join(tokenizer.pieces(tokenizer.encode(text).tokens)) == text


def test_unparsable_and_truncated_outputs_are_not_wrong_answers():
    task, tokenizer = task_of(), tokenizer_of("bullet")
    example = task.examples("evaluation")[1]
    first, second, _ = task.names(example, "needle")
    other = next(name for name in NAMES["city"] if name not in task.names(example, "needle"))

    def errors(text, end=tokenizer.end_of_turn):
        score = task.score(example, continuation(tokenizer, "\n", text) + end)
        return score.correct, {kind for kind, made in score.errors.items() if made}

    assert errors("Total: 3") == (True, {"missed"})
    assert errors("Total: 3", end=()) == (False, {"truncated", "missed"})
    assert errors("Three.") == (False, {"unparsable", "missed"})
    assert errors(f"- {first}\n- {first}\n- {other}\nTotal: 4") == (False, {"wrong", "missed", "repeated", "invented"})
    own = task.with_output(example, continuation(tokenizer, "\n", f"1. {second}\n2. {other}\n3. {first}\nTotal: 3"))
    assert own.spans["item_source"] == example.spans["needle"][1::-1] and len(own.spans["numbered_item"]) == 2


def test_a_wrong_score_is_an_invention_and_an_index_in_words_is_an_index():
    task, tokenizer = task_of(), tokenizer_of("bullet")
    example = task.examples("evaluation")[1]
    gold = "".join(task.spell(example.output))
    wrong = continuation(tokenizer, "\n", re.sub(r"\d\d+", "11", gold, count=1))
    assert task.score(example, example.output).exact_trace and task.score(example, wrong).errors["invented"]
    cued = continuation(tokenizer, "\n", gold.replace("\nTotal", " (the third)\nTotal"))
    assert not example.spans["numbered_item"] and task.with_output(example, cued).spans["numbered_item"]


def test_a_trace_that_is_cut_off_before_its_answer_is_not_exact():
    task, tokenizer = task_of(), tokenizer_of("bullet")
    example = task.examples("evaluation")[1]
    items = "".join(task.spell(example.output)).partition("Total")[0]
    assert not task.score(example, continuation(tokenizer, "\n", items + "- Now and then")).exact_trace
    assert task.score(example, continuation(tokenizer, "\n", items) + tokenizer.end_of_turn).exact_trace


def test_the_kth_record_needs_its_name_and_its_score():
    task, tokenizer = task_of("nonthinking", question="kth"), tokenizer_of("nonthinking")
    example = list(task.cells())[1][0]
    records = RECORD.findall(texts(task, example, "passage")[0])
    assert len(records) == 4 and "record number 3?" in "".join(task.spell(example.tokens))
    replies = [f"Needle:{records[name][1]} | {records[score][2]}" for name, score in ((2, 2), (1, 1), (2, 1))]
    assert [
        task.score(example, tokenizer.encode(reply).tokens + tokenizer.end_of_turn).answer for reply in replies
    ] == [
        3,
        2,
        0,
    ]


def test_both_categories_are_asked_of_one_passage():
    task, asked = task_of(question="category", counts=(1, 3)), {}
    for example in task.examples("selection"):
        (passage,) = texts(task, example, "passage")
        kind = re.search(r"How many (\w+)-score", "".join(task.spell(example.tokens)))[1]
        assert [domain for domain, _, _ in RECORD.findall(passage)].count(kind) == example.labels["count"]
        asked.setdefault(passage, []).append(kind)
    assert [sorted(kinds) for kinds in asked.values()] == [["city", "flower"]] * 4


def test_variants_change_only_their_words():
    task = task_of()
    said = {
        name: "".join(t.spell(t.examples("evaluation")[2].tokens)) for name, t in {"": task, **task.variants()}.items()
    }
    assert list(said) == ["", "flower", "animal", "no cue"]
    assert "city" not in said["flower"] and "An animal-score" in said["animal"]
    assert (
        said[""].endswith(said["no cue"][said["no cue"].index("<passage>") :]) and "Count every" not in said["no cue"]
    )
    assert [r[2] for r in RECORD.findall(said["flower"])] == [r[2] for r in RECORD.findall(said[""])]


@pytest.mark.parametrize("by", [-7, 5])
def test_a_shift_moves_the_trace_and_changes_no_needle(by):
    task = task_of(found=True)
    example = task.examples("evaluation")[2]
    moved = task.shifted(example, by)
    assert moved.output == example.output and moved.ends("item") == [end + by for end in example.ends("item")]
    assert all(texts(task, moved, name) == texts(task, example, name) for name in ("needle", "item", "answer"))
    assert texts(task, moved, "item")[0].startswith("FOUND: ")


def test_a_template_without_the_switch_does_not_pass_for_thinking():
    tokenizer = tiny_tokenizer(template=TEMPLATE.replace("enable_thinking is false", "false"))
    with pytest.raises(UserError, match="no enable_thinking"):
        PretrainedChatTokenizer(tokenizer, HfSettings("tiny"), "thinking")
    hf = HfSettings("tiny", thinking=ThinkingSettings(system="/think", off_system="/no_think"))
    assert "system\n/think" in PretrainedChatTokenizer(tokenizer, hf, "thinking").frame("?")[0]
    assert "system\n/no_think" in PretrainedChatTokenizer(tokenizer, hf, "bullet").frame("?")[0]


@pytest.mark.parametrize("kind", TOKENIZERS)
@pytest.mark.parametrize(("mode", "question"), [("nonthinking", "count"), ("nonthinking", "kth"), ("bullet", "count")])
def test_a_pair_differs_in_one_record_and_names_what_each_input_calls_for(mode, question, kind):
    task = task_of(mode, tokenizer_of(mode, kind), question=question, counts=(2, 3))
    (contrast,) = task.contrasts("selection", 3)
    assert len(contrast.pairs) == 3
    for pair in contrast.pairs:
        changed = [n for n, (a, b) in enumerate(zip(pair.clean.tokens, pair.corrupted.tokens, strict=True)) if a != b]
        assert changed and set(changed) <= set(pair.clean.positions("changed_needle")) and pair.right != pair.wrong
        for example, due in ((pair.clean, pair.right), (pair.corrupted, pair.wrong)):
            names = [name for _, name, _ in RECORD.findall("".join(task.spell(example.tokens)))]
            said = "".join(task.spell(example.tokens + due)[example.prompt_length :])
            if mode == "bullet":
                assert f"- {names[said.count(chr(10))]}".startswith(said.splitlines()[-1])
            else:
                assert (names[example.labels["count"] - 1] if question == "kth" else str(len(names))).startswith(said)


@pytest.mark.parametrize(
    "changes", [{"seeds": 10**9}, {"lengths": [10**9]}, {"max_tokens": 10**9}, {"seeds": 1000, "lengths": [10**6]}]
)
def test_every_size_has_a_limit(changes):
    with pytest.raises(UserError, match=r"task\.(seeds|lengths|max_tokens)"):
        parse_settings(NeedlesSettings, changes, "task")


def test_the_workload_that_is_announced_is_the_one_that_is_run():
    settings, shares = NeedlesSettings(lengths=(300, 500), counts=(1, 4), seeds=2), []
    audience = Audience(tokenizer_of("bullet"), True, lambda: BUILDER.encode, "tiny", on_progress=shares.append)
    posed = NeedlesTask.for_pretrained(settings, "bullet", audience)
    real = Workload.of([example for cell in posed.task.cells() for example in cell])
    assert posed.behavior.inputs == real.inputs == 8
    assert posed.behavior.read == pytest.approx(real.read, rel=0.01)
    assert posed.behavior.written == pytest.approx(real.written, rel=0.2)
    assert shares == [0, 3 / 16, 6 / 16, 11 / 16, 1]


@pytest.mark.parametrize("mode", ["nonthinking", "thinking", "bullet"])
def test_the_explicit_wording_has_no_total_and_no_notes(mode):
    settings = NeedlesSettings(lengths=(300,), counts=(1, 3), seeds=2, wording="explicit")
    audience = Audience(tokenizer_of(mode), True, lambda: BUILDER.encode, "tiny")
    task = NeedlesTask.for_pretrained(settings, mode, audience).task
    for example in [*task.examples("selection"), *next(task.cells())]:
        text = "".join(task.spell(example.tokens))
        assert "do not add up the scores" in text and not re.search("total|note", text, re.IGNORECASE)
        assert len(example.spans["label"]) in (0, 6)
        assert task.score(example, example.output).correct
    slotted = task.examples("selection")[-1]
    lines = "".join(task.spell(slotted.prompt().tokens)).splitlines()
    assert {str(record) for record in task.question_of(slotted).records} < set(lines)


def test_a_later_first_seed_gives_the_later_seeds_passages():
    audience = Audience(tokenizer_of("bullet"), True, lambda: BUILDER.encode, "tiny")
    settings = [
        NeedlesSettings(lengths=(300,), counts=(2,), **own) for own in ({"seeds": 4}, {"seeds": 2, "first_seed": 1236})
    ]
    every, later = (next(NeedlesTask.for_pretrained(own, "bullet", audience).task.cells()) for own in settings)
    assert [example.tokens for example in later] == [example.tokens for example in every[2:]]
    assert [example.labels["input"] for example in later] == [0, 1]
