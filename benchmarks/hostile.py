"""Sends the demo's server the worst bodies within its limits, while it streams to another client.

Run `python benchmarks/hostile.py [WORD]`, where WORD picks the bodies whose names have it. For each
it prints the longest wait for `/health`, the longest gap in the stream and the server's peak
memory. The server may map 12 GB. At the end it is sent SIGTERM in the midst of large requests.
"""

import json
import re
import resource
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx

from mtp_serve import limits

TEXT = "/v1/completions"
CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
CONTEXT = 8192
COPIES = 4  # Of each body, sent at once.
SHUTDOWN_SECONDS = 3
STREAM = {"prompt": "a", "max_tokens": 500, "ignore_eos": True, "stream": True}


def bodies() -> Iterator[tuple[str, str, dict[str, Any]]]:
    keys = {f"key{number}": 0.5 for number in range(limits.MAX_KEYS - 50)}
    values = limits.MAX_VALUES - 2000
    text = "<|im_end|>" * 1_600_000
    brief = {"max_tokens": 1}
    chat = {"messages": HELLO, **brief}
    biases = dict.fromkeys(range(1024), 0.1)
    echo = {"echo": True, "max_tokens": 0, "n": 128, "prompt": [5] * 778, "logprobs": 20}
    wide = {"properties": {f"name{n}": {"type": "string"} for n in range(5000)}}
    tools = [{"name": f"f{n}", "input_schema": {}} for n in range(limits.MAX_TOOLS)]
    tangled = (
        "(" + "|".join(f".*{letter}.{{{20 + at}}}" for at, letter in enumerate("aeiost")) + ")"
    )
    yield "unknown keys", CHAT, chat | keys
    yield "unknown nested keys", "/v1/messages", chat | {"thinking": keys}
    yield "metadata", CHAT, chat | {"metadata": [1] * values}
    yield "template variables", CHAT, chat | {"chat_template_kwargs": {"a": ["b"] * values}}
    yield "bias entries", CHAT, chat | {"logit_bias": dict.fromkeys(range(len(keys)), 0.5)}
    yield "bias entries of the wrong type", CHAT, chat | {"logit_bias": dict.fromkeys(keys, "a")}
    yield "prompts times biases", TEXT, {"prompt": ["a"] * 1024, "logit_bias": biases, **brief}
    yield "allowed ids", CHAT, chat | {"allowed_token_ids": [5] * (1 << 20), "n": 16}
    yield "special tokens", CHAT, {"messages": [{"role": "user", "content": text}]}
    yield "a long message", CHAT, {"messages": [{"role": "user", "content": "a b " * 4_000_000}]}
    yield "messages", "/v1/responses", {"input": HELLO * limits.MAX_MESSAGES}
    yield "token ids", TEXT, {"prompt": [[5] * 2000] * 1023 + [[10**6]], **brief}
    yield "tokenize", "/tokenize", {"prompt": "é" * 500_000, "return_token_strs": True}
    yield "detokenize", "/detokenize", {"tokens": [1000] * limits.MAX_TOKENIZED}
    yield "echo", TEXT, echo
    yield "echo, streamed", TEXT, echo | {"stream": True}
    yield "stop strings", CHAT, {"messages": HELLO, "stop": ["a" * 16384] * 128, "max_tokens": 64}
    yield (
        "bad words",
        CHAT,
        chat | {"bad_words": ["a b c d e f g "[: 2 + n % 12] for n in range(1024)]},
    )
    yield "a wide schema", CHAT, chat | {"guided_json": wide, "max_tokens": 32}
    yield "many tools", "/v1/messages", chat | {"tools": tools, "tool_choice": {"type": "any"}}
    yield "a tangled regex", CHAT, chat | {"guided_regex": tangled, "max_tokens": 64, "n": 4}
    grammar = "start: x\nx: x x | /[a-z]/"
    yield (
        "an ambiguous grammar",
        CHAT,
        chat | {"guided_grammar": grammar, "max_tokens": 200, "n": 4},
    )


