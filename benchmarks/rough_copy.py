"""Measures how often the 4-bit copy of an output matrix gives the token that the matrix gives.

It uses SmolLM2-135M, since that needs trained weights and their hidden states. Both sides sample
with the same noise, as a drafter and its target do. It needs the `transformers` extra.
"""

import inspect
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mtp_jax.ops.native import build
from mtp_jax.ops.native.rough_logits import rough_copy, rough_logits

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 2000


def main() -> None:
    if unavailable := build.load():
        raise SystemExit(f"the C++ kernels need {unavailable.reason}")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(MODEL).encode(inspect.getsource(textwrap))[:TOKENS]
    with torch.inference_mode():
        hidden = model.model(torch.tensor([tokens])).last_hidden_state[0].numpy()
        matrix = jnp.asarray(model.lm_head.weight.detach().numpy(), jnp.bfloat16)
    exact = hidden @ np.asarray(matrix, np.float32).T
    counts = np.full(len(hidden), len(matrix), np.int32)
    rough = np.asarray(jax.jit(rough_logits)(hidden, counts, matrix, rough_copy(matrix)))
    noise = np.random.default_rng(0).gumbel(size=exact.shape).astype(np.float32)

    def draw(logits: np.ndarray, top_k: int) -> np.ndarray:
        kept = logits >= np.partition(logits, -top_k)[:, -top_k, None]
        return np.where(kept, logits + noise, -np.inf).argmax(1)

    for top_k in (1, 20, len(matrix)):
        print(f"top_k={top_k}: {np.mean(draw(rough, top_k) == draw(exact, top_k)):.1%} the same")


if __name__ == "__main__":
    main()
