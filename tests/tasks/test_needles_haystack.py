"""A haystack from the user's own files."""

import re
from functools import partial
from itertools import combinations
from random import Random

import pytest
from families import tiny_tokenizer

from pretrained_bridge.tokenizer import encode
from toylab.errors import UserError
from toylab.papers.counting.needles import documents
from toylab.papers.counting.needles.haystack import Haystack
from toylab.papers.counting.needles.passage import PassageBuilder
from toylab.papers.counting.needles.records import draw_records
from toylab.papers.counting.needles.settings import NeedlesSettings

ENCODE = partial(encode, tiny_tokenizer())
SEEDS = NeedlesSettings(seeds=6).all_seeds


def builder_of(path):
    return PassageBuilder(Haystack(str(path)), ENCODE)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def diary(days):
    return " ".join(f"On day {day} the baker mended a gate." for day in days)


@pytest.mark.parametrize("files", [1, 40])
def test_no_two_seeds_share_text_unless_there_is_a_warning(tmp_path, files):
    builder = builder_of(write(tmp_path, {f"{n}.txt": diary(range(n, 200, files)) for n in range(files)}))

    def shares(length):
        passages = [builder.build(seed, length, draw_records(seed, "city", 1), 1, False).text for seed in SEEDS]
        assert all(passage.startswith("On day") for passage in passages)
        return any(a & b for a, b in combinations([set(re.findall(r"day (\d+) ", p)) for p in passages], 2))

    assert not shares(200) and builder.sharing(SEEDS, 200) is None
    assert shares(600) and "too short for 6 different passages" in builder.sharing(SEEDS, 600)
    assert builder.sharing(SEEDS[:2], 600) is None


@pytest.mark.parametrize("selection_seeds", [1, 4, 5])
@pytest.mark.parametrize("length", [300, 600, 1200])
def test_selection_and_evaluation_never_share_text(tmp_path, length, selection_seeds):
    splits = NeedlesSettings(seeds=6, selection_seeds=selection_seeds).split_seeds
    builder = PassageBuilder(Haystack(str(write(tmp_path, {"a.txt": diary(range(250))})), splits), ENCODE)

    def days(seeds):
        """With empty slots, which are filled from the haystack too."""
        passages = [builder.build(seed, length, draw_records(seed, "city", 3), 1, True).text for seed in seeds]
        assert {len(ENCODE(passage).tokens) for passage in passages} == {length}
        return set(re.findall(r"day (\d+) the", " ".join(passages)))

    selection, evaluation = map(days, splits)
    assert selection and evaluation and not selection & evaluation


def test_a_haystack_is_divided_only_if_it_must_be_and_refused_if_it_cannot_be(tmp_path):
    path = str(write(tmp_path, {"a.txt": diary(range(250))}))
    whole, divided = Haystack(path), Haystack(path, NeedlesSettings(seeds=6).split_seeds)
    assert all(divided.text(seed, 500, apart=True) == whole.text(seed, 500) for seed in SEEDS)
    builder, records = PassageBuilder(divided, ENCODE), draw_records(SEEDS[0], "city", 1)
    length = len(ENCODE(diary(range(180))).tokens)
    builder.build(SEEDS[0], length, records, 1, False)
    with pytest.raises(UserError, match="for each of selection and evaluation"):
        builder.build(SEEDS[0], length, records, 1, True)


def test_what_is_read_and_what_is_left_out_are_both_said(tmp_path):
    read = {"a.txt": "One.", "deep/b.rst": "Two.", "c.MD": "Three."}
    hidden = {".ipynb_checkpoints/a.txt": "Old.", "deep/.Trash/b.txt": "Gone.", ".c.txt": "Draft."}
    others = {"d.pdf": b"\xff\x00", "copy.txt": "One.\n", "blank.txt": " \n"}
    haystack = Haystack(str(write(tmp_path / ".corpus", read | hidden | others)))
    assert sorted(haystack.text(SEEDS[0], 99).split()) == ["One.", "Three.", "Two."]
    assert re.fullmatch(
        r"3 files, 14 characters \(\w+\); left out: \.pdf \(1\), duplicate \(1\), empty \(1\), "
        r"hidden file \(1\), hidden folder \(2\)",
        haystack.describe(),
    )


