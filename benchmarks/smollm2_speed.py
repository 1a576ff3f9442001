"""Times a trained MTP head against plain decoding and against llama.cpp, on unseen questions.

Usage: python benchmarks/smollm2_speed.py CHECKPOINT LLAMA_SERVER GGUF WORK_FOLDER

docs/research.md says how to make the checkpoint. Each engine is a server on loopback, and they take
turns at every question. A time is that of the whole request, with its prefill.
"""

import os
import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import httpx
from llama_cpp import serving
from prometheus_client.parser import text_string_to_metric_families

QUESTIONS = Path(__file__).with_name("questions.txt").read_text().splitlines()
DRAFTS = 0, 2, "auto"
SAMPLERS = {"greedy": {"temperature": 0}, "sampled": {"temperature": 0.6, "top_p": 0.9}}
ANSWER_TOKENS = 128
PLAIN = "k = 0"


def commands(checkpoint: Path, server: Path, gguf: Path) -> dict[str, list[object]]:
    ours = [sys.executable, "-m", "mtp_jax", "serve", checkpoint, "--served-model-name", "model"]
    ours += ["--max-num-seqs", 1, "--max-num-batched-tokens", 64, "--max-model-len", 1024]
    theirs = [server, "-m", gguf, "-np", 1, "-c", 1024, "-t", os.cpu_count(), "--offline"]
    theirs += ["--no-ui", "--cache-ram", 0, "--top-k", 0, "--min-p", 0]
    return {f"k = {k}": [*ours, "--num-speculative-tokens", k] for k in DRAFTS} | {
        "llama.cpp": theirs
    }


def answer(client: httpx.Client, question: str, sampler: dict[str, float]) -> tuple[str, int]:
    """The text and the number of its tokens."""
    body = {"model": "model", "messages": [{"role": "user", "content": question}], "seed": 1}
    body |= {"max_tokens": ANSWER_TOKENS, **sampler}
    reply = client.post("/v1/chat/completions", json=body).raise_for_status().json()
    return reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"]


def draft_counts(client: httpx.Client) -> Counter[str]:
    """The steps that drafted, and the drafts that were accepted at each position."""
    counts: Counter[str] = Counter()
    for family in text_string_to_metric_families(client.get("/metrics").text):
        for sample in family.samples:
            if sample.name.endswith(("num_drafts_total", "accepted_tokens_per_pos_total")):
                counts[sample.labels.get("position", "steps")] = int(sample.value)
    return counts


def compare(clients: dict[str, httpx.Client], sampler: dict[str, float]) -> None:
    before = {name: draft_counts(client) for name, client in clients.items() if name != "llama.cpp"}
    tokens: Counter[str] = Counter()
    seconds = dict.fromkeys(clients, 0.0)
    for question in QUESTIONS:
        texts = {}
        for name, client in clients.items():
            began = time.perf_counter()
            texts[name], count = answer(client, question, sampler)
            seconds[name] += time.perf_counter() - began
            tokens[name] += count
        if len({texts[name] for name in before}) > 1:
            sys.exit(f"drafts changed the answer to {question!r}")
    speeds = {name: tokens[name] / seconds[name] for name in clients}
    for name, speed in speeds.items():
        line = f"  {name}: {speed:.0f} tokens/s, {speed / speeds[PLAIN]:.2f}x plain"
        line += f", {speed / speeds['llama.cpp']:.2f}x llama.cpp"
        if name in before and (counts := draft_counts(clients[name]) - before[name]):
            steps = counts.pop("steps")
            line += ", cumulative acceptance " + " ".join(
                f"{n / steps:.2f}" for n in counts.values()
            )
        print(line, flush=True)


def main(checkpoint: Path, server: Path, gguf: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        clients = {
            name: stack.enter_context(serving(command, folder / f"{name}.log"))
            for name, command in commands(checkpoint, server, gguf).items()
        }
        for _ in range(12):  # This lets the servers compile the rest of their programs.
            for client in clients.values():
                answer(client, "Describe the life of a honeybee.", SAMPLERS["greedy"])
        for name, sampler in SAMPLERS.items():
            print(name)
            compare(clients, sampler)


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
