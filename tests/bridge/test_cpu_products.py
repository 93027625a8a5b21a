import pytest
import torch
from families import tiny_model

from pretrained_bridge import cpu_products
from pretrained_bridge.backend import TransformersBackend
from toylab import Add, Example, Read, Subject

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This torch has no oneDNN")
TOKENS = (3, 9, 4, 7, 5)
EXAMPLES = [Example(TOKENS, len(TOKENS), {}, {}, 0)]
LOGITS = {"logits": Read("logits", [[4]])}


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(cpu_products, "IS_FASTER", True)
    monkeypatch.setattr(cpu_products, "FEWEST_WEIGHTS", 1)
    return tiny_model("qwen2")  # It has biases.


def test_our_passes_go_through_onednn_and_give_the_stock_logits(model):
    subject = Subject(TransformersBackend(model, 64))
    with torch.profiler.profile() as ours:
        logits = subject.run(EXAMPLES, LOGITS)["logits"]
    with torch.profiler.profile() as stock:
        expected = model(torch.tensor([TOKENS])).logits

    torch.testing.assert_close(logits[0, 0], expected[0, -1], atol=1e-4, rtol=1e-4)
    calls = [{event.name for event in profile.events()} for profile in (ours, stock)]
    assert ["mkldnn::_linear_pointwise" in names for names in calls] == [True, False]
    assert ["aten::linear" in names for names in calls] == [False, True]


def test_gradients_are_those_of_plain_products(model, monkeypatch):
    def gradient():
        subject = Subject(TransformersBackend(model, 64))
        push = torch.zeros(subject.width, requires_grad=True)
        logits = subject.run(EXAMPLES, LOGITS, [Add("resid_post", [[2]], 1, push)])["logits"]
        return torch.autograd.grad(logits[..., 0].sum(), push)[0]

    through_onednn = gradient()
    monkeypatch.setattr(cpu_products, "IS_FASTER", False)
    assert through_onednn.any()
    torch.testing.assert_close(through_onednn, gradient(), atol=1e-4, rtol=1e-3)
