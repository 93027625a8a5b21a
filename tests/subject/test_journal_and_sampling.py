import pytest
import torch
from support import random_model, small_data, task_of

from toylab import UserError
from toylab.subject import EVERYWHERE, Add, Edit, Onward, Read, Replace, Subject
from toylab.subject.journal import Journal
from toylab.subject.sampling import choose_tokens
from toylab.subject.toy import ToyBackend
from toylab.tasks.task import Decoding, Sampling

TASK = task_of(small_data())
EXAMPLES = TASK.examples("evaluation")[:6]


class Counted(ToyBackend):
    def __init__(self, fail_at=None):
        super().__init__(random_model(TASK.vocabulary).requires_grad_(False))
        self.passes, self.fail_at = 0, fail_at

    def forward(self, *arguments):
        if self.passes == self.fail_at:
            raise KeyboardInterrupt
        self.passes += 1
        super().forward(*arguments)


def test_a_stopped_job_repeats_no_finished_batch(tmp_path):
    def generate(backend, journal):
        return Subject(backend, 0.01, journal).generate([e.prompt() for e in EXAMPLES], Decoding(3))

    whole, stopped, resumed = Counted(), Counted(fail_at=17), Counted()
    expected = generate(whole, None)
    with pytest.raises(KeyboardInterrupt):
        generate(stopped, Journal(tmp_path / "j", "model"))
    assert generate(resumed, Journal(tmp_path / "j", "model")) == expected
    assert (whole.passes, resumed.passes) == (24, 8)
    generate(other := Counted(), Journal(tmp_path / "j", "another model"))
    assert other.passes == 24


def test_requests_that_differ_in_anything_are_not_confused(tmp_path):
    plain, journaled = Subject(Counted()), Subject(Counted(), journal=Journal(tmp_path / "j", ""))
    edits = [
        Add("z", "needle", 1, 1.0),
        Replace("z", "needle", 1, 1.0),
        Add("z", "item", 1, 1.0),
        Add("z", "needle", 2, 1.0),
        Add("v", "needle", 1, 1.0),
        Add("z", "needle", 1, 1.0, heads=[2]),
        *(Add("z", "needle", 1, torch.full((8,), value)) for value in (2.0, 3.0)),
        *(Add("z", Onward("needle", after), 1, 1.0) for after in (None, 4)),
    ]
    for onto in (None, "needle", "item"):
        reads = {"x": Read("attention", "answer_query", 3, onto=onto)}
        for edit in edits:
            kept, fresh = (each.run(EXAMPLES, reads, [edit])["x"].nan_to_num(-1) for each in (journaled, plain))
            assert torch.equal(kept, fresh)


def test_what_a_users_function_decides_is_never_recalled(tmp_path):
    class Scale(Edit):
        def combine(self, old, value):
            return number * old

    def force(example, output):
        return torch.tensor(number)

    plain, journaled = Subject(Counted()), Subject(Counted(), journal=Journal(tmp_path / "j", ""))
    reads, edit = {"y": Read("logits", "answer_query")}, Scale("resid_post", EVERYWHERE, 3, 0.0)
    for number in (1, 0):
        assert torch.equal(*(each.run(EXAMPLES, reads, edit)["y"] for each in (journaled, plain)))
        assert journaled.generate(EXAMPLES, Decoding(2), edit) == plain.generate(EXAMPLES, Decoding(2), edit)
        assert journaled.generate(EXAMPLES[0], Decoding(2, {0}, force)) == [(1, 1) if number else (0,)]
    number = -1
    with pytest.raises(UserError, match="force gave has the token -1"):
        plain.generate(EXAMPLES, Decoding(1, force=force))


@pytest.mark.parametrize(
    ("limits", "kept"), [({}, 5), ({"top_k": 2}, 2), ({"top_p": 0.8}, 3), ({"top_p": 0.8, "top_k": 3}, 2)]
)
def test_sampling_follows_the_truncated_softmax(limits, kept):
    shares = torch.tensor([0.5, 0.25, 0.15, 0.06, 0.04])
    drawn = choose_tokens(
        (0.7 * shares.log()).expand(2000, 1, -1), Sampling(0.7, **limits), [("", step) for step in range(2000)]
    )
    assert drawn.flatten().bincount().div(2000).tolist() == pytest.approx(
        (shares[:kept] / shares[:kept].sum()).tolist(), abs=0.03
    )
