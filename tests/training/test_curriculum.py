import pytest
import torch
from support import letters, random_model, small_data

from toylab.papers.boxes.task.data import BoxesData
from toylab.papers.boxes.task.settings import BoxesSettings
from toylab.papers.counting.task.data import CountingData
from toylab.papers.counting.task.settings import CountingSettings
from toylab.tasks.batch import FIRST_COMPONENT, PROMPT
from toylab.training.curriculum import Gate
from toylab.training.hardware import Hardware
from toylab.training.modes import BothModes
from toylab.training.monitor import monitor
from toylab.training.objective import count_outputs
from toylab.training.optimizers import OptimSettings
from toylab.training.schedule import Schedule
from toylab.training.settings import TrainSettings

CPU = Hardware(torch.device("cpu"))
BOXES = BoxesSettings(boxes=3, objects=12, operations=2, mean_objects=2, shuffled=1, curriculum="mastery")


def gold(batch):
    return batch.tokens[:, 1:].clone()


def counts_of(batch):
    query, window = batch.tokens[:, 2:5], batch.tokens[:, 6 : batch.output_from]
    return (window[:, :, None] == query[:, None]).any(dim=2).sum(dim=1)


def shares(schedule):
    return [schedule.share(step) for step in range(1, schedule.last_step + 1)]