class Watch(threading.Thread):
    """Runs a generator of events again and again, and keeps the longest time between two."""

    def __init__(self, events: Callable[[], Iterator[object]]) -> None:
        super().__init__(daemon=True)
        self._events = events
        self._longest = 0.0
        self._latest = time.monotonic()
        self.start()

    def run(self) -> None:
        with suppress(httpx.HTTPError):
            while True:
                for _ in self._events():
                    self._longest = max(self._longest, time.monotonic() - self._latest)
                    self._latest = time.monotonic()

    def take(self) -> float:
        longest = max(self._longest, time.monotonic() - self._latest)
        self._longest = 0.0
        return longest


def measure(server: subprocess.Popen, client: httpx.Client, word: str) -> None:
    def health() -> Iterator[object]:
        time.sleep(0.02)
        yield client.get("/health")

    def send(path: str, file: Path) -> str:
        """Another process does it, so that this one's GIL cannot delay the two watches."""
        code = ["-s", "-o", "/dev/null", "-w", "%{http_code}", "--noproxy", "*"]
        data = ["-H", "content-type: application/json", "--data-binary", f"@{file}"]
        command = ["curl", *code, *data, f"{client.base_url}{path}"]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout

    def stream() -> Iterator[object]:
        """It lasts for the whole of one body, since a new request would wait for a slot."""
        with client.stream("POST", TEXT, json=STREAM | {"max_tokens": CONTEXT - 9}) as response:
            yield from response.iter_lines()

    healthy = Watch(health)
    print("| Body | MB | Statuses | Seconds | `/health` | Stream | Peak GB |")
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(COPIES) as pool:
        files = {}
        for number, (name, path, body) in enumerate(bodies()):
            files[name] = path, Path(folder, str(number))
            files[name][1].write_text(json.dumps(body, separators=(",", ":"), ensure_ascii=False))
        for name, (path, file) in files.items():
            if word not in name:
                continue
            lines = stream()
            next(lines)
            healthy.take()
            began = latest = time.monotonic()
            gap = 0.0
            sent = [pool.submit(send, path, file) for _ in range(COPIES)]
            for _ in lines:
                gap = max(gap, time.monotonic() - latest)
                latest = time.monotonic()
                if all(one.done() for one in sent):
                    break
            lines.close()
            statuses = " ".join(sorted({one.result() for one in sent}))
            peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())
            print(
                f"| {name} | {file.stat().st_size / 1e6:.1f} | {statuses} "
                f"| {time.monotonic() - began:.1f} | {healthy.take():.2f} | {gap:.2f} "
                f"| {int(peak[1]) / 1e6:.1f} |",
                flush=True,
            )
        for _ in range(COPIES):
            pool.submit(send, *files["echo"])
        time.sleep(2)
        server.terminate()
        began = time.monotonic()
        print(f"SIGTERM: exit code {server.wait()} after {time.monotonic() - began:.1f} s")


def main(word: str = "") -> None:
    flags = f"--port 0 --max-model-len {CONTEXT} --max-num-seqs 8 --num-speculative-tokens 0"
    flags += f" --shutdown-timeout {SHUTDOWN_SECONDS} --disable-uvicorn-access-log"
    command = [sys.executable, "-m", "mtp_jax", "serve", *flags.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            resource.prlimit(server.pid, resource.RLIMIT_DATA, (12 * 10**9,) * 2)
            url = next(line for line in server.stderr if "Ready at" in line).split()[-1]
            next(line for line in server.stderr if "Every program is compiled" in line)
            threading.Thread(
                target=sys.stderr.writelines, args=[server.stderr], daemon=True
            ).start()
            with httpx.Client(base_url=url, timeout=600, trust_env=False) as client:
                measure(server, client, word)
        finally:
            server.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
