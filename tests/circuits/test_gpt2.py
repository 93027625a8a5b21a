"""Discovery finds the heads that the literature reports in GPT-2. It needs the download, and some minutes."""

import os

import pytest

import toylab
from examples.gpt2_circuits import indirect_objects, induction
from pretrained_bridge import load_pretrained

pytestmark = pytest.mark.skipif(not os.environ.get("TOYLAB_GPT2"), reason="set TOYLAB_GPT2=1 to download GPT-2")


@pytest.fixture(scope="module")
def gpt2():
    return load_pretrained("openai-community/gpt2")


def from_zero(name):
    return toylab.Head(*(int(number) + 1 for number in name.split(".")))


def at_the_last_token(circuit, names):
    return circuit.nodes.set_index("node").loc[[f"{from_zero(name)}@last" for name in names]]


def test_induction_heads(gpt2):
    circuit = toylab.find_circuit(gpt2.subject, *induction(gpt2, 40), controls=0)
    assert circuit.faithfulness == pytest.approx(1, abs=0.2)
    heads = ["5.1", "5.5", "6.9", "7.2", "7.10"]
    assert set(map(from_zero, heads)) <= set(circuit.heads[:15])
    assert at_the_last_token(circuit, heads)["role"].str.startswith("induction").all()


def test_name_movers_and_negative_name_movers(gpt2):
    circuit = toylab.find_circuit(gpt2.subject, *indirect_objects(gpt2, 40), controls=0)
    movers, negative = ["9.6", "9.9", "10.0"], ["10.7", "11.10"]
    assert circuit.faithfulness == pytest.approx(1, abs=0.2)
    assert set(map(from_zero, movers + negative)) <= set(circuit.heads[:12])
    assert (at_the_last_token(circuit, movers)["role"] == "attends to object; promotes the answer").all()
    assert (at_the_last_token(circuit, negative)["role"] == "attends to object; suppresses the answer").all()
