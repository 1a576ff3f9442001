"""`num_speculative_tokens="auto"` beside each fixed k: `python benchmarks/auto.py [BATCH ...]`.

Random weights at Qwen3.5-0.8B's shape, and simulated acceptance. A step's cost does not depend on
what is accepted, so each fixed k is timed once a round, and its tokens a step are their mean.
`auto` is run at each acceptance, after steps in which it can notice the change.
"""

import statistics
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

from mtp_jax import LLM
from mtp_jax.bench.contenders import COMMON_TOKENS, Ours

MODEL = Path(__file__).parents[1] / "tests" / "published" / "Qwen3.5-0.8B"
FIXED, ACCEPTANCES, ROUNDS = (0, 1, 2, 3, 4), (0.2, 0.5, 0.9), 3


def compare(batch: int) -> None:
    llm = LLM(MODEL, load_format="dummy", max_num_seqs=batch, max_model_len=512)
    ours, steps = Ours(llm), 24 if batch < 4 else 8
    prompts = np.random.default_rng(0).integers(COMMON_TOKENS, size=(batch, 4)).tolist()
    seconds, speeds = defaultdict(list), defaultdict(list)
    with llm._engine.runner.padded():
        for _ in range(ROUNDS):
            for k in FIXED:
                seconds[k].append(ours.decode(prompts, k, steps // 2, None).seconds / (steps // 2))
            for share in ACCEPTANCES:
                timing = ours.decode(prompts, "auto", steps, share, lead_in=steps)
                speeds[share].append(timing.speed)
    for share in ACCEPTANCES:
        auto = statistics.median(speeds[share])
        fixed = {
            k: batch * sum(share**n for n in range(k + 1)) / statistics.median(seconds[k])
            for k in FIXED
        }
        best = max(fixed, key=fixed.__getitem__)
        print(
            f"batch {batch}, acceptance {share}: auto {auto:.1f} tokens/s, {auto / fixed[0]:.2f}x "
            f"plain, {auto / fixed[best]:.2f}x the best, k={best}",
            flush=True,
        )
    print("  ms a step:", *(f"{1000 * statistics.median(x):.0f}" for x in seconds.values()))


if __name__ == "__main__":
    for size in sys.argv[1:] or (1, 4, 32):
        compare(int(size))
