import collections
import json
import math
import re
from random import Random

import pytest
from families import tiny_tokenizer
from hypothesis import given
from hypothesis import strategies as st

from pretrained_bridge.settings import HfSettings
from pretrained_bridge.tokenizer import PretrainedChatTokenizer
from toylab.errors import UserError
from toylab.papers.boxes.methods.tags import tag_sample
from toylab.papers.boxes.task.data import BoxesData
from toylab.papers.boxes.task.designs import DESIGNS, SCENARIOS, draw_trial
from toylab.papers.boxes.task.files import read_file
from toylab.papers.boxes.task.generator import Worlds, initial_state
from toylab.papers.boxes.task.reading import read
from toylab.papers.boxes.task.replies import read_reply
from toylab.papers.boxes.task.settings import BoxesSettings
from toylab.papers.boxes.task.task import BoxesTask, Reader, text_task
from toylab.papers.boxes.task.wording import NOUNS, tell
from toylab.papers.boxes.task.words import WordTokenizer
from toylab.papers.boxes.task.world import EXISTS, REMOVED, IllegalPhrase, Story, after
from toylab.tasks.batch import FIRST_COMPONENT
from toylab.tasks.registry import task_named

SEEDS = st.integers(0, 10**6)
SMALL = {"boxes": 4, "objects": 20, "operations": 3, "worlds": 60, "examples": 80}
STORY = (
    "The pen and the cup are in Box 0, the map is in Box 1. Move the pen in Box 0 to Box 1. Remove the map from Box 1."
)


def worlds(seed, **changes):
    return Worlds(BoxesSettings(**changes), NOUNS, Random(seed))


def data(mode="thinking", **changes):
    return BoxesData(BoxesSettings(**SMALL | changes), mode)


def toy_task(mode, text=f"{STORY} Box 1 contains"):
    record = data(mode).fixtures() | {"selection": [], "evaluation": [(0, text)]}
    return BoxesTask.from_record(record, BoxesSettings(**SMALL), mode)


def places_by_words(text):
    """Each object's box, by the last box in the last clause that names it; None once it is removed."""
    places = {}
    for clause in re.split("[.,]", text)[:-1]:
        for name in set(clause.split()) & set(NOUNS):
            places[name] = None if "Remove" in clause else int(clause.split()[-1])
    return places


def play_strictly(phrases):
    state = {}
    for phrase in phrases:
        state = after(state, phrase)
    return state


@given(SEEDS)
def test_worlds_are_legal_and_end_as_their_text_says(seed):
    phrases = worlds(seed).world("training", 12)
    story = Story(phrases, seed % 7)
    assert len(phrases) == 19 and play_strictly(phrases) == story.states[-1]
    assert max(len(held) for state in story.states for held in state.values()) <= 3
    assert set(story.answer) == {name for name, box in places_by_words(tell(story)).items() if box == story.query}
    assert read(tell(story)).story == story


def test_initial_sizes_are_a_clipped_poisson():
    draws = worlds(0)
    sizes = collections.Counter(len(phrase.objects) for _ in range(2000) for phrase in draws.description())
    assert [sizes[n] / 14_000 for n in (1, 2, 3)] == pytest.approx(
        [2 / math.e, 0.5 / math.e, 1 - 2.5 / math.e], abs=0.01
    )


def test_every_prefix_meets_every_box_and_no_world_is_in_two_splits():
    tiny = {"boxes": 2, "objects": 8, "operations": 2, "worlds": 200, "examples": None}
    selection, evaluation = (worlds(0, **tiny) for _ in range(2))
    stories = {"selection": selection.held_out("selection"), "evaluation": evaluation.held_out("evaluation")}
    assert set(collections.Counter(world for world, _ in stories["selection"]).values()) == {3 * 2}
    starts = [{initial_state(story.phrases) for _, story in each} for each in stories.values()]
    starts.append({initial_state(selection.world("training", 0)) for _ in range(2000)})
    assert sum(map(len, starts)) == len(set.union(*starts))


