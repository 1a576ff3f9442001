"""Measures what HTTP costs, and what the prefix cache saves.

Usage: python benchmarks/serving.py ['{"max_num_seqs": 16}']  (the arguments of `LLM`, as JSON)

It starts `mtp-jax serve` on loopback, creates the same engine in this process, and alternates
between the two.
"""

import asyncio
import json
import re
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from openai import AsyncOpenAI

from mtp_jax import LLM

CONCURRENCY = 16
OUTPUT_TOKENS = 256
PREFIX_TOKENS = 4096
QUESTION_TOKENS = 32
ROUNDS = 7


@contextmanager
def served(options: dict[str, Any]) -> Iterator[str]:
    """Start a server, and yield its URL once it has compiled every program."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    flags += ["--port=0", "--disable-uvicorn-access-log"]
    command = [sys.executable, "-m", "mtp_jax", "serve", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
        try:
            for line in child.stderr or ():
                print(line, end="", file=sys.stderr)
                if ready := re.search(r"Ready at (\S+)", line):
                    url = ready[1]
                if "failed to compile" in line:
                    break
                if "Every program is compiled" in line:
                    yield url
                    return
            sys.exit(1)
        finally:
            child.terminate()


async def ask(client: AsyncOpenAI, prompt: list[int], seed: int, tokens: int, stream: bool) -> None:
    """Read a reply without parsing it, which would compete with the server for the cores."""
    async with client.completions.with_streaming_response.create(
        model="",
        prompt=prompt,
        seed=seed,
        max_tokens=tokens,
        stream=stream,
        extra_body={"ignore_eos": True},
    ) as response:
        await response.read()


async def measure(llm: LLM, url: str) -> dict[str, float]:
    rng = np.random.default_rng(0)
    seconds = defaultdict(list)
    params = replace(llm.get_default_sampling_params(), max_tokens=OUTPUT_TOKENS, ignore_eos=True)

    @contextmanager
    def timed(name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        seconds[name].append(time.perf_counter() - start)

    async with AsyncOpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0) as client:
        for _ in range(1 + ROUNDS):
            prompts = rng.integers(256, size=(CONCURRENCY, QUESTION_TOKENS)).tolist()
            with timed("llm.generate"):
                seeded = [replace(params, seed=seed) for seed in range(CONCURRENCY)]
                llm.generate([{"prompt_token_ids": ids} for ids in prompts], seeded, use_tqdm=False)
            for name, stream in {"whole": False, "streamed": True}.items():
                requests = [
                    ask(client, ids, seed, OUTPUT_TOKENS, stream)
                    for seed, ids in enumerate(prompts)
                ]
                with timed(name):
                    await asyncio.gather(*requests)
            prefix = rng.integers(256, size=PREFIX_TOKENS).tolist()
            for name, question in zip(["cold", "warm"], prompts, strict=False):
                with timed(name):
                    await ask(client, prefix + question, 0, 1, stream=False)
    return {name: statistics.median(rounds[1:]) for name, rounds in seconds.items()}


def main() -> None:
    options: dict[str, Any] = {"num_speculative_tokens": 2}
    if sys.argv[1:]:
        options |= json.loads(sys.argv[1])
    with served(options) as url:
        llm = LLM(**options)
        llm.warm_up()
        seconds = asyncio.run(measure(llm, url))
    for name in ("llm.generate", "whole", "streamed"):
        speed = CONCURRENCY * OUTPUT_TOKENS / seconds[name]
        ratio = seconds["llm.generate"] / seconds[name]
        print(f"{CONCURRENCY} at once, {name}: {speed:.0f} tokens/s, {ratio:.2f}x")
    cold = seconds["cold"]
    warm = seconds["warm"]
    print(f"first token: {1000 * cold:.0f} ms cold, {1000 * warm:.0f} ms warm, {cold / warm:.1f}x")


if __name__ == "__main__":
    main()
