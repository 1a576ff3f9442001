"""The backend for a GPU that cannot run the Pallas kernels: plain JAX on all rows at once.

Each function computes what the reference of the same name does. They leave the order of sums to XLA
and cuBLAS, so they are not batch-invariant. No loop here starts from a large array of zeros,
because XLA would allocate those of every layer at once.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32

from mtp_jax.limits import BLOCK
from mtp_jax.ops import Numerics
from mtp_jax.ops.attention import CAUSAL, MASKED, Pages, Softmax, Span, from_cache
from mtp_jax.ops.delta_chunk import delta_chunk
from mtp_jax.ops.delta_gates import DeltaInputs
from mtp_jax.ops.delta_rule import DeltaBlocks, DeltaLog, DeltaRows
from mtp_jax.ops.dense import leading_rows
from mtp_jax.ops.experts import fills_tall_tiles
from mtp_jax.ops.residual import ExpertOutputs
from mtp_jax.ops.tiles import Tiles
from mtp_jax.quant import LayerIndex, Matrix, dequantize, select_experts

_TILES_AT_ONCE = 32
_PAGES_AT_ONCE = 16
_row_sum = partial(jnp.sum, axis=-1, keepdims=True)


def linear(
    x: Float32[Array, "*E T n"], weight: Matrix, numerics: Numerics, outputs: int | None = None
) -> Float32[Array, "*E T m"]:
    if outputs:
        return linear(x, leading_rows(x, weight, outputs), numerics)[:, :outputs]
    # Tying the weight to `x` keeps XLA from dequantizing it early, or outside a loop.
    x, weight = lax.optimization_barrier((x, weight))
    dtype = jnp.float32 if numerics.exact else jnp.bfloat16
    return jnp.einsum(
        "...tn,...mn->...tm",
        x.astype(dtype),
        dequantize(weight).astype(dtype),
        precision="highest" if numerics.exact else None,
        preferred_element_type=jnp.float32,
    )


def routed_experts(
    x: Float32[Array, "T H"],
    gate_up: Matrix,
    down: Matrix,
    chosen: Int32[Array, "T R"],
    routing_weights: Float32[Array, "T R"],
    live: Bool[Array, "T R"],
    numerics: Numerics,
) -> Float32[Array, "T H"]:
    height = 64 if fills_tall_tiles(chosen.size, down.shape[0]) else 8
    tiles = Tiles.of(chosen, live, down.shape[0], height)
    max_tiles = len(tiles.experts)
    group = min(_TILES_AT_ONCE, max_tiles)

    def some_tiles(index: Array, results: Array) -> Array:
        start = jnp.minimum(index * group, max_tiles - group)
        experts = lax.dynamic_slice_in_dim(tiles.experts, start, group)
        tokens = lax.dynamic_slice_in_dim(tiles.tokens, start, group)
        projected = linear(x[tokens], select_experts(gate_up, experts), numerics)
        gate, up = jnp.split(projected, 2, axis=-1)
        result = linear(jax.nn.silu(gate) * up, select_experts(down, experts), numerics)
        return lax.dynamic_update_slice_in_dim(results, result, start, 0)

    groups_in_use = ((tiles.experts >= 0).sum() + group - 1) // group
    results = lax.fori_loop(0, groups_in_use, some_tiles, x[tiles.tokens])
    rows = results.reshape(-1, x.shape[1])
    return ExpertOutputs(rows, tiles.places, routing_weights).materialize()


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
    einsum = partial(jnp.einsum, precision="highest" if numerics.exact else None)
    rows, queries, _, width = q.shape
    kv_heads = pages.keys.shape[2]
    grouped = q.reshape(rows, queries, kv_heads, -1, width)
    count = min(_PAGES_AT_ONCE, tables.shape[1])
    tables = jnp.pad(tables, ((0, 0), (0, -tables.shape[1] % count)))
    stride = count * BLOCK
    ends = starts + lengths
    query_positions = starts[:, None] + jnp.arange(queries)

    def gather(pool: Array, table: Array) -> Array:
        entries = from_cache(pool[table, layer.value]).astype(jnp.float32)
        return entries.swapaxes(2, 3).reshape(rows, stride, -1, width)

    def some_pages(index: Array, softmax: Softmax) -> Softmax:
        old_max, denominator, numerator = softmax
        table = lax.dynamic_slice_in_dim(tables, index * count, count, 1)
        k = gather(pages.keys, table)
        v = gather(pages.values, table)
        positions = index * stride + jnp.arange(stride)
        written = (first <= positions) & (positions < ends[:, None])
        visible = (written[:, None] & span.sees(query_positions[..., None], positions))[
            :, :, None, None
        ]
        scores = jnp.where(visible, einsum("rqghd,rlgd->rqghl", grouped, k), MASKED)
        new_max = jnp.maximum(old_max, scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - new_max)
        rescale = jnp.exp(old_max - new_max)
        # A zero weight would not hide a NaN in an unwritten value, or in that of a later draft.
        usable = written[..., None, None] & (
            (positions <= starts[:, None])[..., None, None] | jnp.isfinite(v)
        )
        added = einsum("rqghl,rlgd->rqghd", weights, jnp.where(usable, v, 0))
        return new_max, denominator * rescale + _row_sum(weights), numerator * rescale + added

    zeros = jnp.zeros_like(grouped[..., :1])
    # The numerator may start from anything finite, since the first visible key rescales it to zero.
    empty = zeros + MASKED, zeros, grouped
    _, denominator, numerator = lax.fori_loop(
        0, (ends.max() + stride - 1) // stride, some_pages, empty
    )
    return (numerator / denominator).reshape(q.shape)


def delta_scan(
    recurrent_state: Float32[Array, "S layers Hv V K"],
    layer: LayerIndex,
    blocks: DeltaBlocks,
    inputs: DeltaInputs,
) -> tuple[Float32[Array, "S layers Hv V K"], Float32[Array, "N L Hv V"]]:
    inputs = blocks.masked(inputs)
    shape = recurrent_state.shape

    def one_block(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        flat, out = carry
        slot = blocks.slots[index]
        stored = flat[slot, layer.value].reshape(shape[2:])
        state = jnp.where(blocks.starts[index] > 0, stored, 0)
        state, result = delta_chunk(state, jax.tree.map(lambda x: x[index], inputs))
        rows = jnp.stack([slot, blocks.snapshots[index]])
        return flat.at[rows, layer.value].set(state.ravel()), out.at[index].set(result)

    # Unless each state is flat, XLA transposes that of every slot to suit the matmuls.
    initial = recurrent_state.reshape(*shape[:2], -1), inputs.v
    flat, out = lax.fori_loop(0, (blocks.lengths > 0).sum(), one_block, initial)
    return flat.reshape(shape), out


def delta_rule(
    recurrent_state: Float32[Array, "S layers Hv V K"],
    log: DeltaLog,
    layer: LayerIndex,
    rows: DeltaRows,
    window: DeltaInputs,
) -> tuple[Float32[Array, "S layers Hv V K"], DeltaLog, Float32[Array, "B W Hv V"]]:
    group = recurrent_state.shape[2] // window.k.shape[2]
    decay = jnp.exp(window.log_decay)

    def along_keys(y: Float32[Array, "B Hk K"]) -> Float32[Array, "B Hv 1 K"]:
        return jnp.repeat(y, group, axis=1)[:, :, None]

    def apply(state: Array, decay: Array, key: Array, update: Array) -> Array:
        return decay[..., None, None] * state + update[..., None] * along_keys(key)

    def one_token(states: tuple[Array, Array], token: tuple[Array, ...]) -> tuple[Any, Any]:
        state, snapshot = states
        count, q, k, v, decay, beta = token
        update = beta[..., None] * (v - decay[..., None] * (state * along_keys(k)).sum(-1))
        state = apply(state, decay, k, update)
        snapshot = jnp.where((count == rows.to_boundary)[:, None, None, None], state, snapshot)
        return (state, snapshot), (update, (state * along_keys(q)).sum(-1))

    def replay(entry: Array, state: Array) -> Array:
        at = (rows.slots, layer.value, entry)
        applied = apply(state, log.decay[at], log.key[at], log.update[at])
        return jnp.where((entry < rows.pending)[:, None, None, None], applied, state)

    state = lax.fori_loop(0, rows.pending.max(), replay, recurrent_state[rows.slots, layer.value])
    counts = jnp.arange(1, decay.shape[1] + 1)
    tokens = [y.swapaxes(0, 1) for y in (window.q, window.k, window.v, decay, window.beta)]
    (_, snapshot), by_token = lax.scan(one_token, (state, state), (counts, *tokens))
    updates, read = (y.swapaxes(0, 1) for y in by_token)
    recurrent_state = recurrent_state.at[rows.slots, layer.value].set(state)
    recurrent_state = recurrent_state.at[rows.snapshots, layer.value].set(snapshot)
    # Without this XLA would leave the writes to the end, and hold every layer's rows until then.
    recurrent_state, read = lax.optimization_barrier((recurrent_state, read))
    return recurrent_state, DeltaLog(decay, window.k, updates), read
