"""A request's sampling parameters as arrays, and the rules by which they change its logits.

The rules apply in this order: logit bias, the repetition penalty, the frequency and presence
penalties, `min_tokens` and the constraints, temperature, min-p, top-k and top-p. Users store seeds,
so the order must never change, and a new rule must leave every bit as it is while it is off.
"""

from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Bool, Float32, Int32, UInt32

from mtp_jax.limits import MAX_DRAFTS
from mtp_jax.ops.dense import no_fma
from mtp_jax.ops.draw import truncated
from mtp_jax.sampling.masks import mask_words
from mtp_jax.sampling.params import SamplingParams

GREEDY_BELOW = 1e-5
"""A temperature below this counts as 0, as in vLLM."""


class Sampler(struct.PyTreeNode):
    """The sampling parameters and token counts of one sequence, or of every slot (`*S`)."""

    seed: UInt32[Array, "*S 2"]
    temperature: Float32[Array, "*S"]
    top_k: Int32[Array, "*S"]
    top_p: Float32[Array, "*S"]
    min_p: Float32[Array, "*S"]
    presence_penalty: Float32[Array, "*S"]
    frequency_penalty: Float32[Array, "*S"]
    repetition_penalty: Float32[Array, "*S"]
    first_end_position: Int32[Array, "*S"]  # `min_tokens` bans the end tokens before this.
    wants_logprobs: Bool[Array, "*S"]
    processed_logprobs: Bool[Array, "*S"]
    bias: Float32[Array, "*S vocab"]
    is_end_token: Bool[Array, "*S vocab"]
    in_prompt: Bool[Array, "*S vocab"]
    counts: Int32[Array, "*S vocab"]  # How often each token has been generated.
    # What a constraint rules out at each position of the next window. The host writes it.
    banned: UInt32[Array, "*S window words"]

    @staticmethod
    def of(
        params: SamplingParams,
        seed: int,
        prompt: Sequence[int],
        ends: Collection[int],
        vocab: int,
        processed_logprobs: bool,
        bad_tokens: Collection[int] = (),
    ) -> "Sampler":
        """Make one sequence's sampler, in host memory.

        `ends` are the tokens that end it, and `bad_tokens` the `bad_words` that are one token long.
        """

        def by_token(tokens: Collection[int], values: object, dtype: type) -> np.ndarray:
            dense: np.ndarray = np.zeros(vocab, dtype)
            dense[list(tokens)] = values
            return dense

        biases = params.logit_bias or {}
        bias = by_token(biases, list(biases.values()), np.float32)
        bias[list(bad_tokens)] = -np.inf
        if params.allowed_token_ids:
            bias[~by_token(params.allowed_token_ids, True, bool)] = -np.inf
        temperature = params.temperature if params.temperature >= GREEDY_BELOW else 0
        fields: dict[str, Any] = {
            "seed": np.array(divmod(seed % 2**64, 2**32), np.uint32),
            "temperature": np.float32(temperature),
            "top_k": np.int32(params.top_k if params.top_k < vocab else 0),
            "top_p": np.float32(params.top_p),
            "min_p": np.float32(params.min_p),
            "presence_penalty": np.float32(params.presence_penalty),
            "frequency_penalty": np.float32(params.frequency_penalty),
            "repetition_penalty": np.float32(params.repetition_penalty),
            "first_end_position": np.int32(min(len(prompt) + params.min_tokens, 2**31 - 1)),
            "wants_logprobs": np.bool_(params.logprobs is not None),
            "processed_logprobs": np.bool_(processed_logprobs),
            "bias": bias,
            "is_end_token": by_token(ends, True, bool),
            "in_prompt": by_token(prompt, True, bool),
            "counts": np.zeros(vocab, np.int32),
            "banned": np.zeros((MAX_DRAFTS + 1, mask_words(vocab)), np.uint32),
        }
        return Sampler(**fields)


def apply_penalties(
    logits: Float32[Array, " vocab"],
    sampler: Sampler,
    counts: Int32[Array, " vocab"],
    position: Int32[Array, ""],
) -> Float32[Array, " vocab"]:
    """Apply the rules that precede temperature. `counts` are of the tokens before `position`."""
    logits += sampler.bias
    repeated = jnp.where(
        logits > 0, logits / sampler.repetition_penalty, logits * sampler.repetition_penalty
    )
    logits = jnp.where(sampler.in_prompt | (counts > 0), no_fma(repeated), logits)
    logits -= jnp.where(
        counts > 0, no_fma(sampler.frequency_penalty * counts) + sampler.presence_penalty, 0
    )
    banned = sampler.is_end_token & (position < sampler.first_end_position)
    return jnp.where(banned, -jnp.inf, logits)


def filtered(logits: Float32[Array, " vocab"], sampler: Sampler) -> Float32[Array, " vocab"]:
    """Apply temperature, min-p, top-k and top-p. A token that is dropped gets minus infinity."""
    return truncated(apply_temperature(logits, sampler), sampler.top_k, sampler.top_p)


def apply_temperature(
    logits: Float32[Array, " vocab"], sampler: Sampler, largest: Float32[Array, ""] | None = None
) -> Float32[Array, " vocab"]:
    """Apply temperature and min-p. The `largest` logit becomes zero."""
    logits = (logits - (logits.max() if largest is None else largest)) / sampler.temperature
    return jnp.where(logits >= jnp.log(sampler.min_p), logits, -jnp.inf)
