"""Reading what models write, in the forms in which they really write it."""

import pytest

from pretrained_bridge.server import END, CharacterTokenizer
from toylab.papers.counting.needles.haystack import Haystack
from toylab.papers.counting.needles.parsing import COUNT, RECORD, ItemFinder, find_answer
from toylab.papers.counting.needles.passage import PassageBuilder
from toylab.papers.counting.needles.records import NAMES, Record
from toylab.papers.counting.needles.settings import NeedlesSettings
from toylab.papers.counting.needles.task import NeedlesTask

CHARACTERS = CharacterTokenizer()
ORDINALS = "First Second Third Fourth Fifth Sixth Seventh Eighth Ninth Tenth Eleventh Twelfth".split()  # noqa: SIM905
# Each is one record's entry, with whether it gives a running index.
FORMS = {
    "- {name}: {score}\n": False,
    "{name}: {score}\n": False,
    "| {name} | {score} |\n": False,
    "* Spotted {name} with {score}.\n    * City: {name}\n    * Score: {score}\n": False,
    "* Record:\n\t* Quote: {name} received a score of {score}.\n\t* City: {name}\n": False,
    "{k}. {name} - {score}\n": True,
    "**{k}.** **{name}** ({score})\n\n": True,
    "Record {k}: {name}, {score}\n": True,
    "| {k} | {name} | {score} |\n": True,
    "{k}. **Record {k}**\n   - City: {name}\n   - Score: {score}\n": True,
    "I see {name} with {score}. (Count: {k})\n": True,
    "I see {name} with {score}. (Count: {k}) ": True,
    "I see {name}. (Count: {k})\n": True,
    '* "{name} received a score of {score}." -> count = {k}\n': True,
    "* {name} has {score}.\n  * Running total: {k}\n": True,
    "Found {name}, {score}\nCount: {k}\n": True,
    "Next is {name} at {score}. That's {k}. ": True,
    "{ordinal}, {name} got {score}. ": True,
    'Twelfth sentence: "{name} received a score of {score}." Count {k}.\n': True,
}


@pytest.fixture(scope="module")
def read():
    """From a function that writes a trace of the records, to its errors, its items and the records."""
    settings = NeedlesSettings(lengths=(2000,), counts=(11,), seeds=1)
    task = NeedlesTask(settings, "thinking", CHARACTERS, PassageBuilder(Haystack(None), CHARACTERS.encode))
    (example,) = next(task.cells())
    records = list(task.question_of(example).records)

    def read(write):
        output = (*CHARACTERS.encode(f"<think>{write(records)}</think>Total: 11").tokens, END)
        score, own = task.score(example, output), task.with_output(example, output)
        errors = {kind for kind, made in score.errors.items() if made}
        assert score.correct and score.exact_trace == (not errors)
        return errors, own, task

    return read


def written(form, records):
    return "".join(
        form.format(k=k, ordinal=ORDINALS[k - 1], name=r.name, score=r.score) for k, r in enumerate(records, start=1)
    )


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_one_item_a_record_and_shows_each_error(read, form):
    errors, own, task = read(lambda records: f"Let me look.\n{written(form, records)}\nThat is all of them.")
    assert not errors and own.spans["item_source"] == own.spans["needle"]
    assert ["".join(task.spell(own.tokens[s.start : s.stop])) for s in own.spans["item_content"]] == task.names(
        own, "needle"
    )
    assert len(own.spans["numbered_item"]) == (11 if FORMS[form] else 0)
    assert read(lambda records: written(form, [*records, records[-1]]))[0] == {"repeated"}
    assert read(lambda records: written(form, records[:4] + records[5:]))[0] == {"missed"}


BULLETS, NUMBERS = "- {name}: {score}\n", "{k}. {name}: {score}\n"


