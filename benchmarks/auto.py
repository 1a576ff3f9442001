"""Compares `num_speculative_tokens="auto"` with each fixed k.

Usage: python benchmarks/auto.py [BATCH ...]

It uses random weights of Qwen3.5-0.8B's shape and simulated acceptance. A logit bias makes the
model emit one token only, so a script knows which drafts are correct. Each round takes one step at
each fixed k, which `auto` does not observe, and then several steps of `auto`. A drift in the
machine's speed therefore affects all settings alike. `auto` runs the same programs as the fixed ks,
so each of its steps is charged the mean time of all steps with the same k.
"""

import statistics
import sys
import time
from collections import Counter, defaultdict
from itertools import product
from pathlib import Path

from mtp_jax import LLM, SamplingParams
from mtp_jax.drafters.auto import AUTO, Drafts
from mtp_jax.engine.request import RequestSequence
from mtp_jax.limits import MAX_DRAFTS
from mtp_jax.llm import engine_of
from mtp_jax.tools.bench.simulated_acceptance import correct_draft_counts

MODEL = Path(__file__).parents[1] / "tests" / "published" / "Qwen3.5-0.8B"
FIXED_KS = (0, 1, 2, 3, 4)
ACCEPTANCES = (0.9, 0.2, 0.55)
PARAMS = SamplingParams(temperature=0, max_tokens=None, ignore_eos=True, logit_bias={1: 100})


def measure(
    llm: LLM, batch: int, acceptance: float, rounds: int, auto_steps: int
) -> tuple[dict[Drafts, float], Counter[int]]:
    """Return the tokens per second of each setting, and how often `auto` chose each k.

    A fixed k is credited with its expected number of tokens, and `auto` with those that it emitted.
    """
    engine = engine_of(llm)
    request_ids = [str(index) for index in range(batch)]
    counts = {}
    for index, request_id in enumerate(request_ids):
        llm.add_request(request_id, {"prompt_token_ids": [1]}, PARAMS)
        for k in (*FIXED_KS, AUTO):
            steps = rounds * auto_steps if k == AUTO else rounds
            counts[request_id, k] = correct_draft_counts(acceptance, steps, skip=index)
    waiting = set(request_ids)
    with engine.overriding(k=0, run_ahead=False):
        while waiting:
            waiting -= {result.request_id for result in llm.step()}

    def script(sequence: RequestSequence) -> list[int]:
        correct = next(counts[sequence.request.id, engine.k])
        return [1] * correct + [0] * MAX_DRAFTS

    one_round: list[Drafts] = [*FIXED_KS]
    one_round += [AUTO] * auto_steps
    seconds = defaultdict(list)
    chosen: Counter[int] = Counter()
    auto_tokens = 0
    for k in one_round * rounds:
        before = llm.stats()
        with engine.overriding(k=k, script=script, run_ahead=False):
            start = time.perf_counter()
            llm.step()
            elapsed = time.perf_counter() - start
        after = llm.stats()
        drafts = (after.draft_tokens - before.draft_tokens) // batch
        seconds[drafts].append(elapsed)
        if k == AUTO:
            chosen[drafts] += 1
            auto_tokens += after.generated_tokens - before.generated_tokens
    for request_id in request_ids:
        llm.abort_request(request_id)

    step_seconds = {k: statistics.mean(seconds[k]) for k in FIXED_KS}
    speeds: dict[Drafts, float] = {}
    for k in FIXED_KS:
        expected_tokens = batch * sum(acceptance**depth for depth in range(k + 1))
        speeds[k] = expected_tokens / step_seconds[k]
    speeds[AUTO] = auto_tokens / sum(step_seconds[k] * count for k, count in chosen.items())
    return speeds, chosen


def phases(batch: int) -> dict[str, tuple[int, int]]:
    """Return the rounds, and the steps of `auto` in each, while it adapts and once it has settled.

    A large batch gets few rounds, because its steps at the fixed ks take many seconds.
    """
    if batch < 4:
        return {"adapting": (4, 10), "settled": (12, 10)}
    if batch < 16:
        return {"adapting": (2, 10), "settled": (6, 10)}
    return {"adapting": (1, 10), "settled": (2, 60)}


def compare(batch: int) -> None:
    llm = LLM(MODEL, load_format="dummy", max_num_seqs=batch, max_model_len=2048)
    engine = engine_of(llm)
    engine.compile([], product([batch], FIXED_KS))
    with engine.padded():
        for acceptance in ACCEPTANCES:
            for name, (rounds, steps) in phases(batch).items():
                speeds, chosen = measure(llm, batch, acceptance, rounds, steps)
                auto = speeds[AUTO]
                best = max(FIXED_KS, key=speeds.__getitem__)
                print(
                    f"batch {batch}, acceptance {acceptance}, {rounds * steps} steps {name}: "
                    f"{auto / speeds[0]:.2f}x k=0, {auto / speeds[best]:.2f}x the best, k={best};",
                    *(f"{speed:.1f}" for speed in speeds.values()),
                    f"tokens/s; steps by k: {dict(chosen)}",
                    flush=True,
                )


if __name__ == "__main__":
    for size in sys.argv[1:] or (1, 4, 32):
        compare(int(size))
