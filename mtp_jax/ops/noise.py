"""Gumbel noise as a function of the seed, the position and the token id.

Users store seeds to reproduce their outputs, so this function must never change.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.random import threefry_2x32
from jaxtyping import Float32, Int32, UInt32

from mtp_jax.ops.dense import no_fma

_ULP = 2.0**-23


def gumbel(
    seed: UInt32[Array, " 2"],
    position: Int32[Array, ""],
    vocab: int,
    tokens: Int32[Array, " n"] | None = None,
) -> Float32[Array, " n"]:
    """Return the noise of `tokens`, or of the whole vocabulary if none are given.

    It equals `jax.random.gumbel` in `high` mode, whose precision reaches the far tail of a large
    vocabulary. Each value depends only on its token's own two counters, so a few tokens are cheap.
    """
    key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
    tokens = jnp.arange(vocab) if tokens is None else tokens
    counters = jnp.stack([tokens, vocab + tokens]).astype(jnp.uint32)
    first, second = threefry_2x32(jax.random.key_data(key), jnp.stack([0 * counters, counters]))
    coarse, fine = first ^ second
    return gumbel_of_bits(coarse, fine, jnp.log1p)


def gumbel_of_bits(
    coarse_bits: UInt32[Array, " n"],
    fine_bits: UInt32[Array, " n"],
    log1p: Callable[[Array], Array],
) -> Float32[Array, " n"]:
    """Turn two random words into Gumbel noise.

    The coarse bits give a uniform number. If it is below a half, where the noise is large, the fine
    bits extend its precision.
    """
    coarse = no_fma((coarse_bits >> 9).astype(jnp.float32) * _ULP)
    fine = no_fma((fine_bits >> 9).astype(jnp.float32) * _ULP)
    refined = coarse + no_fma(fine * _ULP) + jnp.finfo(jnp.float32).tiny
    return -jnp.log(-log1p(-jnp.where(coarse < 0.5, refined, coarse)))