@pytest.mark.parametrize(
    ("write", "numbered"),
    [
        (lambda r: f"{written(BULLETS, r)}\n{written(BULLETS, r)}\n{written(NUMBERS, r)}", True),
        (lambda r: written(BULLETS, r) * 2 + written(NUMBERS, r), True),
        (lambda r: f"{written(BULLETS, r)}\n{written(BULLETS, r)}", False),
        (lambda r: f"{written(NUMBERS, r[:3])}No, again.\n{written(NUMBERS, r)}", True),
        (lambda r: f"{written(NUMBERS, r[:3])}In full:\n{written(BULLETS, r)}", False),
        (lambda r: f"{written(BULLETS, r[:3])}Reading on.\n{written(BULLETS, r[3:])}", False),
        (lambda r: f"1. Scan:\n{written('  ' + BULLETS, r)}2. Check:\n{written('  ' + BULLETS, r)}3. Done.", False),
        (lambda r: f"* Scan:\n{written('  ' + BULLETS, r)}* Check:\n{written('  ' + BULLETS, r)}", False),
        (lambda r: written("{k}. {name}: {score}\nSo {name} is record {k}.\n", r), True),
        (lambda r: f"{written(NUMBERS, r)}So {r[0].name} to {r[-1].name}, and with the title that's 12.", True),
        (lambda r: written("1. {name}: {score}\n", r), True),
        (lambda r: f"First, {r[0].name} got {r[0].score}. {written('Then {name} got {score}. ', r[1:])}", False),
    ],
)
def test_a_trace_that_goes_over_the_records_again_is_exact(read, write, numbered):
    errors, own, _ = read(write)
    assert not errors and len(own.spans["numbered_item"]) == (11 if numbered else 0)


def test_a_wrong_score_under_a_record_is_an_invention(read):
    assert "invented" in read(lambda r: written("* {name}\n  * Score: 23\n", r))[0]


@pytest.mark.parametrize("text", ["Needle:Oslo|71", "**Needle:** `Oslo | 71`", "Needle:<Oslo>|<71>"])
def test_a_record_as_an_answer(text):
    assert find_answer(text, "Needle:", RECORD).group("name", "score") == ("Oslo", "71")


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("Total: 12", 12),
        ("**Total:** 7.", 7),
        ("total:3\nNo, wait. TOTAL: 4", 4),
        ("<think>Total: 9</think>Total: 2", 2),
        ("<think>Total: 9</think>I cannot say.", None),
        ("<think>Total: 9", None),
        ("Subtotal: 5", None),
        ("Total: 3.5", None),
        ("Total: 1,000", None),
        ("Total: <integer>", None),
        ("There are 3 records.", None),
        (r"Total: $\boxed{6}$", 6),
        (r"\[ \boxed{\text{Total: } 6} \]", 6),
        (r"$\text{Total}: \mathbf{6}$", 6),
        (r"Total: \(6\)", 6),
        ("__Total__: `6`", 6),
        ("Total: <6>", 6),
        ("Total\N{FULLWIDTH COLON}6", 6),
        ("### Total:\n\n**6** records", 6),
        ("Total: 6. That is all.", 6),
        ("Total: 2 + 4 = 6", 6),
        ("Total: 2 + 4", None),
        ("Total: 6 - 1 = 5", 5),
        ("Total: 3 x 2 = 6", 6),
        ("Total: **6** - all in Europe", 6),
        ("Total: 5 to 6", None),
        ("Total: 5-6", None),
        ("Total: 5 or 6", None),
        ("Total: -6", None),
        ("Total:\n1. Oslo\n2. Paris", None),
        ("<|channel>thought\nTotal: 9\n<channel|>Total: 2", 2),
        ("[THINK]Total: 9", None),
    ],
)
def test_the_total_in_free_text(text, answer):
    match = find_answer(text, "Total:", COUNT)
    assert (match and int(match["answer"])) == answer


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("1. Paris - 92\n2. Oslo - 61\n3. Paris again", "Paris Oslo Paris"),
        ("1. Oslo\nAgain:\n1. **Paris**\nhmm\n2) oslo", "Paris Oslo"),
        ("1. Paris 92\nSo:\n- Paris: 92\n\n- Oslo: 61", "Paris Oslo"),
        ("1. Oslo 61\nSo:\n- Paris: 92\n- Oslo: 61", "Oslo"),
        ("FOUND: Oslo: 61\r\nFOUND: Quito: 1\r\n", "Oslo Quito"),
        ("Is Oslo one?" + " Hm." * 30 + " Paris got 92, then Oslo got 61; Paris had 92.", "Paris Oslo"),
        ("Paris got 92. Oslo got 61.\n1. Paris, 2. Oslo", "Paris Oslo"),
        ("- Paris: 92\n  a record\n- Oslo: 61\n  another", "Paris Oslo"),
        ("1. Paris: 92\n2. New Atlantis: 80\n3. Oslo: 61", "Paris New Atlantis Oslo"),
        ("Parisian cafés are nice, 92 of them.", ""),
    ],
)
def test_the_items_in_free_text(text, names):
    items = ItemFinder(NAMES["city"]).items(text, [Record("city", "Paris", 92), Record("city", "Oslo", 61)])
    assert " ".join(item.name for item in items) == names
    assert " ".join(text[item.mention.start : item.mention.stop].title() for item in items) == names
