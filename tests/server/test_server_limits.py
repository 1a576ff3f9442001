"""A request past a limit is refused before the work is done, and none runs on the event loop."""

import json
import signal
import threading
import time
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtp_jax import LLM
from mtp_serve import limits, middleware, schema, sending, worker
from mtp_serve.bodies import parse_body
from mtp_serve.errors import ApiError
from mtp_serve.routes.completions import TextAnswer
from testkit.rig import LIMIT
from testkit.serving import CHAT, COMPLETIONS, HELLO, process, until

JSON = {"content-type": "application/json"}
MANY = {"prompt": [[1] * 300] * 8, "n": 128, "echo": True, "max_tokens": 0}
TOO_MUCH = {
    "keys": lambda: {"metadata": dict.fromkeys(range(limits.MAX_KEYS), 0)},
    "values": lambda: {"metadata": [0] * (limits.MAX_VALUES + 1)},
    "arrays and objects": lambda: {"metadata": [[]] * limits.MAX_CONTAINERS},
    "not integers": lambda: {"metadata": [0.5] * (limits.MAX_DECIMALS + 1)},
    "levels of nesting": lambda: {"metadata": json.loads("[" * 128 + "]" * 128)},
    "digits": lambda: {"metadata": 10**100},
    "entries of logit_bias": lambda: {
        "prompt": ["a"] * 1024,
        "logit_bias": dict.fromkeys(range(1025), 1),
    },
    "allowed_token_ids": lambda: {"prompt": ["a"] * 2, "allowed_token_ids": [1] * (1 << 20)},
    "log-probabilities in the answer": lambda: MANY | {"logprobs": 20},
    "tokens times entries": lambda: {
        "prompt": ["a"] * 8,
        "n": 128,
        "logprobs": 20,
        "max_tokens": 99,
    },
    "16384 characters": lambda: {"stop": "a" * (limits.MAX_STOP_CHARACTERS + 1)},
}


@pytest.mark.parametrize("cause", TOO_MUCH)
def test_a_body_past_a_limit_is_refused_before_any_request_is_made(served, cause):
    with mock.patch.object(LLM, "prepare_request") as prepare:
        response = served.post(COMPLETIONS, json={"prompt": "a"} | TOO_MUCH[cause]())
    assert (response.status_code, prepare.called) == (400, False)
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize("path", [CHAT, "/v1/responses", "/v1/messages/count_tokens", "/tokenize"])
def test_every_route_has_the_limits_on_json(served, path):
    response = served.post(path, json=TOO_MUCH["levels of nesting"]())
    assert "levels of nesting" in response.json()["error"]["message"]


def test_punctuation_in_strings_is_not_counted():
    text = '\\"[{:,\\' * (1 << 18)
    body = json.dumps({"prompt": text}).encode()
    assert parse_body(schema.Completion, body, "application/json; charset=utf-8").prompt == text
    with pytest.raises(ApiError, match="application/json"):
        parse_body(schema.Completion, body, "text/plain")


def test_a_chat_with_no_limit_of_its_own_stops_at_the_most_logprobs(served, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LOGPROBS", 30)
    reply = served.ask(CHAT, messages=HELLO, logprobs=True, top_logprobs=2, ignore_eos=True)
    assert reply["usage"]["completion_tokens"] == 10 < LIMIT


def test_requests_that_together_hold_too_much_get_a_429(served, monkeypatch):
    monkeypatch.setattr(worker, "MAX_WEIGHT", 300)
    heavy = {"prompt": "a", "logit_bias": dict.fromkeys(range(200), 0), "stream": True}
    with served.held(), served.stream("POST", COMPLETIONS, json=heavy):
        assert served.post(COMPLETIONS, json=heavy).status_code == 429
    until(lambda: not served.server.worker._requests)  # The server has seen the client leave.

    monkeypatch.setattr(middleware, "MAX_UNREAD_BYTES", 150_000)
    statuses = [
        served.post(COMPLETIONS, json={"prompt": "a", "user": "a" * size}).status_code
        for size in (100_000, 100_000, 200_000, 100_000)
    ]
    assert statuses == [200, 200, 429, 200]


@pytest.mark.parametrize("stream", [False, True])
def test_an_answered_request_does_not_count_against_the_next(served, monkeypatch, stream):
    close = worker.Worker.close

    def close_late(self, request):
        time.sleep(0.2)  # A client that has its whole answer by now would win the race.
        close(self, request)

    monkeypatch.setattr(worker.Worker, "close", close_late)
    served.ask(COMPLETIONS, prompt="a", max_tokens=2, stream=stream)
    assert not served.server.worker._requests


@pytest.mark.parametrize("stream", [False, True])
def test_reading_compiling_and_writing_run_beside_the_loop_and_the_engine(served, stream):
    threads = set()

    def noting(function):
        def noted(*arguments, **options):
            threads.add(threading.current_thread().name.partition("_")[0])
            return function(*arguments, **options)

        return noted

    with (
        mock.patch("mtp_serve.app.parse_body", noting(parse_body)),
        mock.patch.object(LLM, "prepare_request", noting(LLM.prepare_request)),
        mock.patch.object(TextAnswer, "_choice", noting(TextAnswer._choice)),
    ):
        body = MANY | {"prompt": [1] * 300, "n": 1, "logprobs": 1, "guided_regex": "a+"}
        served.ask(COMPLETIONS, **body, stream=stream)
    assert threads == {"reader", "writer"}


LEAVES = st.none() | st.integers() | st.text(max_size=2)
KEYS = st.sampled_from(["finish_reason", "a", 1])
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner))


@given(VALUES)
def test_json_in_pieces_is_the_same_json(value):
    with mock.patch.multiple(sending, _ITEMS_AT_ONCE=2, _CHUNK_CHARACTERS=3):
        chunks = sending.in_chunks(sending.in_pieces(value))
    assert b"".join(chunks).decode() == sending.encode(value)


STUCK = """
import ctypes, mtp_jax, mtp_serve.server, concurrent.futures, time
from mtp_jax.cli.main import main
mtp_jax.LLM.warm_up_in_background = lambda self: concurrent.futures.Future()
mtp_jax.LLM.tokenize = lambda *arguments, **options: time.sleep(999)
mtp_serve.server._GRACE_SECONDS = 1
if {loop_too}:
    mtp_serve.server.Server.shutdown = lambda *arguments, **options: ctypes.PyDLL(None).pause()
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("loop_too", "code"), [(False, 0), (True, -signal.SIGALRM)])
def test_sigterm_ends_a_server_that_is_stuck(checkpoint, tmp_path, loop_too, code):
    program = "-c", STUCK.format(loop_too=loop_too)
    flags = checkpoint("qwen3_next"), "--shutdown-timeout", 1
    with process(tmp_path / "log", *flags, program=program, code=code) as server:
        with pytest.raises(Exception, match="timed out"):
            server.post("/tokenize", json={"prompt": "a"}, timeout=0.3)
        assert server.get("/health").status_code == 200


def test_a_flood_of_special_tokens_is_refused_before_it_is_marked(served):
    messages = [{"role": "user", "content": "<|im_end|>" * 70_000}] * 2
    response = served.post("/v1/chat/completions", json={"messages": messages})
    assert (response.status_code, "special tokens" in response.text) == (400, True)
