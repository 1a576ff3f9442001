"""Tests whether a decode step's cost grows with `max_model_len` or with the number of experts.

The model has two layers and the MTP head, at Qwen3-Next-80B's widths, with random weights. Its
vocabulary is cut to 4,096, so that the output matrix cannot hide any growth. This needs about 14 GB
of memory.
"""

import statistics
from pathlib import Path

from mtp_jax import LLM
from mtp_jax.tools.bench.engine_timer import EngineTimer

MODEL = Path(__file__).parents[1] / "tests" / "published" / "Qwen3-Next-80B-A3B-Instruct"
SMALL = {"num_hidden_layers": 2, "full_attention_interval": 2, "vocab_size": 4096}
SIZES = [(1024, 64), (262144, 64), (1024, 512)]  # Pairs of max_model_len and experts.
STEPS = 16
ROUNDS = 9


def make_timer(max_model_len: int, experts: int) -> EngineTimer:
    sizes = SMALL | {"num_experts": experts}
    llm = LLM(MODEL, load_format="dummy", max_model_len=max_model_len, hf_overrides=sizes)
    return EngineTimer(llm)


def main() -> None:
    timers = {size: make_timer(*size) for size in SIZES}
    for k in (0, 2):
        seconds: dict[tuple[int, int], list[float]] = {size: [] for size in timers}
        for _ in range(ROUNDS):
            for size, timer in timers.items():
                seconds[size].append(timer.decode([[1, 2, 3]], k, STEPS, acceptance=None).seconds)
        for (length, experts), rounds in seconds.items():
            step = 1000 * statistics.median(rounds) / STEPS
            print(f"k={k}, max_model_len={length}, {experts} experts: {step:.1f} ms a step")


if __name__ == "__main__":
    main()
