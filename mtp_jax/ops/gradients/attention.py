"""Causal attention a tile at a time, with FlashAttention's backward pass (arXiv 2205.14135)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float32, Int32

from mtp_jax.ops.attention import MASKED

_SMALL_TILE = 64
_LARGE_TILE = 256  # For long inputs, where a tile's overlap with other sequences costs little.


def causal_attention(
    q: Float32[Array, "T Hq D"],
    k: Float32[Array, "T G D"],
    v: Float32[Array, "T G D"],
    first: Int32[Array, " T"],
    precision: str,
) -> tuple[Float32[Array, "T Hq D"], Float32[Array, "T Hq"]]:
    """Token t sees the tokens from `first[t]` to t, so sequences may lie end to end.

    Also return the logarithm of each softmax's denominator.
    """
    tokens, heads, width = q.shape
    tile = _LARGE_TILE if tokens >= 8 * _LARGE_TILE else _SMALL_TILE
    padding = -tokens % tile

    def in_tiles(x: Array) -> Array:
        """To [tiles, KV heads, tokens times the heads of a group, width]."""
        x = jnp.pad(x, ((0, padding), (0, 0), (0, 0))).reshape(
            -1, tile, k.shape[1], x.size // tokens // k.shape[1]
        )
        return x.swapaxes(1, 2).reshape(len(x), k.shape[1], -1, width)

    def by_token(x: Array) -> Array:
        x = x.reshape(*x.shape[:2], tile, -1).swapaxes(1, 2)
        return x.reshape(tokens + padding, heads, -1)[:tokens]

    first = jnp.concatenate([first, jnp.arange(tokens, tokens + padding)]).reshape(-1, tile)
    out, normaliser = _attend(precision, in_tiles(q), in_tiles(k), in_tiles(v), first)
    return by_token(out), by_token(normaliser)[..., 0]


def _over_keys(
    precision: str,
    index: Array,
    q: Array,
    k: Array,
    first: Array,
    step: Callable[..., Any],
    start: Any,
) -> Any:
    """Fold `step(place, scores, carry)` over the tiles of keys that one tile of queries sees."""
    tile = len(first)
    group = q.shape[1] // tile
    earliest = jnp.repeat(first, group)[:, None]
    latest = jnp.repeat(index * tile + jnp.arange(tile), group)[:, None]

    def one_tile(place: Array, carry: Any) -> Any:
        keys = place * tile + jnp.arange(tile)
        scores = jnp.einsum("gqd,gkd->gqk", q, k[place], precision=precision)
        return step(place, jnp.where((earliest <= keys) & (keys <= latest), scores, MASKED), carry)

    return lax.fori_loop(first.min() // tile, index + 1, one_tile, start)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(precision: str, q: Array, k: Array, v: Array, first: Array) -> tuple[Array, Array]:
    def add(place: Array, scores: Array, carry: Any) -> Any:
        old_max, total, out = carry
        new_max = jnp.maximum(old_max, scores.max(-1, keepdims=True))
        weights, rescale = jnp.exp(scores - new_max), jnp.exp(old_max - new_max)
        out = out * rescale + jnp.einsum("gqk,gkd->gqd", weights, v[place], precision=precision)
        return new_max, total * rescale + weights.sum(-1, keepdims=True), out

    def one_tile(index: Array) -> tuple[Array, Array]:
        column = jnp.zeros_like(q[0, ..., :1])
        empty = column + MASKED, column, jnp.zeros_like(q[0])
        largest, total, out = _over_keys(precision, index, q[index], k, first[index], add, empty)
        return out / total, largest + jnp.log(total)

    return lax.map(one_tile, jnp.arange(len(q)))


def _forward(precision: str, q: Array, k: Array, v: Array, first: Array) -> tuple[Any, Any]:
    results = _attend(precision, q, k, v, first)
    return results, (q, k, v, first, *results)


def _backward(precision: str, saved: Any, cotangents: tuple[Array, Array]) -> tuple[Any, ...]:
    q, k, v, first, out, normaliser = saved
    of_out, of_normaliser = cotangents
    baseline = (of_out * out).sum(-1, keepdims=True) - of_normaliser
    einsum = partial(jnp.einsum, precision=precision)

    def one_tile(carry: tuple[Array, Array], index: Array) -> tuple[Any, Array]:
        queries, incoming = q[index], of_out[index]

        def add(place: Array, scores: Array, carry: Any) -> Any:
            of_q, of_k, of_v = carry
            weights = jnp.exp(scores - normaliser[index])
            of_scores = weights * (einsum("gqd,gkd->gqk", incoming, v[place]) - baseline[index])
            return (
                of_q + einsum("gqk,gkd->gqd", of_scores, k[place]),
                of_k.at[place].add(einsum("gqk,gqd->gkd", of_scores, queries)),
                of_v.at[place].add(einsum("gqk,gqd->gkd", weights, incoming)),
            )

        start = jnp.zeros_like(queries), *carry
        of_q, *rest = _over_keys(precision, index, queries, k, first[index], add, start)
        return tuple(rest), of_q

    (of_k, of_v), of_q = lax.scan(one_tile, (jnp.zeros_like(k),) * 2, jnp.arange(len(q)))
    return of_q, of_k, of_v, None


_attend.defvjp(_forward, _backward)
