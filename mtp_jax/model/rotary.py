"""Rotary position embedding over the leading dimensions of each head, with YaRN."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float32, Int32

from mtp_jax.config import ModelConfig


def frequencies(config: ModelConfig) -> Float32[np.ndarray, " pairs"]:
    """Radians per position for each rotating pair."""
    pairs = np.arange(config.rotary_dim // 2)
    plain = config.rope_theta ** (-pairs / len(pairs))
    if (yarn := config.yarn) is None:
        return plain.astype(np.float32)

    def pair_that_turns(times: float) -> float:
        return len(pairs) * math.log(yarn.original_length / (math.tau * times), config.rope_theta)

    fast = pair_that_turns(yarn.beta_fast)
    slow = pair_that_turns(yarn.beta_slow)
    if yarn.truncate:
        fast = math.floor(fast)
        slow = math.ceil(slow)
    fast = max(fast, 0)
    slow = min(slow, config.rotary_dim - 1)
    ramp = np.clip((pairs - fast) / (slow - fast or 1e-3), 0, 1)
    return (plain * (1 - ramp) + plain / yarn.factor * ramp).astype(np.float32)


def turns(
    positions: Int32[Array, " T"], config: ModelConfig
) -> tuple[Float32[Array, "T pairs"], Float32[Array, "T pairs"]]:
    """The cosine and the sine of each pair's angle, both scaled as YaRN asks."""
    angles = positions[:, None].astype(jnp.float32) * frequencies(config)
    scale = config.yarn.attention_factor if config.yarn else 1.0
    return scale * jnp.cos(angles), scale * jnp.sin(angles)
