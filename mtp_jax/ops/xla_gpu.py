"""XLA forms for a GPU that cannot run the kernels. They take all rows at once.

They leave the order of sums to XLA and cuBLAS, so they do not keep the promise. No loop starts
from a large array of zeros, since XLA would make those of every layer at once.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32

from mtp_jax.limits import BLOCK
from mtp_jax.ops import Numerics
from mtp_jax.ops.attention import MASKED, Pages
from mtp_jax.ops.delta_gates import DeltaGates, Projections
from mtp_jax.ops.delta_step import DeltaLog, DeltaRows, DeltaTail, window_inputs
from mtp_jax.ops.dense import leading_rows
from mtp_jax.ops.residual import ExpertOutputs
from mtp_jax.ops.storage import Matrix, dequantize, pick, unpack
from mtp_jax.ops.tiles import Tiles

_TILES_AT_ONCE = 32
_PAGES_AT_ONCE = 16
_total = partial(jnp.sum, axis=-1, keepdims=True)


def linear(
    x: Float32[Array, "*E T n"], weight: Matrix, numerics: Numerics, outputs: int | None = None
) -> Float32[Array, "*E T m"]:
    if outputs:
        return linear(x, leading_rows(x, weight, outputs), numerics)[:, :outputs]
    # Tied to `x`, a weight cannot be widened before its turn, or outside a loop.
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
    tiles = Tiles.of(chosen, live, down.shape[0], 64 if numerics.prefill else 8)
    most = len(tiles.experts)
    group = min(_TILES_AT_ONCE, most)

    def some_tiles(index: Array, results: Array) -> Array:
        at = jnp.minimum(index * group, most - group)
        experts, tokens = (
            lax.dynamic_slice_in_dim(y, at, group) for y in (tiles.experts, tiles.tokens)
        )
        gate, up = jnp.split(linear(x[tokens], pick(gate_up, experts), numerics), 2, axis=-1)
        result = linear(jax.nn.silu(gate) * up, pick(down, experts), numerics)
        return lax.dynamic_update_slice_in_dim(results, result, at, 0)

    results = lax.fori_loop(
        0, ((tiles.experts >= 0).sum() + group - 1) // group, some_tiles, x[tiles.tokens]
    )
    return ExpertOutputs(
        results.reshape(-1, x.shape[1]), tiles.places, routing_weights
    ).materialize()


def paged_attention(
    q: Float32[Array, "rows Q Hq D"],
    pages: Pages,
    tables: Int32[Array, "rows M"],
    starts: Int32[Array, " rows"],
    lengths: Int32[Array, " rows"],
    first: int,
    numerics: Numerics,
) -> Float32[Array, "rows Q Hq D"]:
    einsum = partial(jnp.einsum, precision="highest" if numerics.exact else None)
    rows, queries, _, width = q.shape
    kv_heads = pages.keys.shape[1]
    grouped = q.reshape(rows, queries, kv_heads, -1, width)
    count = min(_PAGES_AT_ONCE, tables.shape[1])
    tables = jnp.pad(tables, ((0, 0), (0, -tables.shape[1] % count)))
    span = count * BLOCK
    ends = starts + lengths
    positions = starts[:, None] + jnp.arange(queries)

    def some_pages(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        top, mass, mixed = carry
        table = lax.dynamic_slice_in_dim(tables, index * count, count, 1)
        k, v = (
            unpack(pool[table]).astype(jnp.float32).swapaxes(2, 3).reshape(rows, span, -1, width)
            for pool in (pages.keys, pages.values)
        )
        at = index * span + jnp.arange(span)
        filled = (first <= at) & (at < ends[:, None])
        visible = (filled[:, None] & (at <= positions[..., None]))[:, :, None, None]
        scores = jnp.where(visible, einsum("rqghd,rlgd->rqghl", grouped, k), MASKED)
        new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - new_top)
        fade = jnp.exp(top - new_top)
        # A zero weight would not hide a NaN in a dead row, or in a draft's.
        finite = filled[..., None, None] & (
            (at <= starts[:, None])[..., None, None] | jnp.isfinite(v)
        )
        added = einsum("rqghl,rlgd->rqghd", weights, jnp.where(finite, v, 0))
        return new_top, mass * fade + _total(weights), mixed * fade + added

    nothing = jnp.zeros_like(grouped[..., :1])
    start = nothing + MASKED, nothing, grouped  # It fades to nothing at the first key.
    _, mass, mixed = lax.fori_loop(0, (ends.max() + span - 1) // span, some_pages, start)
    return (mixed / mass).reshape(q.shape)


def delta_step(
    recurrent_state: Float32[Array, "S Hv V K"],
    tail: DeltaTail,
    rows: DeltaRows,
    gates: DeltaGates,
    x: Projections,
    numerics: Numerics,
) -> tuple[Float32[Array, "S Hv V K"], DeltaLog, Float32[Array, "B W Hv V"]]:
    window = window_inputs(tail, rows, gates, x, _total)
    log = tail.log
    group = recurrent_state.shape[1] // window.k.shape[2]
    decay = jnp.exp(window.log_decay)

    def along_keys(y: Float32[Array, "B Hk K"]) -> Float32[Array, "B Hv 1 K"]:
        return jnp.repeat(y, group, axis=1)[:, :, None]

    def apply(held: Array, decay: Array, key: Array, update: Array) -> Array:
        return decay[..., None, None] * held + update[..., None] * along_keys(key)

    def one_token(held: Array, token: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
        q, k, v, decay, beta = token
        update = beta[..., None] * (v - decay[..., None] * (held * along_keys(k)).sum(-1))
        held = apply(held, decay, k, update)
        return held, (update, (held * along_keys(q)).sum(-1))

    def replay(entry: Array, held: Array) -> Array:
        applied = apply(held, *(y[rows.slots, entry] for y in (log.decay, log.key, log.update)))
        return jnp.where((entry < rows.pending)[:, None, None, None], applied, held)

    held = lax.fori_loop(0, rows.pending.max(), replay, recurrent_state[rows.slots])
    tokens = tuple(y.swapaxes(0, 1) for y in (window.q, window.k, window.v, decay, window.beta))
    updates, read = (y.swapaxes(0, 1) for y in lax.scan(one_token, held, tokens)[1])
    # Or XLA would leave the write to the end, and hold every layer's rows until then.
    recurrent_state, read = lax.optimization_barrier(
        (recurrent_state.at[rows.slots].set(held), read)
    )
    out = gates.output(read, x, _total)
    return recurrent_state, DeltaLog(decay, window.k, updates), out
