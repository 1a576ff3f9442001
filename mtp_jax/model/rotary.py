"""Rotary position embedding over the leading dimensions of each head, with YaRN."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float32, Int32

from mtp_jax.config import ModelConfig
from mtp_jax.ops.dense import rounded


def frequencies(config: ModelConfig) -> Float32[np.ndarray, " pairs"]:
    """Radians per position for each rotating pair."""
    pairs = np.arange(config.rotary_dim // 2)
    plain = config.rope_theta ** (-pairs / len(pairs))
    if (yarn := config.yarn) is None:
        return plain.astype(np.float32)

    def pair_that_turns(times: float) -> float:
        return len(pairs) * math.log(yarn.original_length / (math.tau * times), config.rope_theta)

    fast, slow = pair_that_turns(yarn.beta_fast), pair_that_turns(yarn.beta_slow)
    if yarn.truncate:
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, config.rotary_dim - 1)
    ramp = np.clip((pairs - fast) / (slow - fast or 1e-3), 0, 1)
    return (plain * (1 - ramp) + plain / yarn.factor * ramp).astype(np.float32)


def rotate(
    x: Float32[Array, "T heads D"], positions: Int32[Array, " T"], config: ModelConfig
) -> Float32[Array, "T heads D"]:
    """Turn dimension j with dimension j + rotary_dim / 2, and leave the rest alone."""
    angles = positions[:, None, None].astype(jnp.float32) * frequencies(config)
    scale = config.yarn.attention_factor if config.yarn else 1.0
    cos, sin = scale * jnp.cos(angles), scale * jnp.sin(angles)
    a, b, rest = jnp.split(x, [config.rotary_dim // 2, config.rotary_dim], axis=-1)
    turned = rounded(a * cos) - rounded(b * sin), rounded(b * cos) + rounded(a * sin)
    return jnp.concatenate([*turned, rest], axis=-1)
