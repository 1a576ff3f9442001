"""The reference for causal attention over a paged KV cache."""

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
from mtp_jax.quant.storage import pack, unpack

_einsum = partial(jnp.einsum, precision="highest")

MASKED = -1e30
"""The score of a masked key. It is finite, so that a query that sees no key gives no NaN."""

Softmax = tuple[Array, Array, Array]
"""An online softmax: the largest score, the sum of the weights, and the weighted sum of values."""


class Pages(struct.PyTreeNode):
    """One layer's KV cache: a pool of pages that all sequences share."""

    keys: Shaped[Array, "P G L D"]
    values: Shaped[Array, "P G L D"]

    def write(
        self,
        tables: Int32[Array, "rows M"],
        positions: Int32[Array, "rows Q"],
        k: Float32[Array, "rows Q G D"],
        v: Float32[Array, "rows Q G D"],
    ) -> "Pages":
        """Store keys and values at `positions`, through each row's page table."""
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

    Row i holds `lengths[i]` queries, starting at position `starts[i]`. Empty rows come last, and in
    decode all other rows are full. `first` is 1 for the MTP head, which has no key at position 0.

    Prefill takes a block's queries together. Decode takes a window's one at a time, so that no
    matmul's shape depends on the number of drafts.
    """
    if numerics.prefill:
        return _attend_in_groups(q, pages, tables, starts, lengths, first)
    offsets = jnp.arange(q.shape[1])
    singles = q.reshape(-1, 1, *q.shape[2:])
    starts = starts[:, None] + offsets
    lengths = (offsets < lengths[:, None]).astype(jnp.int32)
    out = _attend_in_groups(singles, pages, tables, starts.ravel(), lengths.ravel(), first)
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
    attend: Callable[[Array, Pages, Array, Array, Array, int, Numerics], Array],
) -> tuple[Pages, Float32[Array, "T Hq D"]]:
    """Write each window's keys and values, and attend with a backend's `paged_attention`.

    The Pallas kernel may round the result to bfloat16, so only a matmul may consume it.
    """
    q, k, v = (y.reshape(len(starts), -1, *y.shape[1:]) for y in gates.inputs(x, tree_sum))
    positions = starts[:, None] + jnp.arange(q.shape[1])
    pages = pages.write(tables, positions, k, v)
    attended = attend(q, pages, tables, starts, lengths, first, numerics)
    return pages, gates.output(attended.reshape(-1, *q.shape[2:]), x)


def _attend_in_groups(
    q: Float32[Array, "groups Q Hq D"],
    pages: Pages,
    tables: Int32[Array, "rows M"],
    starts: Int32[Array, " groups"],
    lengths: Int32[Array, " groups"],
    first: int,
) -> Float32[Array, "groups Q Hq D"]:
    """Run an online softmax over the pages, for one group of queries after another.

    The loops' bodies have the same shapes in any batch, so every sum has a single order.
    """
    _, queries, heads, width = q.shape
    kv_heads = pages.keys.shape[1]
    groups_per_table = len(q) // len(tables)
    shape = (kv_heads, queries * heads // kv_heads)
    offsets = jnp.repeat(jnp.arange(queries), heads // kv_heads)[:, None]

    def one_group(group: Array, out: Array) -> Array:
        rows = q[group].reshape(queries, kv_heads, -1).swapaxes(0, 1).reshape(*shape, width)
        start = starts[group]
        end = starts[group] + lengths[group]

        def one_page(index: Array, softmax: Softmax) -> Softmax:
            old_max, denominator, numerator = softmax
            page = tables[group // groups_per_table, index]
            positions = index * BLOCK + jnp.arange(BLOCK)
            written = (first <= positions) & (positions < end)
            k = unpack(pages.keys[page]).astype(jnp.float32)
            v = unpack(pages.values[page]).astype(jnp.float32)
            visible = written & (positions <= start + offsets)
            scores = jnp.where(visible, _einsum("gqd,gld->gql", rows, k), MASKED)
            new_max = jnp.maximum(old_max, scores.max(-1, keepdims=True))
            weights = jnp.exp(scores - new_max)
            rescale = jnp.exp(old_max - new_max)
            # The unwritten part of a page may hold NaN, which a zero weight would not hide.
            added = _einsum("gql,gld->gqd", weights, jnp.where(written[:, None], v, 0))
            denominator = no_fma(denominator * rescale) + tree_sum(weights)
            numerator = no_fma(numerator * rescale) + added
            return new_max, denominator, numerator

        empty = jnp.full((*shape, 1), MASKED), jnp.zeros((*shape, 1)), jnp.zeros_like(rows)
        _, denominator, numerator = lax.fori_loop(0, (end + BLOCK - 1) // BLOCK, one_page, empty)
        result = (numerator / denominator).reshape(kv_heads, queries, -1).swapaxes(0, 1)
        return out.at[group].set(result.reshape(q.shape[1:]))

    return lax.fori_loop(0, (lengths > 0).sum(), one_group, jnp.zeros_like(q))
