"""Clients that leave, stall or crowd, an engine that dies, and shutting down."""

import json
import socket
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from mtp_serve import limits
from mtp_serve.limits import MAX_BODY_BYTES
from testkit.serving import COMPLETIONS, Client, Served, compiled, events, until

LONG = {"prompt": "a", "max_tokens": 300, "ignore_eos": True, "seed": 1}
SHORT = LONG | {"max_tokens": 8}


def send(served, body, length=None):
    """A client that reads nothing, through a small buffer."""
    client = socket.socket()
    data = json.dumps(body).encode()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    client.connect(("127.0.0.1", served.port))
    headers = (
        f"host: test\r\ncontent-type: application/json\r\ncontent-length: {length or len(data)}"
    )
    client.sendall(f"POST {COMPLETIONS} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + data)
    return client


def pending(served):
    return len(served.server.worker._requests)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_everything_within_a_step(served, stream):
    llm = served.rig.llm
    idle = served.rig.llm.stats()
    with served.held() as permits:
        with send(served, LONG | {"stream": stream, "n": 6}):
            permits.release(3)
            until(lambda: llm.stats().drafts > idle.drafts)
            assert (llm.stats().running, llm.stats().waiting) == (4, 2)
        until(lambda: not pending(served))
        permits.release(1)  # For the step that had begun.
        until(lambda: not llm.has_unfinished_requests())
    assert (llm.stats().free_slots, llm.stats().free_pages) == (4, idle.free_pages)
    until(lambda: served.metrics()["request_success_total:abort"] == 6)


def test_a_slow_reader_holds_up_no_one_and_loses_nothing(served):
    body = LONG | {"stream": True, "n": 4, "logprobs": 20, "return_tokens_as_token_ids": True}
    served._listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1024)
    with send(served, body) as slow:
        until(lambda: served.metrics()["request_success_total:length"] == 4)
        assert served.ask(COMPLETIONS, **SHORT)["usage"]["completion_tokens"] == 8
        assert until(lambda: pending(served) == 1)  # Its reply is still being sent.
        text = b""
        while b"[DONE]" not in text[-20:]:
            text += slow.recv(1 << 16)
    chunks = [json.loads(x[6:]) for x in text.splitlines() if x.startswith(b"data: {")]
    assert sum(len(x["choices"][0]["logprobs"]["tokens"]) for x in chunks) == 4 * 300


def test_a_client_that_stops_reading_is_dropped(served, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STALL_SECONDS", 0.3)
    monkeypatch.setattr("mtp_serve.worker.MAX_WEIGHT", 1)
    body = LONG | {"stream": True, "n": 4, "logprobs": 20, "logit_bias": {"1": 0, "2": 0}}
    served._listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1024)
    with send(served, body):
        until(lambda: pending(served))
        until(lambda: not pending(served))
        assert served.post(COMPLETIONS, json=SHORT).status_code == 200
        until(lambda: len(served.server.server_state.connections) == 1)  # That of `served`.


@pytest.mark.parametrize("limit", ["MAX_STALL_SECONDS", "MAX_UPLOAD_SECONDS"])
def test_an_upload_that_stalls_gets_a_408_and_gives_its_room_back(served, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 0.5)
    monkeypatch.setattr("mtp_serve.middleware.MAX_UNREAD_BYTES", 150_000)
    large = SHORT | {"user": "a" * 100_000}
    with send(served, large, length=200_000) as client:
        client.settimeout(20)
        assert b" 408 " in client.recv(100)
        assert served.post(COMPLETIONS, json=large).status_code == 200


def test_a_full_queue_gets_a_429_while_the_engine_is_busy(speaker):
    with Served(speaker, queue_limit=1) as served, ThreadPoolExecutor() as pool:
        with served.held():
            first = pool.submit(served.ask, COMPLETIONS, **SHORT, n=5)
            until(lambda: pending(served))
            refused = served.post(COMPLETIONS, json=SHORT)
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
            assert served.get("/health").status_code == 200
        assert served.ask(COMPLETIONS, **SHORT, n=len(first.result()["choices"]) + 1)


def test_a_large_body_gets_a_413_before_it_is_read(served):
    with send(served, SHORT, length=MAX_BODY_BYTES + 1) as client:
        assert b" 413 " in client.recv(100)
    for content in (b" " * (MAX_BODY_BYTES + 1), iter([b" " * (1 << 20)] * 17)):
        response = served.post(COMPLETIONS, content=content)
        assert "16 MiB" in response.json()["error"]["message"]


def test_a_refused_request_takes_no_room_while_it_is_being_closed(served, monkeypatch):
    monkeypatch.setattr(served.server.worker, "close", lambda ticket: None)
    assert served.post(COMPLETIONS, json={"prompt": [[1], [10**6]], "n": 64}).status_code == 400
    assert served.post(COMPLETIONS, json=SHORT).status_code == 200


def broken(*arguments, **options):
    raise ValueError("planted")


