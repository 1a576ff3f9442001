"""The host's work in a decode step of 32 sampled requests on the demo, and whether it shows."""

import statistics
import time
from collections import defaultdict
from unittest import mock

import jax

from mtp_jax import LLM, SamplingParams
from mtp_jax.engine.programs import jitted

REQUESTS = 32
STEPS = 20
ROUNDS = 15
K = 2


def main() -> None:
    llm = LLM(num_speculative_tokens=K, max_num_seqs=REQUESTS, max_model_len=512)
    engine = llm._engine
    runner = llm._engine.runner
    figures = defaultdict(list)
    read = engine._read
    waits = []

    def timed_read(flight: object, results: object) -> object:
        start = time.perf_counter()
        jax.block_until_ready(results)
        waits.append(time.perf_counter() - start)
        return read(flight, results)

    def start() -> None:
        for request in list(engine.requests):
            llm.abort_request(request)
        for at in range(REQUESTS):
            params = SamplingParams(
                temperature=0.6, top_k=20, top_p=0.95, seed=at, max_tokens=256, ignore_eos=True
            )
            llm.add_request(str(at), f"def read_{at}(self):", params)
        while len(llm.step()) < REQUESTS:
            pass
        waits.clear()

    for _ in range(ROUNDS):
        for name in ("in turns", "running ahead", "the device alone"):
            engine.runs_ahead = name == "running ahead"
            start()
            samples = engine.scheduler.plan(window=(K + 1) * (STEPS + 2)).decoding
            batch = runner.decode_batch(samples, K, {})
            began = time.perf_counter()
            if name == "the device alone":
                jax.block_until_ready([runner.run(jitted.decode, batch) for _ in range(STEPS)])
            else:
                with mock.patch.object(engine, "_read", timed_read):
                    for _ in range(STEPS):
                        llm.step()
            figures[name].append(time.perf_counter() - began)
            if name == "in turns":
                figures["the host's work"].append(figures[name][-1] - sum(waits))
    for name, seconds in figures.items():
        print(f"{name}: {1000 * statistics.median(seconds) / STEPS:.2f} ms a step")


if __name__ == "__main__":
    main()
