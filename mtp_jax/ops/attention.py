"""The reference for causal attention over a paged KV cache."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float, Float32, Int32, Shaped

from mtp_jax.limits import BLOCK
from mtp_jax.ops import Numerics
from mtp_jax.ops.attention_gates import AttentionGates, Heads
from mtp_jax.ops.dense import no_fma, tree_sum
from mtp_jax.quant import LayerIndex, fp8
from mtp_jax.quant.storage import pack, unpack

_einsum = partial(jnp.einsum, precision="highest")

_TILE = 8  # Consecutive queries that attend together.

FP8_BITS = np.dtype(np.uint8)
"""The dtype of a pool that holds E4M3."""

MASKED = -1e30
"""The score of a masked key. It is finite, so that a query that sees no key gives no NaN."""

Softmax = tuple[Array, Array, Array]
"""An online softmax: the largest score, the sum of the weights, and the weighted sum of values."""


class Span(NamedTuple):
    """How many positions before and after its own a query sees. None is all of them."""

    behind: int | None = None
    ahead: int = 0

    def sees(self, query: Int32[Array, "..."], key: Int32[Array, "..."]) -> Bool[Array, "..."]:
        """Whether the queries at these positions see the keys at those."""
        visible = key <= (query + self.ahead if self.ahead else query)
        return visible if self.behind is None else visible & (query - self.behind <= key)


CAUSAL = Span()
"""The target model's. Only a block drafter has another."""


def to_cache(x: Float32[Array, "*shape"], stored: np.dtype) -> Shaped[Array, "*shape"]:
    """Round keys or values for a pool of dtype `stored`."""
    if stored != FP8_BITS:
        return pack(x, stored)
    return lax.bitcast_convert_type(saturated(x).astype(jnp.float8_e4m3fn), FP8_BITS)


