"""Times each weight format against bfloat16, with random weights of Qwen3.5-0.8B's shape.

That model's output matrix is its embedding, which holds a third of its weights and is never
quantised. The last row gives the model an output matrix of its own, in int4.
"""

from functools import partial
from typing import Any

import numpy as np

from mtp_jax import LLM
from mtp_jax.tools.bench.engine_timer import COMMON_TOKENS, EngineTimer
from mtp_jax.tools.bench.timing import median_timings
from testkit import PUBLISHED

MODEL = PUBLISHED / "Qwen3.5-0.8B"
ROUNDS = 5
INT4 = {"quant_method": "gptq", "bits": 4, "group_size": 128}
OVERRIDES: dict[str, dict[str, Any]] = {
    "bfloat16": {},
    "FP8": {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
    "int8": {"quantization_config": INT4 | {"bits": 8}},
    "NVFP4": {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}},
    "int4": {"quantization_config": INT4},
    "int4, output too": {
        "quantization_config": INT4 | {"lm_head": True},
        "tie_word_embeddings": False,
    },
}
WORK = ("prefill", 1, 8)


def main() -> None:
    rng = np.random.default_rng(0)
    prompts = rng.integers(COMMON_TOKENS, size=(8, 32)).tolist()
    long_prompt = rng.integers(COMMON_TOKENS, size=256).tolist()
    trials: dict[Any, Any] = {}
    for name, overrides in OVERRIDES.items():
        llm = LLM(
            MODEL, load_format="dummy", hf_overrides=overrides, max_num_seqs=8, max_model_len=1024
        )
        timer = EngineTimer(llm)
        trials[name, "prefill"] = partial(timer.prefill, long_prompt)
        trials[name, 1] = partial(timer.decode, prompts[:1], 0, 16, None)
        trials[name, 8] = partial(timer.decode, prompts, 0, 8, None)
    timings = median_timings(trials, ROUNDS)
    print("Tokens/s in prefill, for one request and for eight:")
    for name in OVERRIDES:
        pairs = [(timings[name, work].speed, timings["bfloat16", work].speed) for work in WORK]
        print(f"{name}:", ", ".join(f"{ours:.1f} ({ours / base:.2f}x)" for ours, base in pairs))


if __name__ == "__main__":
    main()