def test_the_three_schedules():
    wsd = OptimSettings(schedule="wsd", warmup_steps=2, decay_steps=4)
    assert shares(Schedule(OptimSettings(schedule="constant", warmup_steps=2), 4)) == [0.5, 1, 1, 1]
    assert shares(Schedule(wsd, 8)) == [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    assert shares(Schedule(wsd, 8, gated=True)) == [0.5] + [1] * 7
    assert shares(Schedule(wsd, 100, gated=True, mastered_at=3)) == [0.5, 1, 1, 1, 0.75, 0.5, 0.25]
    assert shares(Schedule(wsd, 5, gated=True, mastered_at=3)) == [0.5, 1, 1, 1, 0.5]

    at_cap = OptimSettings(schedule="wsd", warmup_steps=2, decay_steps=4, decay_at_cap=True)
    for mastered_at in (None, 6):
        assert shares(Schedule(at_cap, 8, True, mastered_at)) == [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    assert shares(Schedule(at_cap, 100, True, mastered_at=3)) == [0.5, 1, 1, 1, 0.75, 0.5, 0.25]


def test_one_wrong_token_spoils_its_output_and_no_other():
    batch = small_data().batch(0, 1, 6)
    predicted = gold(batch)
    predicted[:, : batch.output_from - 1] = 0  # The prompt is no part of it.
    predicted[batch.tokens[:, 1:] == 0] = 5  # Nor is padding.
    assert count_outputs(batch, predicted).tolist() == [[6], [6]]
    predicted[2, batch.output_from + 1] += 1
    assert count_outputs(batch, predicted).tolist() == [[5], [6]]


@pytest.mark.parametrize("mode", ["thinking", "nonthinking"])
def test_each_query_of_a_story_is_an_output_whose_objects_may_come_in_any_order(mode):
    data = BoxesData(BOXES, mode)
    batch = data.batch(0, 1, 8)
    assert count_outputs(batch, gold(batch)).tolist() == [[24], [24]]
    words = [data.vocabulary.spell(row) for row in batch.tokens.tolist()]
    row, first = next(
        (row, place)
        for row, place in (batch.roles >= FIRST_COMPONENT).nonzero().tolist()
        if set(words[row][place : place + 2]) <= set(data.vocabulary.nouns)
    )
    early, repeated = gold(batch), gold(batch)
    early[row, first - 1] = batch.tokens[row, first + 1]
    repeated[row, first] = batch.tokens[row, first]
    assert count_outputs(batch, early)[0].item() == 24
    assert count_outputs(batch, repeated)[0].item() == 23


def test_the_levels_of_boxes_shuffle_the_description_and_then_add_operations():
    data = BoxesData(BOXES, "nonthinking")
    for level, orders, operations in ((1, 1, 0), (2, 6, 0), (3, 6, 2)):
        rows = [data.vocabulary.spell(row) for row in data.batch_at(level, 0, 1, 60).tokens.tolist()]
        assert len({tuple(filter(str.isdigit, row[: row.index(".")])) for row in rows}) == orders
        assert max(sum(map(row.count, ("put", "remove", "move"))) for row in rows) == operations
    assert data.levels.values == (1, 2, 3)


@pytest.mark.parametrize("trace", ["paper", "numbered", "jittered"])
def test_a_short_window_has_fewer_needles_and_the_last_is_the_task_itself(trace):
    data = small_data(trace=trace, curriculum="mastery")
    assert data.levels.values == (4, 6, 8, 11, 15, 20, 24)
    for window, largest in ((4, 3), (5, 4), (8, 5)):
        batch = data.batch_at(window, 0, 1, 100)
        answers = batch.tokens[batch.roles == FIRST_COMPONENT]
        assert batch.output_from == 6 + window and set(counts_of(batch).tolist()) == set(range(1, largest + 1))
        assert data.vocabulary.spell(answers.tolist()) == [f"<{count}>" for count in counts_of(batch).tolist()]
    assert data.batch_at(24, 3, 7, 10).tokens.equal(small_data(trace=trace).batch(3, 7, 10).tokens)


def test_held_out_counts_are_never_drawn_and_can_be_tested_with_the_runs_own_sets():
    data = small_data(held_out_counts=(2, 4), count_tokens=7, curriculum="mastery")
    record = data.record()
    for batch in (data.batch(0, 1, 200), data.batch_at(8, 0, 1, 200), *data.monitored().values()):
        assert set(counts_of(batch).tolist()) == {1, 3, 5}
    assert {row["count"] for row in record["selection"] + record["evaluation"]} == {1, 3, 5}
    harder = CountingSettings(window=48, max_count=7, pool_size=20, selection_blocks=1, evaluation_blocks=1)
    fresh = CountingData(letters(), harder, "thinking", trained=record).record()
    assert (fresh["vocabulary"], fresh["target_sets"]) == (record["vocabulary"], record["target_sets"])
    assert [sum(map(row["window"].count, row["query"])) for row in fresh["evaluation"]] == [1, 2, 3, 4, 5, 6, 7]


def pass_steps(data, predict, steps, modes=1, **train):
    gate, passed, windows = Gate(data, 0, TrainSettings(batch_size=4, **train), CPU, modes), [], []
    for step in range(1, steps + 1):
        batch = gate.batch(step)
        windows.append((gate.level, batch.output_from - 6))
        if gate.observe(step, batch, predict(step, batch)):
            passed.append(step)
    return passed, windows


def test_a_perfect_model_passes_each_gate_when_the_running_mean_says_so():
    """1 - 0.95^n passes 0.6 at n = 18, and the gate is read at every tenth step."""
    data = small_data(curriculum="mastery")
    assert pass_steps(data, lambda _, batch: gold(batch), 60, mixed_every=None)[0] == [20, 40, 60]
    passed, windows = pass_steps(data, lambda step, batch: gold(batch) * (step % 2), 160)
    assert passed == [40, 80, 120, 160]  # The mixed batches, all wrong here, do not count.
    assert all(window == level for level, window in windows[::2])
    assert {window for level, window in windows[1::2] if level == 8} == {4, 5, 6, 7, 8}


def test_with_both_modes_the_weaker_holds_the_gate():
    both = BothModes({mode: small_data(mode, curriculum="mastery") for mode in ("thinking", "nonthinking")})
    batch = both.batch(0, 1, 5)
    assert both.vocabulary.spell(batch.tokens[:, batch.output_from].tolist()) == ["<Think>"] * 3 + ["<Ans>"] * 2
    assert (batch.roles[:, batch.output_from] == PROMPT).all()
    assert pass_steps(both, lambda _, batch: gold(batch), 40, modes=2, mastery=0.45)[0] == [30]
    assert pass_steps(both, lambda _, batch: gold(batch) * batch.modes[:, None], 40, modes=2, mastery=0.4)[0] == []


def test_the_logged_loss_is_of_the_output_alone():
    data = small_data()
    model, batch = random_model(data.vocabulary), data.monitored()["validation"]
    losses = []
    for row in batch.tokens:
        row = row[row != 0]
        log_probabilities = model(row[None, :-1])[0].log_softmax(dim=1)
        losses += [-log_probabilities[at - 1, row[at]].item() for at in range(batch.output_from, len(row))]
    logged = monitor(model, {"validation": batch}, CPU.device)
    assert logged["validation/loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-4)
