"""Rotary position embedding over the leading dimensions of each head, and its scalings."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Float32, Int32

from mtp_jax.config import Llama3Scaling, ModelConfig, Rope, Yarn


def frequencies(config: ModelConfig | Rope) -> Float32[np.ndarray, " pairs"]:
    """The angle, in radians per position, by which each pair of dimensions is rotated."""
    pairs = np.arange(config.rotary_dim // 2)
    plain = config.rope_theta ** (-pairs / len(pairs))
    scaling = config.rope_scaling
    if scaling is None:
        return plain.astype(np.float32)
    # Fast pairs keep their frequency, slow ones are stretched, and those between are blended.
    if isinstance(scaling, Llama3Scaling):
        full_turns = plain * scaling.original_length / math.tau
        ramp = np.interp(full_turns, [scaling.slow_turns, scaling.fast_turns], [1, 0])
    else:
        ramp = _yarn_ramp(config, scaling)
    return (plain * (1 - ramp) + plain / scaling.factor * ramp).astype(np.float32)


def amplitude(config: ModelConfig | Rope) -> float:
    """What the queries and the keys are multiplied by as they are rotated."""
    return config.rope_scaling.attention_factor if isinstance(config.rope_scaling, Yarn) else 1.0


def _yarn_ramp(config: ModelConfig | Rope, yarn: Yarn) -> Float[np.ndarray, " pairs"]:
    pairs = np.arange(config.rotary_dim // 2)

    def pair_that_turns(times: float) -> float:
        """The index of the pair that makes this many full turns over the original context."""
        return len(pairs) * math.log(yarn.original_length / (math.tau * times), config.rope_theta)

    fast = pair_that_turns(yarn.beta_fast)
    slow = pair_that_turns(yarn.beta_slow)
    if yarn.truncate:
        fast = math.floor(fast)
        slow = math.ceil(slow)
    fast = max(fast, 0)
    slow = min(slow, config.rotary_dim - 1)
    return np.clip((pairs - fast) / (slow - fast or 1e-3), 0, 1)


def turns(positions: Int32[Array, " T"], config: ModelConfig | Rope) -> Float32[Array, "T 2 pairs"]:
    """The cosine and the sine of each pair's angle, times YaRN's attention factor."""
    angles = positions[:, None].astype(jnp.float32) * frequencies(config)
    return amplitude(config) * jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1)
