"""Does a decode step's cost grow with `max_model_len` or with the number of experts?

Two layers and the head at Qwen3-Next-80B's widths, with random weights. The vocabulary is cut to
4,096, so that the output matrix cannot hide a growth. It needs about 14 GB of memory.
"""

import statistics
from pathlib import Path

from mtp_jax import LLM
from mtp_jax.tools.bench.contenders import Ours

MODEL = Path(__file__).parents[1] / "tests" / "published" / "Qwen3-Next-80B-A3B-Instruct"
SMALL = {"num_hidden_layers": 2, "full_attention_interval": 2, "vocab_size": 4096}
STEPS = 16
ROUNDS = 9


def engine(length: int, experts: int) -> Ours:
    sizes = SMALL | {"num_experts": experts}
    return Ours(LLM(MODEL, load_format="dummy", max_model_len=length, hf_overrides=sizes))


def main() -> None:
    engines = {size: engine(*size) for size in [(1024, 64), (262144, 64), (1024, 512)]}
    for k in (0, 2):
        seconds: dict[tuple[int, int], list[float]] = {size: [] for size in engines}
        for _ in range(ROUNDS):
            for size, one in engines.items():
                seconds[size].append(one.decode([[1, 2, 3]], k, STEPS, None).seconds)
        for (length, experts), rounds in seconds.items():
            step = 1000 * statistics.median(rounds) / STEPS
            print(f"k={k}, max_model_len={length}, {experts} experts: {step:.1f} ms a step")


if __name__ == "__main__":
    main()
