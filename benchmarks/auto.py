"""`num_speculative_tokens="auto"` beside each fixed k: `python benchmarks/auto.py [BATCH ...]`.

Random weights at Qwen3.5-0.8B's shape, and simulated acceptance: a bias leaves the model one token
to say, so a script knows which drafts are right. A round is a step at each fixed k, which `auto`
does not hear of, and then a few of its own; so a drift in the machine's speed meets all alike.
Its steps run the fixed ks' programs, so each step counts for the mean time of all with its k.
"""

import statistics
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

from mtp_jax import LLM, SamplingParams
from mtp_jax.drafters.auto import AUTO, Drafts
from mtp_jax.limits import MAX_DRAFTS
from mtp_jax.tools.bench.contenders import right_drafts

MODEL = Path(__file__).parents[1] / "tests" / "published" / "Qwen3.5-0.8B"
FIXED = (0, 1, 2, 3, 4)
ACCEPTANCES = (0.9, 0.2, 0.55)
PARAMS = SamplingParams(temperature=0, max_tokens=None, ignore_eos=True, logit_bias={1: 100})


def speeds(
    llm: LLM, batch: int, acceptance: float, rounds: int, own_steps: int
) -> tuple[dict[Drafts, float], Counter]:
    """Tokens a second for each k, a fixed one having its expected tokens; and what `auto` chose."""
    engine = llm._engine
    seconds = defaultdict(list)
    chosen = Counter()
    tokens = 0
    for index in range(batch):
        llm.add_request(str(index), {"prompt_token_ids": [1]}, PARAMS)
    samples = [request.samples[0] for request in engine.requests.values()]
    engine.k = 0
    engine.runs_ahead = False
    engine.script = None
    while not all(sample.token_ids for sample in samples):
        llm.step()
    rights = {
        (sample, k): right_drafts(acceptance, rounds * (own_steps if k == AUTO else 1), skip)
        for skip, sample in enumerate(samples)
        for k in (*FIXED, AUTO)
    }
    engine.script = lambda sample: [1] * next(rights[sample, engine.k]) + [0] * MAX_DRAFTS
    for k in (*FIXED, *[AUTO] * own_steps) * rounds:
        engine.k = k
        before = llm.stats()
        start = time.perf_counter()
        llm.step()
        elapsed = time.perf_counter() - start
        after = llm.stats()
        drafts = (after.draft_tokens - before.draft_tokens) // batch
        seconds[drafts].append(elapsed)
        if k == AUTO:
            chosen[drafts] += 1
            tokens += after.generated_tokens - before.generated_tokens
    for index in range(batch):
        llm.abort_request(str(index))
    costs = {k: statistics.mean(seconds[k]) for k in FIXED}
    fixed = {k: batch * sum(acceptance**n for n in range(k + 1)) / costs[k] for k in FIXED}
    return fixed | {AUTO: tokens / sum(costs[k] * count for k, count in chosen.items())}, chosen


def compare(batch: int) -> None:
    llm = LLM(MODEL, load_format="dummy", max_num_seqs=batch, max_model_len=2048)
    runner = llm._engine.runner
    # Rounds, and its own steps in each. A large batch has few, as its fixed ks take many seconds.
    adapting = (4 if batch < 4 else 2 if batch < 16 else 1), 10
    settled = (12, 10) if batch < 4 else (6, 10) if batch < 16 else (2, 60)
    with runner.padded():
        for k in FIXED:
            runner.warm_up_decoding(k, batch)
        for acceptance in ACCEPTANCES:
            for name, (rounds, steps) in {"adapting": adapting, "settled": settled}.items():
                found, chosen = speeds(llm, batch, acceptance, rounds, steps)
                auto = found[AUTO]
                best = max(FIXED, key=found.__getitem__)
                print(
                    f"batch {batch}, acceptance {acceptance}, {rounds * steps} steps {name}: "
                    f"{auto / found[0]:.2f}x plain, {auto / found[best]:.2f}x the best, k={best};",
                    *(f"{speed:.1f}" for speed in found.values()),
                    f"tokens/s; steps by k: {dict(chosen)}",
                    flush=True,
                )


if __name__ == "__main__":
    for size in sys.argv[1:] or (1, 4, 32):
        compare(int(size))
