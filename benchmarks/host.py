"""Measures the host's work in a decode step of 32 sampled requests on the demo.

Usage: python benchmarks/host.py OTHER_CHECKOUT

The work is the processor time of the thread that calls `LLM.step`, while XLA's threads run the
model. The two checkouts take turns, as in `compare`. Then this one is timed with long answers.
"""

import statistics
import sys
import time
from pathlib import Path

from compare import ROOT, WORKER, answer, seconds_of, worker

REQUESTS = 32
STEPS = 20
ROUNDS = 15
LONG_ANSWER = 800


def work(checkout: Path) -> None:
    """Answer each trial's name on standard input with the seconds of the host's work in a step."""
    import mtp_jax

    if Path(mtp_jax.__file__).resolve().parents[1] != checkout:
        sys.exit(f"{checkout} is not a checkout of mtp-jax")
    llm = mtp_jax.LLM(num_speculative_tokens=2, max_num_seqs=REQUESTS, max_model_len=1024)

    def restart_requests(length: int) -> None:
        """Replace the requests with new ones, and step until their answers are this long."""
        for index in range(REQUESTS):
            llm.abort_request(str(index))
        for index in range(REQUESTS):
            params = mtp_jax.SamplingParams(
                temperature=0.6, top_k=20, top_p=0.95, seed=index, max_tokens=None, ignore_eos=True
            )
            llm.add_request(str(index), f"def read_{index}(self):", params)
        lengths: list[int] = []
        while len(lengths) < REQUESTS or max(lengths) < length:
            lengths = [len(result.outputs[0].token_ids) for result in llm.step()]

    def trial(name: str) -> float:
        restart_requests(LONG_ANSWER if "long" in name else 1)
        options = {"deltas": True} if "deltas" in name else {}
        llm.step(**options)
        start = time.thread_time()
        for _ in range(STEPS):
            llm.step(**options)
        return (time.thread_time() - start) / STEPS

    trial("short answers")  # This compiles.
    print("ready", flush=True)
    for line in sys.stdin:
        print(trial(line), flush=True)


def main(other: Path) -> None:
    with worker(__file__, ROOT) as ours, worker(__file__, other) as theirs:
        for child in (ours, theirs):
            answer(child)
        rounds = [[seconds_of(x, "short answers") for x in (ours, theirs)] for _ in range(ROUNDS)]
        here, there = map(statistics.median, zip(*rounds, strict=True))
        print(f"{1000 * here:.2f} ms a step here and {1000 * there:.2f} there: {here / there:.2f}x")
        for name in ("short answers", "long answers", "short deltas", "long deltas"):
            print(f"{name}: {1000 * min(seconds_of(ours, name) for _ in range(2)):.2f} ms a step")


if __name__ == "__main__":
    match sys.argv[1:]:
        case [flag, checkout] if flag == WORKER:
            work(Path(checkout))
        case [other]:
            main(Path(other).resolve())
        case _:
            sys.exit(__doc__)
