"""Compares mtp-jax with llama.cpp in bfloat16, with and without drafts from the MTP head.

Usage: python benchmarks/llama_cpp.py LLAMA_CPP_SOURCE LLAMA_SERVER WORK_FOLDER [int4]

docs/performance.md says how to build the server. Its converter needs the `transformers` extra. The
model is that of `predictable_model`, which takes 3 GB in the work folder. Each engine runs as a
server on loopback, once for each number of drafts, and the four take turns at every trial.

With `int4`, neither drafts. llama.cpp runs Q4_0, which `llama-quantize` beside the server makes,
and mtp-jax runs random int4 weights of the same shape.
"""

import json
import os
import socket
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
from formats import INT4
from predictable_model import write_checkpoint

DRAFTS = (0, 3)
BATCHES = (1, 8)
PREFILL_TOKENS = 512
PROMPT_TOKENS = 16
ANSWER_TOKENS = 64
ROUNDS = 3
# The converter refuses a tokenizer that it does not know, unless it is told the name of its kind.
_CONVERT = """
import runpy, conversion.base
conversion.base.TextModel.get_vocab_base_pre = lambda *_: "qwen2"
runpy.run_module("convert_hf_to_gguf", run_name="__main__")
"""


def commands(server: Path, folder: Path, k: int, int4: bool) -> dict[str, list[object]]:
    slots = max(BATCHES)
    ours = [sys.executable, "-m", "mtp_jax", "serve", "--model", folder / "model"]
    ours += ["--max-num-seqs", slots, "--max-model-len", 1024, "--num-speculative-tokens", k]
    ours += ["--served-model-name", "model"]
    if int4:
        overrides = json.dumps({"quantization_config": INT4})
        ours += ["--load-format", "dummy", "--hf-overrides", overrides]
    file = folder / ("q4_0.gguf" if int4 else "model.gguf")
    theirs = [server, "-m", file, "-np", slots, "-c", slots * 1024]
    theirs += ["-t", os.cpu_count(), "--offline", "--no-ui", "--cache-ram", 0]
    if k:
        theirs += ["--spec-type", "draft-mtp", "--spec-draft-n-max", k, "--spec-draft-p-min", 0]
    return {"mtp-jax": ours, "llama.cpp": theirs}


@contextmanager
def serving(command: list[object], log: Path) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with (
        log.open("w") as output,
        subprocess.Popen(arguments, stdout=output, stderr=output) as child,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client,
    ):
        try:
            while not is_ready(client):
                if child.poll() is not None:
                    sys.exit(f"a server has failed; see {log}")
                time.sleep(1)
            yield client
        finally:
            child.terminate()


def is_ready(client: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False


def seconds_for(client: httpx.Client, prompts: np.ndarray, tokens: int) -> float:
    """Send the prompts at once, and wait for this many greedy tokens after each."""

    def complete(prompt: np.ndarray) -> None:
        body = {"model": "model", "prompt": prompt.tolist(), "max_tokens": tokens}
        body |= {"temperature": 0, "ignore_eos": True}
        reply = client.post("/v1/completions", json=body).raise_for_status().json()
        if reply["usage"]["completion_tokens"] != tokens:
            sys.exit(f"an answer has the wrong length: {reply}")

    with ThreadPoolExecutor(len(prompts)) as pool:
        began = time.perf_counter()
        list(pool.map(complete, prompts))
        return time.perf_counter() - began


def speeds(client: httpx.Client, seed: int) -> dict[str, float]:
    """Tokens per second. A decode's time is that of whole answers less that of their prefill."""
    rng = np.random.default_rng(seed)

    def prompts(count: int, length: int) -> np.ndarray:
        return rng.integers(200_000, size=(count, length))

    found = {"prefill": PREFILL_TOKENS / seconds_for(client, prompts(1, PREFILL_TOKENS), 1)}
    for batch in BATCHES:
        whole = seconds_for(client, prompts(batch, PROMPT_TOKENS), 1 + ANSWER_TOKENS)
        prefill = seconds_for(client, prompts(batch, PROMPT_TOKENS), 1)
        found[f"{batch} at once"] = batch * ANSWER_TOKENS / (whole - prefill)
    return found


def main(source: Path, server: Path, folder: Path, int4: bool) -> None:
    if not (folder / "model.gguf").exists():
        write_checkpoint(folder / "model")
        options = folder / "model", "--outtype", "bf16", "--outfile", folder / "model.gguf"
        subprocess.run([sys.executable, "-c", _CONVERT, *options], cwd=source, check=True)
    if int4:
        files = folder / "model.gguf", folder / "q4_0.gguf"
        subprocess.run([server.with_name("llama-quantize"), "--pure", *files, "Q4_0"], check=True)
    with ExitStack() as stack:
        clients = {
            (name, k): stack.enter_context(serving(command, folder / f"{name}-{k}.log"))
            for k in ((0,) if int4 else DRAFTS)
            for name, command in commands(server, folder, k, int4).items()
        }
        for client in clients.values():  # This compiles the programs, and warms the caches.
            speeds(client, ROUNDS)
        rounds = defaultdict(list)
        for seed in range(ROUNDS):
            for (name, k), client in clients.items():
                for work, speed in speeds(client, seed).items():
                    rounds[work, k, name].append(speed)
    for work, k in sorted({key[:2] for key in rounds}):
        ours, theirs = (statistics.median(rounds[work, k, x]) for x in ("mtp-jax", "llama.cpp"))
        print(f"{work}, k = {k}: {ours:.1f} against {theirs:.1f} tokens/s, {ours / theirs:.2f}x")


if __name__ == "__main__":
    if len(sys.argv) < 4 or sys.argv[4:] not in ([], ["int4"]):
        sys.exit(__doc__)
    main(*(Path(argument).resolve() for argument in sys.argv[1:4]), int4=len(sys.argv) > 4)
