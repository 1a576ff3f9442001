"""Causal attention over a pool of pages, reading only those that a request has filled."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Float32, Int32, Shaped

from mtp_jax.limits import BLOCK
from mtp_jax.ops import Numerics
from mtp_jax.ops.attention_gates import AttentionGates, Heads
from mtp_jax.ops.dense import no_fma, tree_sum
from mtp_jax.ops.storage import pack, unpack

_einsum = partial(jnp.einsum, precision="highest")
MASKED = -1e30  # Finite, so that a query that sees nothing gives no NaN.


class Pages(struct.PyTreeNode):
    """One layer's keys and values, for all requests."""

    keys: Shaped[Array, "P G L D"]
    values: Shaped[Array, "P G L D"]

    def write(
        self,
        tables: Int32[Array, "rows M"],
        positions: Int32[Array, "rows Q"],
        k: Float32[Array, "rows Q G D"],
        v: Float32[Array, "rows Q G D"],
    ) -> "Pages":
        page = jnp.take_along_axis(tables, positions // BLOCK, axis=1)
        offset = positions % BLOCK
        return Pages(
            self.keys.at[page, :, offset].set(pack(k, self.keys.dtype)),
            self.values.at[page, :, offset].set(pack(v, self.values.dtype)),
        )


def paged_attention(
    q: Float32[Array, "rows Q Hq D"],
    pages: Pages,
    tables: Int32[Array, "rows M"],
    starts: Int32[Array, " rows"],
    lengths: Int32[Array, " rows"],
    first: int,
    numerics: Numerics,
) -> Float32[Array, "rows Q Hq D"]:
    """Attend from consecutive queries to the keys from position `first` onwards.

    Row i holds `lengths[i]` queries from position `starts[i]`. Empty rows come last, and in
    decoding the others are full. A block's queries go together, and a window's one by one.
    """
    if numerics.prefill:
        return _by_group(q, pages, tables, starts, lengths, first)
    offsets = jnp.arange(q.shape[1])
    singles = q.reshape(-1, 1, *q.shape[2:])
    starts = starts[:, None] + offsets
    lengths = (offsets < lengths[:, None]).astype(jnp.int32)
    out = _by_group(singles, pages, tables, starts.ravel(), lengths.ravel(), first)
    return out.reshape(q.shape)


def attention_step(
    pages: Pages,
    gates: AttentionGates,
    x: Heads,
    tables: Int32[Array, "B M"],
    starts: Int32[Array, " B"],
    lengths: Int32[Array, " B"],
    first: int,
    numerics: Numerics,
    attend: Callable[..., Array] = paged_attention,
) -> tuple[Pages, Float32[Array, "T Hq D"]]:
    """Write each window's keys and values, and attend. Only matmuls may read the result."""
    q, k, v = (y.reshape(len(starts), -1, *y.shape[1:]) for y in gates.inputs(x, tree_sum))
    pages = pages.write(tables, starts[:, None] + jnp.arange(q.shape[1]), k, v)
    read = attend(q, pages, tables, starts, lengths, first, numerics)
    return pages, gates.output(read.reshape(-1, *q.shape[2:]), x)


def _by_group(
    q: Float32[Array, "groups Q Hq D"],
    pages: Pages,
    tables: Int32[Array, "rows M"],
    starts: Int32[Array, " groups"],
    lengths: Int32[Array, " groups"],
    first: int,
) -> Float32[Array, "groups Q Hq D"]:
    """Groups and pages are visited by loops with one fixed-shape body, so sums have one order."""
    _, queries, heads, width = q.shape
    kv_heads = pages.keys.shape[1]
    per_table = len(q) // len(tables)
    shape = (kv_heads, queries * heads // kv_heads)
    offsets = jnp.repeat(jnp.arange(queries), heads // kv_heads)[:, None]

    def one_group(group: Array, out: Array) -> Array:
        rows = q[group].reshape(queries, kv_heads, -1).swapaxes(0, 1).reshape(*shape, width)
        start = starts[group]
        end = starts[group] + lengths[group]

        def one_page(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            top, mass, mixed = carry
            page = tables[group // per_table, index]
            at = index * BLOCK + jnp.arange(BLOCK)
            filled = (first <= at) & (at < end)
            k, v = (unpack(pool[page]).astype(jnp.float32) for pool in (pages.keys, pages.values))
            visible = filled & (at <= start + offsets)
            scores = jnp.where(visible, _einsum("gqd,gld->gql", rows, k), MASKED)
            new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
            weights = jnp.exp(scores - new_top)
            fade = jnp.exp(top - new_top)
            # The unfilled part of a page may hold NaN, which a zero weight would not hide.
            added = _einsum("gql,gld->gqd", weights, jnp.where(filled[:, None], v, 0))
            return new_top, no_fma(mass * fade) + tree_sum(weights), no_fma(mixed * fade) + added

        empty = jnp.full((*shape, 1), MASKED), jnp.zeros((*shape, 1)), jnp.zeros_like(rows)
        _, mass, mixed = lax.fori_loop(0, (end + BLOCK - 1) // BLOCK, one_page, empty)
        result = (mixed / mass).reshape(kv_heads, queries, -1).swapaxes(0, 1)
        return out.at[group].set(result.reshape(q.shape[1:]))

    return lax.fori_loop(0, (lengths > 0).sum(), one_group, jnp.zeros_like(q))
