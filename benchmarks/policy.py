"""Times `Policy` beside transformers, on random weights of a published shape. See docs/rl.md.

    python benchmarks/policy.py tests/published/Qwen3.5-0.8B

Both hold float32 parameters and multiply in bfloat16. transformers is also timed with bfloat16
parameters, which is faster but loses small updates. Each side runs in a process of its own.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

SEQUENCES, PROMPT, ANSWER = 8, 64, 192
LENGTHS = 512, 1024, 2048, 5120


def seconds(work: Callable[[], Any], repeats: int = 2) -> float:
    """The least of a few times, after one call that may compile."""
    times = []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times[1:])


def random_ids(count: int, length: int) -> list[list[int]]:
    return np.random.default_rng(0).integers(1000, size=(count, length)).tolist()


def ours(model: str) -> dict[str, float]:
    """The answers are sampled with no drafts, of which random weights would accept none."""
    import jax

    from mtp_jax import LLM, Policy, SamplingParams

    llm = LLM(model, load_format="dummy", num_speculative_tokens=0, max_model_len=LENGTHS[-1])
    policy = Policy(llm)
    state = {"params": policy.params}
    gradient = jax.grad(lambda params, batch: policy.logprobs(params, batch).mean())

    @partial(jax.jit, donate_argnums=0)
    def descend(params: Any, batch: Any) -> Any:
        return jax.tree.map(lambda x, slope: x - 1e-3 * slope, params, gradient(params, batch))

    def whole_step() -> None:
        prompts = [{"prompt_token_ids": ids} for ids in random_ids(SEQUENCES, PROMPT)]
        sampling = SamplingParams(max_tokens=ANSWER, ignore_eos=True)
        results = llm.generate(prompts, sampling, use_tqdm=False)
        batch = policy.batch([x.prompt_token_ids + x.outputs[0].token_ids for x in results])
        state["params"] = descend(state["params"], batch)
        llm.update_weights(policy.weights(state["params"]))

    figures = {}
    jitted = jax.jit(gradient)
    for length in LENGTHS:
        compiled = jitted.lower(policy.params, policy.batch(random_ids(1, length))).compile()
        figures[f"GB for {length} tokens"] = compiled.memory_analysis().temp_size_in_bytes / 1e9
    batch = policy.batch(random_ids(SEQUENCES, PROMPT + ANSWER))
    figures["gradient"] = seconds(lambda: jax.block_until_ready(jitted(policy.params, batch)))
    return figures | {"step": seconds(whole_step, 1)}


def theirs(model: str, dtype: str) -> dict[str, float]:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(model).get_text_config()
    network = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    optimiser = torch.optim.SGD(network.parameters(), lr=1e-3)
    mixed = partial(torch.autocast, "cpu", torch.bfloat16, enabled=dtype == "float32")

    def gradient(ids: Any) -> None:
        optimiser.zero_grad()
        for half in ids.chunk(2):  # All at once would not fit in 24 GB.
            with mixed():
                network(half, labels=half, use_cache=False).loss.backward()

    def whole_step() -> None:
        prompts = torch.tensor(random_ids(SEQUENCES, PROMPT))
        lengths = {"min_new_tokens": ANSWER, "max_new_tokens": ANSWER}
        with mixed():
            ids = network.generate(prompts, do_sample=True, top_k=0, **lengths)
        gradient(ids.clone())
        optimiser.step()

    ids = torch.tensor(random_ids(SEQUENCES, PROMPT + ANSWER))
    figures = {"gradient": seconds(lambda: gradient(ids), 1)}
    began = time.perf_counter()
    whole_step()
    return figures | {"step": time.perf_counter() - began}


def main() -> None:
    parser = argparse.ArgumentParser(description="Time training steps beside transformers.")
    parser.add_argument("model", help="A folder with a config.json.")
    parser.add_argument("--side", choices=["ours", "float32", "bfloat16"])
    arguments = parser.parse_args()
    if side := arguments.side:
        print(
            json.dumps(ours(arguments.model) if side == "ours" else theirs(arguments.model, side))
        )
        return
    for side in ("ours", "float32", "bfloat16"):
        output = subprocess.check_output([sys.executable, *sys.argv, "--side", side])
        print(side, {name: round(x, 2) for name, x in json.loads(output).items()}, flush=True)


if __name__ == "__main__":
    main()