def saturated(x: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """Clip finite numbers to the range of E4M3, and make the others NaN."""
    clipped = jnp.minimum(jnp.maximum(x, -fp8.LARGEST_E4M3), fp8.LARGEST_E4M3)
    return jnp.where(jnp.abs(x) < jnp.inf, clipped, jnp.nan)


def from_cache(stored: Shaped[Array | np.ndarray, "*shape"]) -> Float[Array, "*shape"]:
    """View a pool, or a slice of one, as the floats that it holds."""
    return fp8.as_floats(stored) if stored.dtype == FP8_BITS else unpack(stored)


class Pages(struct.PyTreeNode):
    """The KV cache: a pool of pages that all sequences share. A page has every layer's entries."""

    keys: Shaped[Array, "P layers G L D"]
    values: Shaped[Array, "P layers G L D"]

    def write(
        self,
        layer: LayerIndex,
        tables: Int32[Array, "rows M"],
        positions: Int32[Array, "rows Q"],
        k: Float32[Array, "rows Q G D"],
        v: Float32[Array, "rows Q G D"],
    ) -> "Pages":
        """Store keys and values at `positions`, through each row's page table."""
        page = jnp.take_along_axis(tables, positions // BLOCK, axis=1)
        places = page, layer.value, slice(None), positions % BLOCK
        return Pages(
            self.keys.at[places].set(to_cache(k, self.keys.dtype)),
            self.values.at[places].set(to_cache(v, self.values.dtype)),
        )


def paged_attention(
    q: Float32[Array, "rows Q Hq D"],
    pages: Pages,
    layer: LayerIndex,
    tables: Int32[Array, "rows M"],
    starts: Int32[Array, " rows"],
    lengths: Int32[Array, " rows"],
    first: int,
    numerics: Numerics,
    span: Span = CAUSAL,
) -> Float32[Array, "rows Q Hq D"]:
    """Attend from consecutive queries to the keys from position `first` onwards.

    Row i holds `lengths[i]` queries, starting at position `starts[i]`. Empty rows come last.
    `first` is 1 for the MTP head, which has no key at position 0.

    Blocks and windows alike are cut into tiles of one size, so every matmul has the same shape.
    """
    rows, queries, heads, width = q.shape
    tiles = jnp.pad(q, ((0, 0), (0, -queries % _TILE), (0, 0), (0, 0)))
    tiles = tiles.reshape(rows, -1, _TILE, heads, width)

    def one_row(row: Array, out: Array) -> Array:
        def one_tile(tile: Array, out: Array) -> Array:
            start = starts[row] + tile * _TILE
            end = jnp.minimum(start + _TILE + span.ahead, starts[row] + lengths[row])
            attended = _attend(tiles[row, tile], pages, layer, tables[row], start, end, first, span)
            return out.at[row, tile].set(attended)

        return lax.fori_loop(0, (lengths[row] + _TILE - 1) // _TILE, one_tile, out)

    out = lax.fori_loop(0, (lengths > 0).sum(), one_row, jnp.zeros_like(tiles))
    return out.reshape(rows, -1, heads, width)[:, :queries]


def attention_step(
    pages: Pages,
    layer: LayerIndex,
    gates: AttentionGates,
    x: Heads,
    tables: Int32[Array, "rows M"],
    starts: Int32[Array, " rows"],
    lengths: Int32[Array, " rows"],
    first: int,
    numerics: Numerics,
    attend: Callable[[Array, Pages, LayerIndex, Array, Array, Array, int, Numerics], Array],
) -> tuple[Pages, Float32[Array, "T Hq D"]]:
    """Write each row's keys and values, and attend with a backend's `paged_attention`.

    The Pallas kernel may round the result to bfloat16, so only a matmul may consume it.
    """
    q, k, v = (y.reshape(len(starts), -1, *y.shape[1:]) for y in gates.inputs(x, tree_sum))
    positions = starts[:, None] + jnp.arange(q.shape[1])
    pages = pages.write(layer, tables, positions, k, v)
    attended = attend(q, pages, layer, tables, starts, lengths, first, numerics)
    return pages, gates.output(attended.reshape(-1, *q.shape[2:]), x)


def _attend(
    q: Float32[Array, "Q Hq D"],
    pages: Pages,
    layer: LayerIndex,
    table: Int32[Array, " M"],
    start: Int32[Array, ""],
    end: Int32[Array, ""],
    first: int,
    span: Span,
) -> Float32[Array, "Q Hq D"]:
    """Run an online softmax over the pages. A page that a query cannot see changes no bit of it."""
    queries, heads, width = q.shape
    kv_heads = pages.keys.shape[2]
    shape = (kv_heads, queries * heads // kv_heads)
    rows = q.reshape(queries, kv_heads, -1).swapaxes(0, 1).reshape(*shape, width)
    query_positions = start + jnp.repeat(jnp.arange(queries), heads // kv_heads)[:, None]

    def one_page(index: Array, softmax: Softmax) -> Softmax:
        old_max, denominator, numerator = softmax
        positions = index * BLOCK + jnp.arange(BLOCK)
        k = from_cache(pages.keys[table[index], layer.value]).astype(jnp.float32)
        v = from_cache(pages.values[table[index], layer.value]).astype(jnp.float32)
        visible = (first <= positions) & (positions < end) & span.sees(query_positions, positions)
        # A zero weight would not hide NaN in an unwritten value, or in that of a later token. So
        # such a value is zeroed, and its score becomes NaN for the queries that do see it.
        finite = jnp.isfinite(v).all(-1)
        v = jnp.where(finite[..., None], v, 0)
        scores = jnp.where(finite[:, None], _einsum("gqd,gld->gql", rows, k), jnp.nan)
        scores = jnp.where(visible, scores, MASKED)
        new_max = jnp.maximum(old_max, scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - new_max)
        rescale = jnp.exp(old_max - new_max)
        denominator = no_fma(denominator * rescale) + tree_sum(weights)
        numerator = no_fma(numerator * rescale) + _einsum("gql,gld->gqd", weights, v)
        return new_max, denominator, numerator

    empty = jnp.full((*shape, 1), MASKED), jnp.zeros((*shape, 1)), jnp.zeros_like(rows)
    _, denominator, numerator = lax.fori_loop(0, (end + BLOCK - 1) // BLOCK, one_page, empty)
    return (numerator / denominator).reshape(kv_heads, queries, -1).swapaxes(0, 1).reshape(q.shape)