@pytest.mark.parametrize(("seed", "design"), list(enumerate(sorted(DESIGNS) * 2)))
def test_designed_stories_are_legal_but_for_the_scenarios_and_their_controls(seed, design):
    trial = draw_trial(design, worlds(seed), "evaluation")
    for role, story in trial.stories.items():
        illegal = {"shared_label": True, "no_op": role != "without", "reintroduction": role != "original"}
        if illegal.get(design, role.endswith("mentioned")):
            with pytest.raises(IllegalPhrase):
                play_strictly(story.phrases)
        else:
            assert max(map(len, play_strictly(story.phrases).values())) <= 3
        assert story.answer


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_in_a_scenario_the_removed_object_belongs_in_the_queried_box(scenario):
    for seed in range(20):
        trial = draw_trial(scenario, worlds(seed), "evaluation")
        story, target = trial.stories["original"], trial.objects["target"]
        (remove,) = (phrase for phrase in story.phrases if phrase.kind == "remove")
        assert remove.objects == (target,) and remove.source != story.query and target in story.answer
        assert trial.stories["without"].phrases == tuple(phrase for phrase in story.phrases if phrase != remove)
        control = trial.stories["other object"]
        (other,) = set(control.phrases) - set(story.phrases)
        assert other.kind == "remove" and control.answer == story.answer and other.objects[0] not in story.answer


@given(SEEDS)
def test_order_labels_are_what_the_original_has_in_the_donors_places(seed):
    trial = draw_trial("reordered_puts", worlds(seed), "evaluation")
    original, donor = (
        re.findall(r"[Tt]he (\w+)", tell(trial.stories[role])) for role in ("original", "counterfactual")
    )
    assert not set(original) & set(donor)
    for source, answer in zip(("description", "put"), trial.stories["counterfactual"].answer, strict=True):
        assert trial.objects[f"content {source}"] == answer
        assert trial.objects[f"order {source}"] == original[donor.index(answer)]
        assert trial.objects[f"order {source}"] not in trial.stories["original"].answer


def test_a_trace_restates_the_box_after_each_operation_on_it():
    task = toy_task("thinking")
    (example,) = task.examples("evaluation")
    words = task.vocabulary.spell(example.tokens)
    assert (
        " ".join(words)
        == "<BOS> pen cup 0 , map 1 . move pen 0 1 . remove map 1 . 1 contains map , map pen , pen <Ans> pen ."
    )
    found = {name: example.ends(name) for name in ("earlier_box_id", "query_box", "step_query", "answer_query")}
    assert found == {"earlier_box_id": [6, 11, 15], "query_box": [17], "step_query": [18, 20, 23], "answer_query": [25]}
    texts = {name: [" ".join(words[run.start : run.stop]) for run in runs] for name, runs in example.spans.items()}
    assert texts["needle"] == texts["item_source"] == ["map 1 .", "move pen 0 1 .", "remove map 1 ."]
    assert texts["item"] == ["contains map", ", map pen", ", pen"] and texts["trace"] == ["map , map pen , pen"]
    assert texts["answer"] == ["pen"] and texts["punctuation"] == list(",...")
    for length in range(len(example.output)):  # An edit must find a query while it is the last token.
        begun = task.with_output(example, example.output[:length])
        for name in ("item_query", "answer_query"):
            assert begun.ends(name) == [end for end in example.ends(name) if end < len(begun.tokens)]
    assert (example.prompt_length, example.labels["local_operations"], example.labels["local_moves"]) == (19, 2, 1)


@pytest.mark.parametrize(
    ("box", "mode", "output", "correct", "answer", "exact"),
    [
        (1, "thinking", "map , pen map , pen <Ans> pen .", True, "pen", True),
        (1, "thinking", "map , pen <Ans> pen .", True, "pen", False),
        (1, "thinking", "map , pen map , pen .", False, None, True),
        (1, "nonthinking", "pen cup .", False, "cup pen", None),
        (1, "nonthinking", "pen . cup", True, "pen", None),
        (2, "nonthinking", "nothing .", True, "nothing", None),
        (2, "nonthinking", "put .", False, None, None),
        (1, "nonthinking", "remove pen .", False, None, None),
    ],
)
def test_scoring(box, mode, output, correct, answer, exact):
    task = toy_task(mode, f"{STORY} Box {box} contains")
    score = task.score(task.examples("evaluation")[0], task.vocabulary.encode(output.split()))
    assert (score.correct, score.answer, score.exact_trace) == (correct, answer, exact)


