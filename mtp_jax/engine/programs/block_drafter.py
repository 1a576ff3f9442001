"""Runs a block drafter: fills its cache after the target model, and asks it for a block."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float32, Int32

from mtp_jax.drafters.block import (
    BlockContext,
    BlockDrafter,
    CacheContext,
    Operations,
    over_leading_axes,
)
from mtp_jax.drafters.drafting import PARAMS, DraftCarry, as_ids
from mtp_jax.engine.programs.cache import Cache
from mtp_jax.engine.programs.rows import Rows
from mtp_jax.engine.programs.setup import Setup
from mtp_jax.errors import InputError
from mtp_jax.limits import BLOCK, pages_for
from mtp_jax.model.network import Weights, assemble
from mtp_jax.ops import logprobs
from mtp_jax.ops.attention import Pages, Span
from mtp_jax.quant import LayerIndex


@jax.named_scope("drafter_cache")
def with_draft_kv(
    weights: Weights,
    cache: Cache,
    pages: Pages | None,
    tokens: Int32[Array, " T"],
    hidden: Float32[Array, "T H"],
    layers: Float32[Array, "T read H"],
) -> Pages | None:
    """Like the target model's, the entries of rejected drafts are masked and later overwritten."""
    drafter = cache.setup.drafting.block_drafter
    if not (drafter and drafter.cache_shape and pages):
        return pages
    rows = cache.rows
    ops = Operations(cache.context.ops)
    hidden = jax.lax.optimization_barrier(hidden)
    context = CacheContext(tokens, rows.flat_positions, layers, hidden, ops)
    entries = drafter.keys_values(weights.get(PARAMS), context)
    depth, *head_shape = drafter.cache_shape
    shapes = [jnp.shape(x) for entry in entries for x in entry]
    if shapes != [(len(tokens), *head_shape)] * 2 * depth:
        raise InputError(
            f"a drafter's keys_values must give {depth} pairs of shape "
            f"{(len(tokens), *head_shape)}, not arrays of shapes {shapes!s:.200}"
        )
    for layer, entry in enumerate(entries):
        k, v = (rows.by_row(jnp.asarray(x, jnp.float32)) for x in entry)
        place = LayerIndex.of(layer), rows.tables, rows.positions
        pages = pages.write(*place, k, v)
    return pages


def draft_block(
    weights: Weights, drafter: BlockDrafter, cache: Cache, pages: Pages | None, carry: DraftCarry
) -> tuple[Pages | None, Any]:
    """Return the drafter's pages, with provisional entries, and its block for `cache.rows`."""
    setup = cache.setup
    model = assemble(setup.config, weights)
    ctx = cache.context
    rows = cache.rows
    attend = _Attention(setup, rows, pages)
    vocab = setup.config.vocab_size
    context = BlockContext(
        k=rows.width - 1,
        token=carry.token,
        position=rows.starts,
        hidden=carry.hidden,
        ops=Operations(ctx.ops),
        embed=over_leading_axes(lambda ids: model.embed(as_ids(ids, vocab), ctx), 0),
        logits=over_leading_axes(partial(model.logits, ctx=ctx), 1),
        top_k=partial(_top_k, setup),
        attend=attend,
    )
    block = drafter.draft_block(weights.get(PARAMS), carry.state, context)
    if type(drafter).draft is not BlockDrafter.draft:
        return attend.pages, block
    wanted = len(carry.token), context.k
    if getattr(block, "shape", None) not in (wanted, (*wanted, vocab)):
        raise InputError(
            f"a drafter's block must be ids of shape {wanted} or logits of shape "
            f"{(*wanted, vocab)}, not {getattr(block, 'shape', type(block).__name__)}"
        )
    return attend.pages, jnp.asarray(block)


def _top_k(
    setup: Setup, logits: Float32[Array, "*rows vocab"], count: int
) -> tuple[Float32[Array, "*rows count"], Int32[Array, "*rows count"]]:
    """On a GPU, the kernel that reports log-probabilities finds them without a sort."""
    flat = logits.reshape(-1, logits.shape[-1])
    if "score" in setup.kernels.pallas and count <= logprobs.MAX_LOGPROBS:
        wanted: Bool[Array, " flat"] = jnp.ones(len(flat), bool)
        ids = setup.kernels.score(flat, jnp.zeros(len(flat), jnp.int32), wanted).top_tokens
    else:
        _, ids = jax.vmap(partial(logprobs.top_k, count=count))(flat)
    ids = as_ids(ids[:, :count], flat.shape[1]).reshape(*logits.shape[:-1], count)
    return jnp.take_along_axis(logits, ids, axis=-1), ids


@dataclass
class _Attention:
    """Each call by the drafter replaces `pages` with pages that hold its keys and values."""

    setup: Setup
    rows: Rows
    pages: Pages | None

    def __call__(
        self,
        layer: int,
        q: Array,
        k: Array,
        v: Array,
        causal: bool = True,
        window: int | None = None,
    ) -> Array:
        rows = self.rows
        if self.pages is None:
            raise InputError("a drafter that attends needs a cache_shape")
        _, depth, heads, _, width = self.pages.keys.shape
        wanted = (*rows.positions.shape, heads, width)
        fits = q.ndim == 4 and (*q.shape[:2], heads, q.shape[3]) == k.shape == v.shape == wanted
        if not (fits and q.shape[2] % heads == 0 and layer in range(depth)):
            raise InputError(
                f"attend needs a layer below {depth}, keys and values of shape {wanted}, and "
                f"queries with a multiple of those heads, not {layer}, {k.shape} and {q.shape}"
            )
        index = LayerIndex.of(layer)
        self.pages = self.pages.write(index, rows.tables, rows.positions, k, v)
        behind = None if window is None else window - 1
        ahead = 0 if causal else min(rows.width, window or BLOCK) - 1
        tables, starts = self._visible_pages(behind)
        return self.setup.kernels.paged_attention(
            q * width**-0.5,
            self.pages,
            index,
            tables,
            starts,
            rows.lengths,
            0,
            self.setup.numerics,
            Span(behind, ahead),
        )

    def _visible_pages(self, behind: int | None) -> tuple[Array, Array]:
        """Drop the pages before a sliding window, and count positions from the first that stays."""
        rows = self.rows
        if behind is None:
            return rows.tables, rows.starts
        dropped = jnp.maximum(rows.starts - behind, 0) // BLOCK
        count = min(pages_for(behind + rows.width) + 1, rows.tables.shape[1])
        columns = dropped[:, None] + jnp.arange(count)
        tables = jnp.take_along_axis(rows.tables, columns, axis=1, mode="clip")
        return tables, rows.starts - dropped * BLOCK
