"""The DeltaNet's arithmetic, for the kernels of both prefill and decode. See `ops.delta_rule`.

A token must get the same bits from both. So every formula is written once, here, and no rounding is
left to the compiler: a product that meets a sum goes through `no_fma` or `fma`. Every sum runs
along a row of a fixed layout, in an order that does not depend on the number of rows. No row spans
two warps, so the sums need no shared memory and are safe in a program of several warpgroups.
"""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float32

from mtp_jax.ops.delta_gates import L2_NORM_EPS, DeltaGates
from mtp_jax.ops.dense import no_fma, tree_sum
from mtp_jax.ops.pallas import mosaic
from mtp_jax.ops.pallas.mosaic import BY_CHANNEL, THREADS, Ref, fma, load, plgpu, repeated, tiled
from mtp_jax.quant import Layered

HEAD_DIM = THREADS
"""The width of a key head and of a value head. The convolution's channels are all of the query
heads, then the key heads, then the value heads, and a vector is any one of those."""

_WARPS = 4
_STRIP = 32  # The columns of the state that one load of four floats by eight threads covers.

# Eight threads hold a row of the state. With fewer, each would load more of every key and query.
# With more, each dot product would take more shuffles.
STATE = tiled((16, _STRIP), (4, _STRIP), (4,), warps=(-5,), lanes=(-3, -2))
PER_VALUE = STATE.reduce(1)
PER_KEY = STATE.reduce(0)
# A warp holds every channel of a token, so a norm stays within warps.
BY_TOKEN = tiled((_WARPS, HEAD_DIM), (4,), warps=(-3,), lanes=(-2,))
# Every thread holds all of a short column of scalars.
EVERYWHERE = tiled((1, 1), warps=(plgpu.Replicated(_WARPS),), lanes=(plgpu.Replicated(32),))


def stacked(gates: DeltaGates) -> DeltaGates:
    """Return `gates` with every weight `Layered`, as a kernel takes them."""
    return jax.tree.map(Layered.of, gates, is_leaf=lambda x: isinstance(x, Layered))


def channels(vector: Array) -> Any:
    """Return the slice of the convolution's channels that a vector covers."""
    return pl.ds(vector * HEAD_DIM, HEAD_DIM)


def norm_scratch(*leading: int, tokens: int) -> Any:
    """Describe the shared memory in which a warpgroup normalises so many tokens."""
    return plgpu.SMEM((*leading, pl.cdiv(tokens, _WARPS) * _WARPS, HEAD_DIM), jnp.float32)


def query_key_or_value(
    scratch: Ref,
    taps: Ref,
    history: Ref,
    qkv: Float32[Array, "tokens K"],
    vector: Array,
    key_heads: int,
    interpret: bool,
) -> Float32[Array, "tokens K"]:
    """Convolve one vector's `qkv`, which follows `history`. Normalise it if it is no value."""
    products = []
    for tap, seen in enumerate(_lagged(history.at[:, channels(vector)], qkv)):
        weight = mosaic.for_each_token(taps.at[channels(vector), 0, tap], len(qkv))
        products.append(no_fma(weight * seen))
    y = mosaic.silu(reduce(add, products))

    def l2_normed() -> Array:
        scale = jnp.where(vector < key_heads, HEAD_DIM**-0.5, 1.0)
        return normalised([y], 1, L2_NORM_EPS, interpret, scratch)[0] * scale

    return lax.cond(vector < 2 * key_heads, l2_normed, lambda: y)


def decay_and_beta(
    log_rate: Float32[Array, ""],
    dt_bias: Float32[Array, ""],
    a: Float32[Array, "*tokens"],
    b: Float32[Array, "*tokens"],
) -> tuple[Float32[Array, "*tokens"], Float32[Array, "*tokens"]]:
    """Compute one head's gates."""
    dt = a + dt_bias
    dt = jnp.maximum(dt, 0.0) + no_fma(jnp.log(1 + no_fma(jnp.exp(-jnp.abs(dt)))))  # Softplus.
    return jnp.exp(no_fma(-jnp.exp(log_rate) * dt)), mosaic.sigmoid(b)


def read(
    state: Float32[Array, "rows K"], vector: Float32[Array, " K"], interpret: bool
) -> Float32[Array, " rows"]:
    """Multiply some rows of the state by a key or a query."""
    by_key = repeated(vector, state.shape, 1, STATE)
    total = state[:, :_STRIP] * by_key[:, :_STRIP]
    for start in range(_STRIP, HEAD_DIM, _STRIP):
        strip = slice(start, start + _STRIP)
        total = fma(state[:, strip], by_key[:, strip], total, STATE, interpret)
    return _row_sums(total, interpret)


def update_for(
    state: Float32[Array, "rows K"],
    decay: Float32[Array, ""],
    key: Float32[Array, " K"],
    value: Float32[Array, " rows"],
    beta: Float32[Array, ""],
    interpret: bool,
) -> Float32[Array, " rows"]:
    """Return the update that moves the decayed state's prediction for `key` towards `value`."""
    return beta * (value - no_fma(decay * read(state, key, interpret)))


def updated(
    state: Float32[Array, "rows K"],
    decay: Float32[Array, ""],
    key: Float32[Array, " K"],
    update: Float32[Array, " rows"],
    interpret: bool,
) -> Float32[Array, "rows K"]:
    """Return `decay state + update key^T`."""
    by_value = repeated(update, state.shape, 0, STATE)
    by_key = repeated(key, state.shape, 1, STATE)
    return fma(by_value, by_key, decay * state, STATE, interpret)


def normalised(
    parts: Sequence[Float32[Array, "_tokens n"]],
    count: int,
    eps: float,
    interpret: bool,
    scratch: Ref,
) -> list[Float32[Array, "_tokens n"]]:
    """Divide each row of each part by the root of `sum of squares / count + eps`."""
    places = [pl.ds(index * len(part), len(part)) for index, part in enumerate(parts)]
    scratch[: sum(map(len, parts))] = jnp.concatenate(parts)
    rows = load(scratch, BY_TOKEN)  # Any rows beyond those of the parts are ignored.
    squares = _row_sums(no_fma(rows * rows), interpret)
    scale = lax.rsqrt(no_fma(squares * (1 / count)) + eps)
    scratch[...] = rows * repeated(scale, rows.shape, 0, BY_TOKEN)
    return [load(scratch.at[place], BY_CHANNEL) for place in places]


def _lagged(history: Ref, x: Float32[Array, "tokens n"]) -> list[Float32[Array, "tokens n"]]:
    """Return what each tap of the convolution reads, oldest first."""
    count = history.shape[0]
    if len(x) == 1:  # Mosaic cannot slice a single row from registers.
        return [*(load(history.at[pl.ds(at, 1)], BY_CHANNEL) for at in range(count)), x]
    joined = jnp.concatenate([load(history, BY_CHANNEL), x])
    return [joined[at : at + len(x)] for at in range(count + 1)]


def _row_sums(x: Float32[Array, "rows n"], interpret: bool) -> Float32[Array, " rows"]:
    """On a GPU the layout fixes the order of the sum. The interpreter would leave it to XLA."""
    return tree_sum(x)[:, 0] if interpret else x.sum(1)
