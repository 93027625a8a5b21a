"""`hf.url` against a server on loopback that counts the records itself."""

import json
import re
import threading
import time
from email.utils import formatdate
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pandas as pd
import pytest
from families import tiny_tokenizer
from support import analyze, refusal_of

from pretrained_bridge.models import RemoteModel
from pretrained_bridge.server import CharacterTokenizer, Server
from pretrained_bridge.settings import HfSettings, ThinkingSettings
from pretrained_bridge.signature import QUESTIONS
from toylab.errors import UserError
from toylab.subject.journal import Journal
from toylab.tasks.example import Example
from toylab.tasks.task import GREEDY, Decoding, Sampling

STANDARD = {"model", "messages", "max_tokens", "temperature", "top_p", "seed"}
KEY = "secret-key-1234"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(200, {"data": [{"id": "served", "created": time.time(), "root": self.server.root}]})

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = body["messages"][-1]["content"]
        usage = {"prompt_tokens": server.reads(len(prompt) // 4 + 9)}
        if prompt in QUESTIONS:
            return self.send(*server.signs(prompt))
        if body["max_tokens"] == 1:
            server.longer_prompts += 1
            return self.send(*completion(usage=usage, model=None)) if usage["prompt_tokens"] else self.send(400, "long")
        with server.lock:
            server.requests.append(body)
            server.keys.add(self.headers["Authorization"])
            number, server.open = len(server.requests), server.open + 1
            server.most_open = max(server.most_open, server.open)
        time.sleep(server.delay)
        status, reply, *headers = (
            server.answer(number, body) if self.path == "/v1/chat/completions" else (404, "no such path")
        )
        with server.lock:
            server.open -= 1
        if status == 200:
            reply = reply | {"usage": usage | reply.get("usage", {})}
        return self.send(status, reply, *headers)

    def send(self, status, reply, *headers):
        self.send_response(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


def counting(number, body):
    """Right up to two records; then wrong, unparsable, and cut off."""
    count = len(re.findall("received a score", body["messages"][-1]["content"]))
    message = {"content": {3: "Total: 30", 4: "Four."}.get(count, f"Total: {count}")}
    if body.get("chat_template_kwargs", {}).get("enable_thinking"):
        message["reasoning_content"] = "Total: 99"
    return completion(message, "length" if count == 5 else "stop")


def completion(message=None, finish_reason="stop", **fields):
    choice = {"message": message or {"content": "Total: 1"}, "finish_reason": finish_reason}
    return 200, {"model": "served", "choices": [choice]} | fields


def ask(url, journal, text="?", mode="nonthinking", sampling=GREEDY, **hf):
    """The text of one reply, and the notes on it."""
    generator = Server(HfSettings("served", url=url, **hf), mode, journal)
    prompt = Example(tuple(map(ord, text)), len(text), {}, {}, 7)
    (output,) = generator.generate([prompt], Decoding(64, sampling=sampling))
    return "".join(CharacterTokenizer().pieces(output)), " ".join(generator.notes)


@pytest.fixture
def server(tmp_path, monkeypatch, undrawn):
    monkeypatch.setenv("TOYLAB_API_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    waits = []
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=waits.append))
    tiny_tokenizer().save_pretrained(tmp_path / "tokenizer")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(
            lock=threading.Lock(), requests=[], keys=set(), open=0, most_open=0, delay=0, answer=counting, waits=waits
        )
        vars(server).update(root="weights", reads=int, longer_prompts=0, signs=lambda _: completion(model=None))
        server.handle_error = lambda *_: None
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.ask = partial(ask, server.url, Journal(tmp_path / "journal", ""))
        server.arguments = [
            *("hf.name=served", f"hf.url={server.url}", f"out={tmp_path / 'out'}"),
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
    outputs = pd.read_json(tmp_path / "out/behavior_outputs.jsonl", lines=True)
    assert set(outputs["prompt"]) == {request["messages"][-1]["content"] for request in server.requests}
    assert not any(KEY.encode() in path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())


def test_a_job_outlives_passing_failures_and_resumes_after_a_lasting_one(server, tmp_path):
    server.answer = lambda number, body: (503, "busy") if number in (2, 3) or number > 12 else counting(number, body)
    assert "answered 503" in refusal_of(analyze, *server.arguments, "hf.retries=2", "hf.concurrency=1")
    assert len((tmp_path / "out/in_progress/behavior-nonthinking.jsonl").read_text().splitlines()) == 8
    server.answer, server.requests = counting, []
    analyze(*server.arguments)
    assert len(server.requests) == 10 and not (tmp_path / "out/in_progress").exists()
    assert sorted(pd.read_csv(tmp_path / "out/behavior.csv")["input"]) == list(range(20))


def test_the_report_names_the_model_that_answered(server, tmp_path):
    server.answer = lambda *_: completion(model="small.gguf", finish_reason="length", usage={"completion_tokens": 9})
    assert "answers as small.gguf, and not as served" in refusal_of(analyze, *server.arguments)
    assert not (tmp_path / "out/behavior.csv").exists()
    analyze(*server.arguments, "hf.served_name=small.gguf", "task.counts=[1]")
    report = (tmp_path / "out/report.html").read_text()
    assert "small.gguf" in report and not re.search(r"[>: ]served[<\s]", report)
    assert "Its context may be too short" in report and server.requests[-1]["model"] == "small.gguf"


@pytest.mark.parametrize(
    ("answer", "options", "message"),
    [
        ((401, f"bad key {KEY}"), {}, r"answered 401: .bad key \[key\].*TOYLAB_API_KEY"),
        ((400, "The prompt is too long."), {}, "answered 400: .The prompt is too long"),
        ((429, "Slow down.", ("Retry-After", "86400")), {}, "a wait of 86,400 s"),
        ((200, {"object": "list"}), {}, "did not send a chat completion"),
        (completion(finish_reason="abort"), {}, "finish_reason: abort"),
        (completion(finish_reason="content_filter"), {}, "did not finish"),
        (completion(finish_reason=None), {}, "did not finish"),
        (completion(model="another"), {}, "hf.served_name=another"),
        (completion({"reasoning_content": "Hm."}, "length"), {}, "reasons although"),
        (completion({"content": "<|channel>thought\nHm."}), {"mode": "bullet"}, "reasons although"),
    ],
)
def test_a_failure_is_named_and_never_kept(server, answer, options, message):
    server.answer = lambda *_: answer
    with pytest.raises(UserError, match=message):
        server.ask(retries=1, **options)
    server.answer = lambda *_: completion({"content": "<think>\n\n</think>Total: 2"})
    assert server.ask(**options) == ("<think>\n\n</think>Total: 2", "")


def test_a_slow_server_and_one_that_never_thinks_are_refused(server):
    server.answer = lambda *_: completion()
    with pytest.raises(UserError, match="did nothing"):
        server.ask(mode="thinking")
    server.delay = 0.3
    with pytest.raises(UserError, match=r"No answer .*ReadTimeout"):
        server.ask(timeout=0.05, retries=1)


def test_an_aborted_reply_is_asked_for_again(server):
    server.answer = lambda number, _: completion({"content": f"Total: {number}"}, "abort" if number < 3 else "stop")
    assert server.ask()[0] == server.ask()[0] == "Total: 3"


@pytest.mark.parametrize("header", [lambda: "90", lambda: formatdate(time.time() + 90, usegmt=True)])
def test_retry_after_is_honoured(server, header):
    server.answer = lambda number, _: (429, "busy", ("Retry-After", header())) if number == 1 else completion()
    server.ask()
    assert server.waits == [pytest.approx(90, abs=10)]


@pytest.mark.parametrize("refusal", ["Unrecognized argument: {}", "Bad request."])
def test_a_strict_server_gets_only_what_it_takes_and_never_another_experiment(server, refusal):
    def strict(_, body):
        extra = sorted(set(body) - STANDARD)
        return (400, refusal.format(extra[0])) if extra else completion()

    server.answer = strict
    text, notes = server.ask()
    assert text == "Total: 1" and "repetition_penalty" in notes and "chat_template_kwargs" in notes
    for options in ({"mode": "thinking"}, {"sampling": Sampling(0.6, top_k=20)}):
        with pytest.raises(UserError, match="answered 400"):
            server.ask(**options)


def test_only_the_field_that_is_refused_is_dropped(server):
    refusal = (400, "chat_template is not supported for this tokenizer.")
    server.answer = lambda _, body: refusal if "chat_template_kwargs" in body else completion(model=None)
    assert "was not checked" in server.ask()[1]
    assert server.requests[-1]["repetition_penalty"] == 1 and server.requests[-1]["skip_special_tokens"] is False
    server.requests.clear()
    server.ask("paired", thinking=ThinkingSettings(name="reasoner"))
    assert len(server.requests) == 1


@pytest.mark.parametrize("cut_to", [2050, 4096])
@pytest.mark.parametrize("tokens", [4200, 10_000])
def test_a_server_that_cuts_prompts_is_refused(server, tmp_path, cut_to, tokens):
    """Its context has 4,096 tokens. It keeps all that fit, or half."""
    server.reads = lambda count: count if count <= 4096 else cut_to
    generator = Server(HfSettings("served", url=server.url), "nonthinking", Journal(tmp_path / "journal", ""))

    def generate(*lengths):
        return generator.generate([Example((97,) * 4 * n, 4 * n, {}, {}, 0) for n in lengths], Decoding(64))

    generate(3000)
    generate(*range(2990, 3010), 500)
    assert server.longer_prompts == 1 and not generator.notes
    for _ in range(2):
        with pytest.raises(UserError, match=f"read {cut_to:,} tokens .* cuts prompts short"):
            generate(tokens)


def test_a_server_that_rejects_a_longer_prompt_cut_nothing_and_one_that_does_not_count_is_noted(server):
    server.reads = lambda count: count if count < 20 else None
    assert server.ask("short") == ("Total: 0", "")
    assert "does not say how many tokens it read" in server.ask("long enough to have no count " * 2)[1]


def test_results_are_not_reused_from_another_model_of_the_same_name(server, tmp_path):
    def correct():
        analyze(*server.arguments, "task.counts=[1]")
        return pd.read_csv(tmp_path / "out/behavior.csv")["correct"].mean()

    assert correct() == correct() == 1 and len(server.requests) == 4
    server.answer = server.signs = lambda *_: completion({"content": "Total: 7"})
    assert correct() == 0


def test_a_servers_identity_outlasts_rounding_and_no_change_of_weights(server, tmp_path):
    def identity(shift=0.0, words="abcdefgh", parts_in=QUESTIONS):
        def signs(question):
            own = words if question in parts_in else "abcdefgh"
            status, reply = completion({"content": own})
            reply["choices"][0]["logprobs"] = {"content": [{"token": word, "logprob": shift - 1} for word in own]}
            return status, reply

        server.signs = signs
        return RemoteModel(HfSettings("served", url=server.url), "bullet", tmp_path / "journal").identity()

    first = identity()
    assert identity(0.02) == identity(words="abcXYZ", parts_in=QUESTIONS[:1]) == first
    assert len({first, identity(0.2), identity(words="aXYZ")}) == 3
    assert identity() == first
    server.root = "other weights"
    assert identity() != first
