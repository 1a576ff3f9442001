"""Times the first token of each turn in a ten-turn chat whose answers grow longer and longer.

Usage: python benchmarks/chat.py ['{"dtype": "float32"}']  (the arguments of `LLM`, as JSON)

The model has random weights of Qwen3.5-0.8B's shape. Each turn's prompt is the previous prompt, its
answer and a new question, all as token ids.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from mtp_jax import LLM, RequestOutput, SamplingParams

MODEL = Path(__file__).parents[1] / "tests" / "published" / "Qwen3.5-0.8B"
TURNS = 10
QUESTION_TOKENS = 24
GROWTH = 32  # Each answer has this many tokens more than the one before.


def take_turn(llm: LLM, prompt: list[int], tokens: int) -> tuple[RequestOutput, float]:
    """Return the answer, and the seconds until its first token."""
    params = SamplingParams(seed=0, max_tokens=tokens, ignore_eos=True)
    start = time.perf_counter()
    llm.add_request("turn", {"prompt_token_ids": prompt}, params)
    results = []
    while not results:
        results = llm.step()
    seconds = time.perf_counter() - start
    while llm.has_unfinished_requests():
        results = llm.step()
    return results[0], seconds


def main() -> None:
    options: dict[str, Any] = {
        "model": MODEL,
        "load_format": "dummy",
        "num_speculative_tokens": 0,
        "max_num_seqs": 1,
        "max_model_len": 2048,
        "max_num_batched_tokens": 64,  # Then the first request compiles every program.
    }
    if sys.argv[1:]:
        options |= json.loads(sys.argv[1])
    llm = LLM(**options)
    rng = np.random.default_rng(0)
    for _ in ("miss", "hit"):
        take_turn(llm, [0] * 65, 2)
    llm.reset_prefix_cache()

    history: list[int] = []
    for turn in range(1, TURNS + 1):
        prompt = history + rng.integers(256, size=QUESTION_TOKENS).tolist()
        result, seconds = take_turn(llm, prompt, GROWTH * turn if turn < TURNS else 2)
        print(
            f"turn {turn}: after an answer of {GROWTH * (turn - 1)} tokens, "
            f"{len(history) - result.num_cached_tokens} of {len(history)} old tokens are read "
            f"again, and the first token takes {1000 * seconds:.0f} ms",
            flush=True,
        )
        history = prompt + result.outputs[0].token_ids


if __name__ == "__main__":
    main()
