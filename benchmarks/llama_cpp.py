"""Compares mtp-jax with llama.cpp on one GGUF file, with and without drafts from the MTP head.

Usage: python benchmarks/llama_cpp.py LLAMA_CPP_SOURCE BUILD/bin WORK_FOLDER MODEL RECIPE

docs/performance.md says how to build the programs. A recipe is one of llama.cpp's, such as Q4_K_M
or BF16. The models of `predictable_model` are dense, dense-common and moe, and their files stay in
the work folder. The engines run as servers on loopback, and take turns at every trial.
"""

import os
import socket
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import psutil
from predictable_model import SHAPES, write_gguf

ENGINES = "mtp-jax", "llama.cpp"
DRAFTS = (0, 1, 2, 3)
SLOTS = 8
PREFILLS = (512, 8192)
PROMPT_TOKENS = 16
ANSWER_TOKENS = 96
ROUNDS = 3

Clients = dict[tuple[str, int], httpx.Client]
Trial = Callable[[httpx.Client, np.random.Generator], float]


def command(engine: str, programs: Path, file: Path, k: int) -> list[object]:
    slots, context = (1, 1024) if k else (SLOTS, max(PREFILLS) + 256)
    if engine == "mtp-jax":
        ours = [sys.executable, "-m", "mtp_jax", "serve", "--model", file, "--max-num-seqs", slots]
        ours += ["--max-model-len", context, "--num-speculative-tokens", k]
        return [*ours, "--served-model-name", "model"]
    theirs = [programs / "llama-server", "-m", file, "-np", slots, "-c", slots * context]
    theirs += ["-t", os.cpu_count(), "--offline", "--no-ui", "--cache-ram", 0]
    if k:
        theirs += ["--spec-type", "draft-mtp", "--spec-draft-n-max", k, "--spec-draft-p-min", 0]
    return theirs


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


def wait_until_idle() -> None:
    """Our server goes on compiling after it is ready, which would slow both engines."""
    while psutil.cpu_percent(1) > 10:
        pass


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


def prefill(length: int, client: httpx.Client, rng: np.random.Generator) -> float:
    return length / seconds_for(client, rng.integers(200_000, size=(1, length)), 1)


def decode(batch: int, client: httpx.Client, rng: np.random.Generator) -> float:
    """The time is that of whole answers less that of their prefill."""
    prompts = rng.integers(200_000, size=(2, batch, PROMPT_TOKENS))
    whole = seconds_for(client, prompts[0], 1 + ANSWER_TOKENS)
    return batch * ANSWER_TOKENS / (whole - seconds_for(client, prompts[1], 1))


def compare(name: str, trial: Trial, clients: Clients, rounds: int) -> None:
    speeds = defaultdict(list)
    for seed in range(rounds):
        for key, client in clients.items():
            speeds[key].append(trial(client, np.random.default_rng([seed, *name.encode()])))
    medians = {key: statistics.median(own) for key, own in speeds.items()}
    ours, theirs = (max(x for (who, _), x in medians.items() if who == one) for one in ENGINES)
    each = ", ".join(f"{engine} at k = {k}: {x:.1f}" for (engine, k), x in medians.items())
    print(f"{name}: {ours / theirs:.2f}x. Tokens/s of {each}", flush=True)


def main(source: Path, programs: Path, folder: Path, shape: str, recipe: str) -> None:
    file = folder / f"{shape}-{recipe}.gguf"
    if not file.exists():
        write_gguf(source, programs, file, shape, recipe)
    for k in DRAFTS:
        # The best number of drafts may be 0, so llama.cpp without any takes part every time.
        keys = sorted({(ENGINES[0], k), (ENGINES[1], k), (ENGINES[1], 0)}, reverse=True)
        trials: dict[str, Trial] = {"One request": partial(decode, 1)}
        if k == 0:
            trials["Eight requests"] = partial(decode, SLOTS)
            trials["Short prefill"] = partial(prefill, min(PREFILLS))
        with ExitStack() as stack:
            clients = {}
            for engine, drafts in keys:
                own = command(engine, programs, file, drafts)
                log = folder / f"{engine}-{drafts}.log"
                clients[engine, drafts] = stack.enter_context(serving(own, log))
            wait_until_idle()
            for name, trial in trials.items():
                for client in clients.values():  # This warms the caches.
                    trial(client, np.random.default_rng(ROUNDS))
                compare(name, trial, clients, ROUNDS)
            if k == 0:
                compare("Long prefill", partial(prefill, max(PREFILLS)), clients, 1)


if __name__ == "__main__":
    if len(sys.argv) != 6 or sys.argv[4] not in SHAPES:
        sys.exit(__doc__)
    main(*(Path(argument).resolve() for argument in sys.argv[1:4]), *sys.argv[4:])
