"""`hf.url` against a server on loopback that counts the records itself."""

import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pandas as pd
import pytest
from families import tiny_tokenizer
from support import analyze, refusal_of

KEY = "secret-key-1234"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(body)
            server.keys.add(self.headers["Authorization"])
            number, server.open = len(server.requests), server.open + 1
            server.most_open = max(server.most_open, server.open)
        time.sleep(server.delay)
        status, reply = server.answer(number, body) if self.path == "/v1/chat/completions" else (404, "no such path")
        with server.lock:
            server.open -= 1
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


def counting(number, body):
    """Right up to two records; then wrong, unparsable, and cut off."""
    count = len(re.findall("received a score", body["messages"][-1]["content"]))
    message = {"content": {3: "Total: 30", 4: "Four."}.get(count, f"Total: {count}")}
    if body["chat_template_kwargs"]["enable_thinking"]:
        message["reasoning_content"] = "Total: 99"
    return 200, {"choices": [{"message": message, "finish_reason": "length" if count == 5 else "stop"}]}


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("TOYLAB_API_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr("tenacity.nap.time", type("Clock", (), {"sleep": staticmethod(lambda _: None)}))
    tiny_tokenizer().save_pretrained(tmp_path / "tokenizer")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(
            lock=threading.Lock(), requests=[], keys=set(), open=0, most_open=0, delay=0, answer=counting
        )
        server.handle_error = lambda *_: None
        server.arguments = [
            *("hf.name=served", f"hf.url=http://127.0.0.1:{server.server_port}/v1", f"out={tmp_path / 'out'}"),
            *(f"hf.reference_tokenizer={tmp_path / 'tokenizer'}", "task.lengths=[300]", "task.counts=[1,2,3,4,5]"),
            *("task.seeds=4", "study=behavior"),
        ]
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server
        server.shutdown()


def test_outcomes_are_told_apart_and_the_key_is_not_stored(server, tmp_path):
    server.delay = 0.02
    analyze(*server.arguments, "mode=[nonthinking,thinking]", "hf.concurrency=2", "hf.thinking.temperature=0.6")
    rows = pd.read_csv(tmp_path / "out/behavior.csv")
    outcomes = rows.groupby("count")[["correct", "error_wrong", "error_unparsable", "error_truncated"]].sum()
    assert outcomes.to_numpy().tolist() == [[8, 0, 0, 0], [8, 0, 0, 0], [0, 8, 0, 0], [0, 0, 8, 0], [0, 0, 0, 8]]
    assert (server.most_open, server.keys) == (2, {f"Bearer {KEY}"})
    assert {(r["temperature"], r["max_tokens"]) for r in server.requests} == {(0, 64), (0.6, 4096)}
    assert not any(KEY.encode() in path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())


def test_a_job_outlives_passing_failures_and_resumes_after_a_lasting_one(server, tmp_path):
    server.answer = lambda number, body: (503, "busy") if number in (2, 3) or number > 12 else counting(number, body)
    assert "answered 503" in refusal_of(analyze, *server.arguments, "hf.retries=2", "hf.concurrency=1")
    assert len((tmp_path / "out/in_progress/behavior-nonthinking.jsonl").read_text().splitlines()) == 8
    server.answer, server.requests = counting, []
    analyze(*server.arguments)
    assert len(server.requests) == 10 and not (tmp_path / "out/in_progress").exists()
    assert sorted(pd.read_csv(tmp_path / "out/behavior.csv")["input"]) == list(range(20))


@pytest.mark.parametrize(
    ("answer", "delay", "arguments", "message"),
    [
        (lambda *_: (401, f"bad key {KEY}"), 0, [], r"answered 401: .bad key \[key\].*TOYLAB_API_KEY"),
        (lambda *_: (200, {"object": "list"}), 0, [], "did not send a chat completion"),
        (counting, 0.3, ["hf.timeout=0.05", "hf.retries=1"], "No answer .*ReadTimeout"),
        (
            lambda n, body: counting(n, body | {"chat_template_kwargs": {"enable_thinking": False}}),
            0,
            ["mode=thinking"],
            "did nothing",
        ),
    ],
)
def test_a_failure_is_one_line_and_never_a_wrong_answer(server, tmp_path, answer, delay, arguments, message):
    server.answer, server.delay = answer, delay
    assert re.search(message, refusal_of(analyze, *server.arguments, *arguments))
    assert not (tmp_path / "out/behavior.csv").exists()
