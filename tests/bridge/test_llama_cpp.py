"""`hf.url` against the real llama.cpp server on loopback, with a model of the test's own that always counts two."""

import shutil
import socket
import subprocess
import time
from itertools import pairwise

import httpx
import numpy as np
import pandas as pd
import pytest
from families import tiny_tokenizer
from support import analyze, refusal_of

from pretrained_bridge.client import Client
from pretrained_bridge.models import RemoteModel
from pretrained_bridge.settings import HfSettings
from pretrained_bridge.signature import Signature

gguf = pytest.importorskip("gguf")
pytestmark = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp's llama-server is not on the PATH")

WIDTH = 32
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "Total:", "\u25812"]
REPLY = ["<0x0A>", "Total:", "\u25812", "</s>"]
"""Each of these tokens is followed by the next, and a prompt ends with the first."""
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>\n{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}{{ '<assistant>\n' }}{% endif %}"
)


def write_model(path):
    """A Llama whose one block adds nothing, so that the last token alone decides the next."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(4096)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    writer.add_token_scores([0.0] * len(TOKENS))
    kinds = gguf.TokenType
    writer.add_token_types([kinds.UNKNOWN, *[kinds.CONTROL] * 2, *[kinds.BYTE] * 256, *[kinds.NORMAL] * 2])
    writer.add_chat_template(TEMPLATE)

    embedding, output = np.zeros((2, len(TOKENS), WIDTH), np.float32)
    for place, (token, following) in enumerate(pairwise(REPLY)):
        embedding[TOKENS.index(token), place] = 1
        output[TOKENS.index(following), place] = 10
    writer.add_tensor("token_embd.weight", embedding)
    writer.add_tensor("output.weight", output)
    for norm in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{norm}.weight", np.ones(WIDTH, np.float32))
    for matrix in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{matrix}.weight", np.zeros((WIDTH, WIDTH), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The arguments of an analysis that asks the server for a model that it does not have."""
    folder = tmp_path_factory.mktemp("llama")
    write_model(folder / "two.gguf")
    tiny_tokenizer().save_pretrained(folder)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = f"llama-server --model two.gguf --host 127.0.0.1 --port {port} --threads 1 --parallel 1 --ctx-size 2048"
    log = folder / "log"
    with (
        log.open("w") as file,
        subprocess.Popen(command.split(), cwd=folder, stdout=file, stderr=file) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("NO_PROXY", "127.0.0.1")
        try:
            deadline = time.monotonic() + 120
            while not is_ready(port):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
            yield [
                *(
                    "hf.name=zai-org/GLM-4-9B-0414",
                    f"hf.url=http://127.0.0.1:{port}/v1",
                    f"hf.reference_tokenizer={folder}",
                ),
                *("task.lengths=[150]", "task.counts=[1,2]", "task.seeds=2", "study=behavior"),
            ]
        finally:
            server.terminate()


def is_ready(port):
    try:
        return httpx.get(f"http://127.0.0.1:{port}/health").is_success
    except httpx.TransportError:
        return False


def test_replies_are_scored_only_under_the_name_of_the_model_that_gave_them(served, tmp_path, undrawn):
    assert "answers as two.gguf, and not as zai-org/GLM-4" in refusal_of(analyze, *served, f"out={tmp_path}")
    sampled = ["mode=[nonthinking,thinking]", "hf.thinking.prompted=true", "hf.thinking.temperature=0.6"]
    analyze(*served, "hf.served_name=two.gguf", *sampled, f"out={tmp_path}")
    rows = pd.read_json(tmp_path / "behavior_outputs.jsonl", lines=True)
    assert list(rows["output"]) == ["Total: 2"] * 8 and list(rows["correct"]) == list(rows["count"] == 2)
    report = (tmp_path / "report.html").read_text()
    assert "two.gguf" in report and "does not take" not in report and "does not say" not in report
    assert report.count("GLM") == report.count("hf.name=zai-org/GLM")  # Only in the command that made it.


def test_the_same_model_keeps_its_identity(served, tmp_path):
    hf = HfSettings("two.gguf", url=served[1].removeprefix("hf.url="))
    signature = Signature.asked_of(Client(hf, "two.gguf"))
    assert all(signature.tokens) and signature.listed["n_params"]
    assert len({RemoteModel(hf, "bullet", tmp_path / "journal").identity() for _ in range(2)}) == 1


@pytest.mark.parametrize(
    ("argument", "message"), [("task.lengths=[1500]", "answered 400.*context"), ("mode=thinking", "did nothing")]
)
def test_what_the_server_cannot_do_is_refused(served, tmp_path, argument, message):
    with pytest.raises(SystemExit, match=message):
        analyze(*served, "hf.served_name=two.gguf", argument, f"out={tmp_path}")
