"""Measures the host's work in a decode step, and how much of it running ahead hides.

It decodes 32 sampled requests on the demo. To time the device alone, and the host's waits for it,
it reaches into the engine's step loop.
"""

import statistics
import time
from collections import defaultdict
from typing import Any
from unittest import mock

import jax

from mtp_jax import LLM, SamplingParams
from mtp_jax.llm import engine_of

REQUESTS = 32
STEPS = 20
ROUNDS = 15
K = 2


def restart_requests(llm: LLM) -> None:
    """Replace the running requests with new ones, and step until all of them are decoding."""
    for index in range(REQUESTS):
        llm.abort_request(str(index))
    for index in range(REQUESTS):
        params = SamplingParams(
            temperature=0.6, top_k=20, top_p=0.95, seed=index, max_tokens=256, ignore_eos=True
        )
        llm.add_request(str(index), f"def read_{index}(self):", params)
    while len(llm.step()) < REQUESTS:
        pass


def time_steps(llm: LLM, run_ahead: bool) -> tuple[float, float]:
    """Return the seconds of `STEPS` steps, and how many of them the host spent waiting."""
    engine = engine_of(llm)
    read = engine._loop._read
    waits = []

    def timed_read(step: Any, results: Any) -> Any:
        start = time.perf_counter()
        jax.block_until_ready(results)
        waits.append(time.perf_counter() - start)
        return read(step, results)

    with engine.overriding(run_ahead=run_ahead):
        restart_requests(llm)
        with mock.patch.object(engine._loop, "_read", timed_read):
            start = time.perf_counter()
            for _ in range(STEPS):
                llm.step()
            return time.perf_counter() - start, sum(waits)


def time_device(llm: LLM) -> float:
    """Return the seconds of `STEPS` decodes that are dispatched at once and never read."""
    engine = engine_of(llm)
    with engine.overriding(run_ahead=False):
        restart_requests(llm)
    # A window this wide makes the scheduler allocate the pages of all the steps.
    plan = engine._loop.scheduler.schedule(window=(K + 1) * (STEPS + 2))
    batch = engine._runner.decode_batch(plan.decoding, K, {})
    start = time.perf_counter()
    jax.block_until_ready([engine._runner.decode(batch) for _ in range(STEPS)])
    return time.perf_counter() - start


def main() -> None:
    llm = LLM(num_speculative_tokens=K, max_num_seqs=REQUESTS, max_model_len=512)
    timings = defaultdict(list)
    for _ in range(ROUNDS):
        seconds, waiting = time_steps(llm, run_ahead=False)
        timings["without running ahead"].append(seconds)
        timings["the host's work"].append(seconds - waiting)
        seconds, _ = time_steps(llm, run_ahead=True)
        timings["running ahead"].append(seconds)
        timings["the device alone"].append(time_device(llm))
    for name, rounds in timings.items():
        print(f"{name}: {1000 * statistics.median(rounds) / STEPS:.2f} ms a step")


if __name__ == "__main__":
    main()