@pytest.mark.parametrize(
    ("text", "objects"),
    [
        (" the hat.", {"hat"}),
        (" a Hat, the pen, and the red cup\nBox 2 contains the map.", {"hat", "pen", "red cup"}),
        (" only the **hat** now, while Box 2 contains the pen.", {"hat"}),
        (" the hat and nothing else.", {"hat"}),
        (" nothing but the hat, Container B contains the pen", {"hat"}),
        (" the hat and the unicorn.", {"hat", "unicorn"}),
        (" nothing at all.", set()),
        (" no objects, Box 2 contains the hat.", set()),
        (" not the hat.", None),
        (" no hat.", None),
        (" the box that contains the hat.", None),
        (" the hat or the pen.", None),
        (" the hat?", None),
        (" the hat but not the pen.", None),
        (" the hat, the pen is in Box 2.", None),
        (" everything except the hat.", None),
        (" the hat and nothing.", None),
        (" the hat and the", None),
        (" an empty hat box.", None),
        (" the unicorn.", None),
        ("", None),
    ],
)
def test_an_answer_is_a_list_of_objects_and_no_sentence_about_them(text, objects):
    assert read_reply(text, {"hat", "pen", "map", "red cup"}, "nonthinking", prose=True).answer.objects == objects


def test_a_typed_story_gets_its_spans_and_its_answer():
    task = toy_task("thinking")
    tokenizer, (own,) = WordTokenizer(task.vocabulary), task.examples("evaluation")

    def posed(text):
        return task.recognise(tokenizer.encode(f"<BOS> {text}").tokens)

    for text in (f"{STORY} Box 1 contains", "pen cup 0 , map 1 . move pen 0 1 . remove map 1 . 1 contains map"):
        assert (posed(text).tokens, posed(text).spans) == (own.tokens, own.spans)
    for text in (STORY, "move pen 0 1 . 1 contains", "pen 0 . move pen 0 . 1 contains", "pen 0 , 1 contains"):
        assert posed(text) is None
    with pytest.raises(UserError, match="no token for 'yak'"):
        posed("The yak is in Box 0.")


def test_tags_are_local_to_their_phrase_unless_cumulative():
    task = toy_task("nonthinking")

    def tags(token, target, row):
        labels = tag_sample(task, task.examples("evaluation"), token, True).targets[target].labels[row].view(4, 20)
        return {(box, NOUNS[name]): labels[box, name].item() for box, name in labels.nonzero().tolist()}

    assert tags("box_id", "box_id", 0) == {(0, "pen"): EXISTS, (0, "cup"): EXISTS}
    assert tags("box_id", "box_id", 2) == {(0, "pen"): REMOVED}
    assert tags("object", "object", 3) == {(0, "pen"): REMOVED, (1, "pen"): EXISTS}
    assert tags("box_id", "cumulative", 4) == {
        (0, "pen"): REMOVED,
        (0, "cup"): EXISTS,
        (1, "pen"): EXISTS,
        (1, "map"): REMOVED,
    }


def test_both_modes_train_on_the_same_stories_with_every_box_answered_rightly():
    thinking, direct = (data(mode, scenarios=SCENARIOS).batch(1, 5, 64) for mode in ("thinking", "nonthinking"))
    assert thinking.tokens.equal(data(scenarios=SCENARIOS).batch(1, 5, 64).tokens)
    assert thinking.tokens.shape[1] <= data().longest_sequence
    assert thinking.tokens[:, : direct.output_from].equal(direct.tokens[:, : direct.output_from])
    plain, batch = data("nonthinking"), data("nonthinking").batch(1, 5, 32)
    for tokens, roles in zip(batch.tokens.tolist(), batch.roles.tolist(), strict=True):
        text = " ".join(plain.vocabulary.spell(tokens))
        answers = dict(re.findall(r"(\d) contains (.*?) \.", text))
        places = places_by_words(re.split(r"\d contains", text)[0].replace("remove", "Remove"))
        for box in range(4):
            assert set(answers[str(box)].split()) == ({n for n, at in places.items() if at == box} or {"nothing"})
        assert sum(role >= FIRST_COMPONENT for role in roles) == sum(len(a.split()) + 1 for a in answers.values())


