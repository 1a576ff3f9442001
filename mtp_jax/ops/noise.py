"""Gumbel noise as a function of the seed, the position and the token id.

Users store seeds to reproduce their outputs, so this function must never change.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.random import threefry_2x32
from jaxtyping import Float32, Int32, UInt32

from mtp_jax.ops.dense import no_fma

_ULP = 2.0**-23
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA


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
    tokens = jnp.arange(vocab) if tokens is None else tokens
    counters = jnp.stack([tokens, vocab + tokens]).astype(jnp.uint32)
    first, second = threefry_2x32(_key(seed, position), jnp.stack([0 * counters, counters]))
    coarse, fine = first ^ second
    return gumbel_of_bits(coarse, fine, jnp.log1p)


def gumbel_bound(
    seed: UInt32[Array, " 2"], position: Int32[Array, ""], vocab: int
) -> Float32[Array, " vocab"]:
    """At least each token's noise, and close to it where that is large. It takes half the hashing.

    The noise of a uniform number u is at most -log(u), and u is at least its coarse part. Read as
    an integer, a float's bits are no more than its scaled logarithm.
    """
    key = _key(seed, position)
    first, second = threefry((key[0], key[1]), jnp.arange(vocab, dtype=jnp.uint32))
    coarse = ((first ^ second) >> 9).astype(jnp.int32).astype(jnp.float32) * _ULP
    below_one = 0x3F800000 - lax.bitcast_convert_type(coarse, jnp.int32)
    # The margin is far above any rounding error.
    return no_fma(below_one.astype(jnp.float32) * (math.log(2) * _ULP)) + 1e-3


def _key(seed: UInt32[Array, " 2"], position: Int32[Array, ""]) -> UInt32[Array, " 2"]:
    key = jax.random.wrap_key_data(seed, impl="threefry2x32")
    return jax.random.key_data(jax.random.fold_in(key, position))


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


def threefry(
    key: tuple[UInt32[Array, ""], UInt32[Array, ""]], counter: UInt32[Array, "*shape"]
) -> tuple[UInt32[Array, "*shape"], UInt32[Array, "*shape"]]:
    """Encrypt the two words 0 and `counter` with 20 rounds of Threefry-2x32.

    JAX's own is a loop on a CPU, which XLA cannot fuse, and Mosaic cannot lower it.
    """
    schedule = *key, key[0] ^ key[1] ^ _KEY_PARITY
    high = key[0]
    low = counter + key[1]
    for injection in range(1, 6):
        for bits in _ROTATIONS[(injection - 1) % 2]:
            high += low
            low = high ^ ((low << bits) | (low >> (32 - bits)))
        high += schedule[injection % 3]
        low += schedule[(injection + 1) % 3] + injection
    return high, low
