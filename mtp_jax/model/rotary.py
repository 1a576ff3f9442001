"""Rotary position embedding over the leading dimensions of each head, with YaRN."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float32, Int32

from mtp_jax.config import ModelConfig, Rope


def frequencies(config: ModelConfig | Rope) -> Float32[np.ndarray, " pairs"]:
    """The angle, in radians per position, by which each pair of dimensions is rotated."""
    pairs = np.arange(config.rotary_dim // 2)
    plain = config.rope_theta ** (-pairs / len(pairs))
    yarn = config.yarn
    if yarn is None:
        return plain.astype(np.float32)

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
    # Fast pairs keep their frequency, slow ones are stretched, and those between are blended.
    ramp = np.clip((pairs - fast) / (slow - fast or 1e-3), 0, 1)
    return (plain * (1 - ramp) + plain / yarn.factor * ramp).astype(np.float32)


def turns(positions: Int32[Array, " T"], config: ModelConfig | Rope) -> Float32[Array, "T 2 pairs"]:
    """The cosine and the sine of each pair's angle, times YaRN's attention factor."""
    angles = positions[:, None].astype(jnp.float32) * frequencies(config)
    scale = config.yarn.attention_factor if config.yarn else 1.0
    return scale * jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1)