def varied(**changes):
    trained = data()
    return task_named("boxes").for_test(trained.task, changes, "thinking", trained.fixtures())


def test_other_settings_give_fresh_stories_in_the_runs_own_tokens():
    task = varied(boxes=2, objects=8, operations=6)
    assert task.vocabulary.tokens == data().vocabulary.tokens
    stories = [example.story for example in task.examples("evaluation")]
    assert max(len(story.operations) for story in stories) == 6 and {story.query for story in stories} == {0, 1}
    stories += [example.story for example in task.trials("put", "evaluation", 20).examples["original"]]
    assert {name for story in stories for name in story.mentioned} == set(NOUNS[:8])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"boxes": 5}, "token '4'"),
        ({"scenarios": ["no_op"]}, "what training shows"),
        ({"worlds": 100_000, "operations": 1000}, "Lower task.worlds"),
        ({"worlds": 1000, "operations": 1000, "examples": None}, "Lower task.examples"),
        ({"trials": 10_000, "operations": 1000}, "Lower task.trials"),
        *(
            ({key: 10**9}, key)
            for key in ("boxes", "objects", "max_objects", "mean_objects", "operations", "worlds", "examples", "trials")
        ),
    ],
)
def test_settings_that_cannot_apply_or_would_never_end_are_refused(changes, cause):
    with pytest.raises(UserError, match=cause):
        varied(**changes)


def english_task(kind="pieces", mode="nonthinking", **changes):
    tokenizer = PretrainedChatTokenizer(tiny_tokenizer(kind), HfSettings(name="tiny", chat=False), "nonthinking")
    return text_task(BoxesSettings(**SMALL | {"examples": 10} | changes), Reader(tokenizer, "<s>"), mode)


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize("prompt", ["completion", "instruction", "two_shot", "two_shot_all"])
def test_spans_name_their_words_under_any_tokenizer_and_prompt(kind, prompt):
    task = english_task(kind, prompt=prompt)
    for example in task.examples("evaluation"):
        pieces, story = task.spell(example.tokens), example.story

        def words(name, example=example, pieces=pieces):
            return ["".join(pieces[span.start : span.stop]).strip() for span in example.spans[name]]

        assert words("object") == [name for _, name in story.object_mentions()]
        assert words("box_id") + words("query_box") == [
            *(str(box) for _, box in story.box_mentions()),
            str(story.query),
        ]
        text = "".join(pieces[: example.prompt_length])
        assert text.endswith(f"Box {story.query} contains") and task.score(example, example.output).correct
        assert text.count("\nStatement: ") == {"completion": 0, "instruction": 1}.get(prompt, 3)
        assert "".join(task.spell(task.cued(example).tokens)) == f"{text} the"


@pytest.mark.parametrize("mode", ["nonthinking", "thinking"])
def test_contrasts_align_and_differ_only_as_they_say(mode):
    task = toy_task(mode)
    contrasts = {contrast.name: contrast for contrast in task.contrasts("evaluation", 12)}
    assert list(contrasts) == ["objects", "query", "removal"]
    for name, contrast in contrasts.items():
        assert len(contrast.pairs) == 12 and "punctuation" in contrast.spans
        for pair in contrast.pairs:
            clean, corrupted = pair.clean, pair.corrupted
            changed = {i for i, (a, b) in enumerate(zip(clean.tokens, corrupted.tokens, strict=True)) if a != b}
            allowed = ["query_box"] if name == "query" else ["object", "trace"]
            assert changed and changed <= {position for span in allowed for position in clean.positions(span)}
            assert not set(pair.right) & set(pair.wrong) and set(pair.wrong) <= set(clean.tokens)
            assert {clean.tokens[position] for position in clean.positions("due_object")} == set(pair.right)
            for example, due in ((clean, pair.right), (corrupted, pair.wrong)):
                places = places_by_words(tell(example.story))
                if (mode, name) == ("thinking", "query"):
                    places = places_by_words(tell(example.story).partition(".")[0] + ".")
                held = {noun for noun, box in places.items() if box == example.story.query}
                assert set(task.vocabulary.spell(due)) == held
    worlds_of = [
        {initial_state(pair.clean.story.phrases) for pair in task.contrasts(split, 12)[0].pairs}
        for split in ("selection", "evaluation")
    ]
    assert not set.intersection(*worlds_of)