def test_an_empty_file_is_said_to_be_empty(tmp_path):
    with pytest.raises(UserError, match="is empty"):
        Haystack(str(write(tmp_path, {"a.txt": "\r\n"}) / "a.txt"))


def test_one_file_of_any_name_is_a_haystack(tmp_path):
    write(tmp_path, {"book": diary(range(50)), "shelf/book.txt": diary(range(50))})
    alone, shelved = Haystack(str(tmp_path / "book")), Haystack(str(tmp_path / "shelf"))
    assert alone.text(SEEDS[3], 500) == shelved.text(SEEDS[3], 500) and len(alone.text(SEEDS[3], 500)) > 490


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-16", "utf-32-le"])
def test_wide_encodings_are_refused_with_or_without_a_mark(tmp_path, encoding):
    with pytest.raises(UserError, match=r"a\.txt is not UTF-8"):
        Haystack(str(write(tmp_path, {"a.txt": "Plain words.".encode(encoding)})))


@pytest.mark.parametrize("limit", ["MOST_BYTES", "MOST_FILES"])
def test_a_haystack_has_limits(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(documents, limit, 1)
    with pytest.raises(UserError, match="the limit"):
        Haystack(str(write(tmp_path, {"a.txt": "One.", "b.txt": "Two."})))


@pytest.mark.parametrize("stop", ["\N{IDEOGRAPHIC FULL STOP}", ""])
def test_chinese_passages_are_exact_and_their_records_are_spread(tmp_path, stop):
    """Each character is three tokens, and the only spaces are near the start."""
    rng = Random(0)
    text = "".join("".join(rng.choices("山水田中人家春日河風", k=9)) + stop + " " * (n < 12) for n in range(150))
    builder, starts = builder_of(write(tmp_path, {"a.txt": text})), []
    for seed, length in zip(SEEDS[:3], (2400, 2401, 2402), strict=True):
        records = draw_records(seed, "city", 4)
        bare, full, emptier = (builder.build(seed, length, records, *how) for how in ((4, False), (4, True), (1, True)))
        assert {len(ENCODE(passage.text).tokens) for passage in (bare, full, emptier)} == {length}
        assert all(bare.text[: needle.start].rstrip().endswith((stop, ".")) for needle in bare.needles)
        places = [[ENCODE(passage.text).covering(label) for label in passage.labels] for passage in (full, emptier)]
        assert places[0] == places[1]
        starts += [needle.start / len(bare.text) for needle in bare.needles]
    assert min(starts) < 0.3 and max(starts) > 0.7


def test_a_haystack_as_people_save_it_is_the_same_text(tmp_path):
    for folder, names, save in (
        ("clean", ("a.txt", "b.txt"), str),
        ("saved", ("Z.TXT", "b.md"), lambda t: "\ufeff" + t.replace("\n", " \r\n\r\n")),
    ):
        (tmp_path / folder).mkdir()
        for name, text in zip(names, ("One café.\nTwo.\n", "Three.\n"), strict=True):
            (tmp_path / folder / name).write_bytes(save(text).encode())
    (tmp_path / "saved/._Z.txt").write_bytes(b"\xff\x00")
    assert Haystack(str(tmp_path / "saved")).text(1, 99) == Haystack(str(tmp_path / "clean")).text(1, 99)
    (tmp_path / "saved/old.txt").write_text("café", encoding="cp1252")
    with pytest.raises(UserError, match=r"old\.txt is not UTF-8"):
        Haystack(str(tmp_path / "saved"))