@pytest.mark.parametrize(
    ("target", "stream"),
    [
        ("mtp_jax.LLM.tokenize", False),
        ("mtp_jax.LLM.prepare_request", False),
        ("mtp_jax.engine.engine.Engine.add", True),
        ("mtp_serve.routes.completions.TextAnswer._choice", False),
        ("mtp_serve.routes.completions.TextAnswer._choice", True),
    ],
)
def test_a_bug_of_ours_gets_a_500_and_a_logged_traceback(served, caplog, target, stream):
    """It is a ValueError, as an InputError is too, and the server goes on serving."""
    with mock.patch(target, broken):
        response = served.post(COMPLETIONS, json=SHORT | {"stream": stream})
    begun = stream and "TextAnswer" in target
    assert response.status_code == (200 if begun else 500)
    error = (events(response.text)[-1] if begun else response.json())["error"]
    assert (error["code"], error["message"]) == (500, "the server failed: ValueError")
    until(lambda: "in broken\n" in caplog.text and "ValueError: planted" in caplog.text)
    with Client(served.url) as client:  # Uvicorn closes the connection that failed.
        assert client.ask(COMPLETIONS, **SHORT)["usage"]["completion_tokens"] == 8


def test_when_the_engine_dies_everyone_is_told(served, monkeypatch):
    with ThreadPoolExecutor() as pool:
        with served.held():
            request = served.build_request("POST", COMPLETIONS, json=LONG | {"stream": True})
            streamed = served.send(request, stream=True)  # It returns once the stream has begun.
            waiting = pool.submit(served.post, COMPLETIONS, json=LONG | {"n": 5})
            until(lambda: pending(served) == 2)
            monkeypatch.setattr(served.rig.runner, "decode", lambda batch: 1 / 0)
        replies = [waiting.result(), served.get("/health"), served.post(COMPLETIONS, json=SHORT)]
    assert [reply.status_code for reply in replies] == [503] * 3
    for body in [*(reply.json() for reply in replies), events(streamed.read().decode())[-1]]:
        assert "ZeroDivisionError" in body["error"]["message"]


def test_a_request_that_turns_nan_gets_an_error_and_the_rest_go_on(served, monkeypatch):
    weights = served.rig.runner.weights
    table = np.array(weights["embed_tokens.weight"])
    table[ord("z")] = np.nan
    monkeypatch.setitem(weights, "embed_tokens.weight", table)
    assert "NaN" in served.post(COMPLETIONS, json={"prompt": "z"}).json()["error"]["message"]
    assert "NaN" in served.ask(COMPLETIONS, prompt="z", stream=True)[-1]["error"]["message"]
    assert served.ask(COMPLETIONS, **SHORT)["choices"][0]["finish_reason"] == "length"
    assert served.metrics()["corrupted_requests_total"] == 2


def test_health_is_ready_only_after_the_warm_up(speaker):
    warm = threading.Event()
    with Served(speaker, warm_up=lambda: warm.wait(60) and compiled()) as served:
        for early in (served.get("/health"), served.post(COMPLETIONS, json=SHORT)):
            assert (early.status_code, "warming up" in early.text) == (503, True)
        warm.set()
        until(lambda: served.get("/health").status_code == 200)


def test_a_failed_warm_up_ends_the_server(speaker):
    with Served(speaker, warm_up=lambda: 1 / 0) as served:
        served.thread.join(30)
        assert (served.thread.is_alive(), served.server.worker.failed) == (False, True)


def test_a_failure_in_the_background_is_logged_and_the_server_goes_on(speaker, caplog):
    compiling = Future()
    with Served(speaker, warm_up=lambda: compiling) as served:
        until(lambda: served.get("/health").status_code == 200)
        compiling.set_exception(ValueError("planted"))
        until(lambda: "failed to compile" in caplog.text and "ValueError: planted" in caplog.text)
        assert served.ask(COMPLETIONS, **SHORT)["usage"]["completion_tokens"] == 8


def test_shutting_down_does_not_wait_for_the_compiler(speaker):
    """`serve` leaves through `os._exit` unless the worker has ended."""
    compiling = Future()
    with Served(speaker, warm_up=lambda: compiling) as served:
        until(lambda: served.get("/health").status_code == 200)
        served.server.should_exit = True
        served.thread.join(30)
        assert (served.server.worker.ended(30), compiling.cancelled()) == (False, True)


@pytest.mark.parametrize(("seconds", "status"), [(30, 200), (0, 503)])
def test_shutting_down_drains_until_the_timeout(speaker, seconds, status):
    with Served(speaker, shutdown_timeout=seconds) as served, ThreadPoolExecutor() as pool:
        with served.held():
            reply = pool.submit(served.post, COMPLETIONS, json=SHORT | {"n": 5})
            until(lambda: pending(served))
            served.server.should_exit = True
            until(lambda: served._listener.fileno() < 0 and (seconds or reply.done()))
        assert reply.result().status_code == status
