"""Servers on loopback, in this process or in their own, and what tests read from them."""

import json
import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import httpx
from prometheus_client.parser import text_string_to_metric_families

from mtp_serve.jobs import RequestReader
from mtp_serve.server import Server, Settings, bind
from testkit.tiny import CONFIGS, END_OF_TEXT, TURN_END, write_checkpoint

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
_SPEECH = [
    "Two cities.\n</th",
    "ink>\n\nLooking.\n<tool_",
    'call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>\n<tool_call>\n',
    "<function=weather>\n<parameter=days>\n3",
    "\n</parameter>\n</function>\n</tool_call>",
]
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
    "{{ tools | tojson if tools }}{{ '<think>\n' if enable_thinking }}"
)
_ORDER = [*range(TURN_END + 1, TURN_END + 1 + len(_SPEECH)), END_OF_TEXT]
SPEECH = {
    "temperature": 0,
    "repetition_penalty": 1000,
    "logit_bias": {token: 1000 - 100 * at for at, token in enumerate(_ORDER)},
}
"""Parameters under which the speaker says each of its own tokens once, in order."""


def write_speaker(folder):
    """The tiny model, with tokens that spell out reasoning and two tool calls."""
    added = {token: {"content": text} for token, text in zip(_ORDER, _SPEECH, strict=False)}
    write_checkpoint(folder, CONFIGS["qwen3_next"])
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.7, "top_k": 50}))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    return folder


def until(condition, seconds=60, pause=0.005):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return result


class Client(httpx.Client):
    def __init__(self, url):
        super().__init__(base_url=url, timeout=300, trust_env=False)
        self.url = url

    def ask(self, path, **body):
        response = self.post(path, json=body)
        assert response.status_code == 200, response.text
        return events(response.text) if body.get("stream") else response.json()

    def metrics(self):
        """By name, and by the values of any further labels."""
        return {
            ":".join([x.name.removeprefix("vllm:"), *further(x.labels)]): x.value
            for family in text_string_to_metric_families(self.get("/metrics").text)
            for x in family.samples
        }


def further(labels):
    return [value for name, value in labels.items() if name not in ("model_name", "engine")]


def compiled():
    """What `warm_up_in_background` returns if it has left nothing to compile."""
    future = Future()
    future.set_result(None)
    return future


class Served(Client):
    """In a thread. It skips the warm-up, which would compile sizes that no test uses."""

    def __init__(self, rig, keys=(), queue_limit=8, shutdown_timeout=30, warm_up=None, **settings):
        rig.reset(k=2, slots=4, blocks=2, snapshots=16)
        self.rig = rig
        self._warm_up = warm_up
        self._listener = bind("127.0.0.1", 0)
        settings = Settings(keys, queue_limit, shutdown_timeout, access_log=False, **settings)
        self.server = Server(RequestReader(rig.llm, ["m", "alias"]), settings)
        self.thread = threading.Thread(target=self.server.run, args=[[self._listener]])
        self.port = self._listener.getsockname()[1]
        super().__init__(f"http://127.0.0.1:{self.port}")

    def __enter__(self):
        self._stack = ExitStack()
        self._stack.enter_context(
            mock.patch.object(self.rig.llm, "warm_up_in_background", self._warm_up or compiled)
        )
        self.thread.start()
        until(lambda: self.server.started and (self._warm_up or not self.server.worker.unavailable))
        return super().__enter__()

    def __exit__(self, *failure):
        super().__exit__(*failure)
        self.server.should_exit = True
        self.thread.join(60)
        self._stack.close()
        assert self.server.worker.ended(60)

    @contextmanager
    def held(self):
        """Steps wait for permits, which the semaphore gives out."""
        permits = threading.Semaphore(0)
        step = self.rig.llm.step

        def permitted(until, **options):
            permits.acquire()
            return step(until=lambda advanced: until(advanced) or True, **options)

        with mock.patch.object(self.rig.llm, "step", permitted):
            try:
                yield permits
            finally:
                permits.release(1000)


@contextmanager
def process(log, *arguments, program=("-m", "mtp_jax"), code=0):
    """The real command. Gives a client once the server is ready, and then sends SIGTERM.

    The server may still be compiling its smaller programs, until `client.wait_until_compiled()`.
    """
    command = [sys.executable, *program, "serve", *map(str, arguments), "--port", "0"]
    settings = os.environ | {"JAX_NUM_CPU_DEVICES": "8"}  # As here, to share compiled programs.
    with log.open("w") as stream, subprocess.Popen(command, stderr=stream, env=settings) as child:

        def logged(pattern):
            assert child.poll() is None, log.read_text()
            assert "Traceback" not in log.read_text(), log.read_text()
            return re.search(pattern, log.read_text())

        def wait_for(pattern):
            return until(partial(logged, pattern), 900, pause=0.1)

        try:
            with Client(wait_for(r"Ready at (\S+)")[1]) as client:
                client.child = child
                client.wait_until_compiled = partial(wait_for, "Every program is compiled")
                yield client
            child.terminate()
            assert child.wait(60) == code
            assert "Traceback" not in log.read_text()
        finally:
            child.kill()


def events(text):
    *chunks, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(chunk.removeprefix("data: ")) for chunk in chunks]


def joined(chunks):
    """The choices that a stream adds up to."""
    choices = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        choices[choice["index"]] = _added(choices.get(choice["index"]), choice)
    for choice in choices.values():
        if message := choice.pop("delta", None):
            for position, call in enumerate(message.get("tool_calls", ())):
                assert call.pop("index") == position
            content = message["content"] or (None if len(message) > 2 else "")
            choice["message"] = {"reasoning": None} | message | {"content": content}
    return [choices[index] for index in sorted(choices)]


def _added(so_far, more):
    if so_far is None or more is None:
        return more if so_far is None else so_far
    if isinstance(more, dict):
        return {key: _added(so_far.get(key), more.get(key)) for key in so_far | more}
    return so_far + more if isinstance(more, str | list) else more