@pytest.mark.parametrize("mode", ["nonthinking", "thinking"])
def test_without_operations_the_two_worked_examples_differ(mode):
    task = english_task(mode=mode, prompt="two_shot", operations=0)
    text = "".join(task.spell(task.examples("evaluation")[0].tokens))
    assert len(set(re.findall("\nDescription: (.*)", text))) == 3


def test_a_pretrained_models_trace_is_prose_that_quotes_the_story(tmp_path):
    story = (
        "The map is in Container A, the pen is in Container B. Take the map out of Container A. "
        "Pick up the pen in Container B and place it into Container A. Container A contains the pen."
    )
    (tmp_path / "rows.jsonl").write_text(json.dumps({"sentence": story}))
    task = english_task(mode="thinking", prompt="two_shot", path=str(tmp_path / "rows.jsonl"))
    (example,) = task.examples("evaluation")
    pieces = task.spell(example.tokens)
    gold = "".join(pieces[example.prompt_length :])
    assert gold == (
        ' the map; after "Take the map out of Container A" it contains nothing; after "Pick up the pen in Container B '
        'and place it into Container A" it contains the pen; so in the end it contains the pen.'
    )
    assert "".join(pieces).count("; so in the end it contains") == 3
    assert not set(example.output[:-1]) & task.decoding.stop and len(example.output) <= task.decoding.max_tokens
    contents = ["".join(pieces[run.start : run.stop]).strip() for run in example.spans["item_content"]]
    assert contents == ["map", "nothing", "pen"] and len(example.spans["item_source"]) == 3

    def judged(text):
        score = task.score(example, task._reader.tokens_of(text))
        return score.correct, score.exact_trace

    assert judged(gold) == (True, True) and judged(gold.replace("nothing", "the map")) == (True, False)
    assert judged(" the pen.") == (False, False) and judged(gold[:-4] + "map.") == (False, True)
    with pytest.raises(UserError, match="prompt=two_shot"):
        english_task(mode="thinking")


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        (
            "Box 0 contains pen and cup, Box 1 contains map, Box 2 is empty. "
            "Move pen from Box 0 to Box 1. Remove map from Box 1. Box 1 contains pen.",
            ["pen"],
        ),
        (
            "Box A contains the pen, the cup and a key, Box B contains nothing. "
            "Move the pen from Box A into Box B. Box B contains the pen.",
            ["pen"],
        ),
        (f"{STORY} Box 1 contains the pen".upper(), ["pen"]),
        ("Nothing is in Box 0, there is nothing in Box 1, and there is a yak in Box 2. Box 2 contains a yak.", ["yak"]),
        ("The band is in Box 0 and nothing is in Box 1. Box 1 is empty.", []),
        ("The piñata is in Box 0, the crêpe is in Box 1. Box 1 contains the cre\u0302pe.", ["crêpe"]),
        (
            "Box 0 contains the egg and the hat, Box 1 is empty. Remove the hat from Box 0. Put the key into Box 0. "
            "Move the contents of Box 0 to Box 1. Box 1 contains the egg and the key.",
            ["egg", "key"],
        ),
        (
            "The container and the Hi-Fi are in Container A, there is nothing in Container B. "
            "Pick up the container and the Hi-Fi in Container A and place them into Container B. "
            "Take the container out of Container B. Place the kiwi inside Container B. "
            "Pick up the contents of Container B and place them into Container A. "
            "Container A contains the Hi-Fi and the kiwi.",
            ["hi-fi", "kiwi"],
        ),
        (
            "Box 0 contains the red cup and the orange, Box 1 contains the big cup and the small cup. "
            "Remove the big cup from Box 1. Move the cup and the orange from Box 0 to Box 1. "
            "Box 1 contains the orange and the red cup and the small cup.",
            ["small cup", "red cup", "orange"],
        ),
    ],
    ids=range(9),
)
def test_other_wordings_are_read(text, answer, tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text(f"\ufeff{json.dumps({'sentence': text})}\r\n\r\n", newline="")
    (told,) = read_file(path)
    assert list(told.story.answer) == answer and text.startswith(f"{told.context} {told.query}"[:-9])
    task = english_task("bytes", path=str(path))
    (example,) = task.examples("evaluation")
    assert task.score(example, example.output).correct
    assert len(example.spans["object"]) == len(list(told.story.object_mentions()))
    assert tag_sample(task, [example], "box_id", True).targets


@pytest.mark.parametrize("content", ["<extra_id_0> contains the pen", "<extra_id_0> the pen"])
def test_a_masked_row_is_read_without_its_sentence(content, tmp_path):
    masked = f"{STORY} Box 1 {'' if 'contains' in content else 'contains '}<extra_id_0> ."
    (tmp_path / "rows.jsonl").write_text(json.dumps({"sentence_masked": masked, "masked_content": content}))
    assert read_file(tmp_path / "rows.jsonl")[0].story == read(f"{STORY} Box 1 contains").story


@pytest.mark.parametrize(
    ("indent", "encoding", "cause"),
    [(None, "utf-8", "JSON array"), (2, "utf-8", "JSON array"), (2, "utf-16-le", "UTF-8")],
)
def test_a_file_of_another_kind_is_called_so(indent, encoding, cause, tmp_path):
    rows = json.dumps([{"sentence": f"{STORY} Box 1 contains the pen."}], indent=indent)
    (tmp_path / "rows.json").write_text(rows, encoding=encoding)
    with pytest.raises(UserError, match=cause):
        read_file(tmp_path / "rows.json")


def test_a_folder_and_a_huge_file_are_refused_unread(tmp_path):
    with pytest.raises(UserError, match="must name a JSONL file"):
        read_file(tmp_path)
    with (tmp_path / "rows.jsonl").open("wb") as file:
        file.truncate(501 * 10**6)
    with pytest.raises(UserError, match="over 500 MB"):
        read_file(tmp_path / "rows.jsonl")


def row_of(operation, box="Box 1"):
    return json.dumps({"sentence": f"{STORY} {operation}. {box} contains the pen."})


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("{", "not JSON"),
        ("[1]", "no text"),
        ("[" * 50_000, "nested too deeply"),
        (json.dumps({"sentence": f"{STORY} Shake Box 1. Box 1 contains the pen."}), "'Shake Box 1' is no"),
        (json.dumps({"sentence": f"{STORY} Box 1 contains the cup."}), "leaves the pen"),
        (json.dumps({"sentence": f"{STORY} Box 1 contains the pen.", "masked_content": "nothing"}), "leaves the pen"),
        (json.dumps({"sentence": STORY}), "does not end"),
        (json.dumps({"sentence": "x" * 100_000}), "limit"),
        (row_of("Move the contents from Box 1 to Box 0"), "leaves nothing"),
        (row_of("Remove everything from Box 1"), "leaves nothing"),
        (row_of("Move the rest from Box 1 to Box 0"), "takes 'rest' out"),
        (row_of("Put it into Box 0"), "'Put it into Box 0' is no"),
        (row_of("Put the map back into Box 0"), "is no description"),
        (row_of("Put the map into Box 0", "Box B"), "two ways, as 'Box 0' and as 'Box B'"),
        (row_of("Put the map into Container 0"), "two ways"),
        (row_of("Put the red hat and the blue hat into Box 0. Remove the hat from Box 0"), "red hat or the blue hat"),
    ],
    ids=range(16),
)
def test_a_bad_row_is_named_by_its_line(row, cause, tmp_path):
    good = json.dumps({"sentence_masked": f"{STORY} Box 0 contains", "masked_content": "the cup"})
    (tmp_path / "rows.jsonl").write_text(f"{good}\n\n{row}\n")
    with pytest.raises(UserError, match=f"line 3 .*{cause}"):
        read_file(tmp_path / "rows.jsonl")


def test_the_simulator_agrees_with_the_papers_own_generator(boxes_sample):
    rows = [json.loads(line) for line in boxes_sample.read_text().splitlines()]
    for row, told in zip(rows, read_file(boxes_sample), strict=True):
        story = told.story
        assert set(play_strictly(story.phrases)[story.query]) == set(row["masked_content"].split()) - {
            "the",
            "and",
            "nothing",
        }
        assert len(story.history()) - 1 == row["numops"] and tell(story) == row["sentence_masked"]
