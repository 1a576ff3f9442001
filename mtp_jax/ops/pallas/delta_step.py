"""The DeltaNet's kernels for decode.

`delta_step` does the convolution, the gates, the replay, the window and the gated norm in one
launch. Its grid is (row, value head). Each warpgroup of a program holds 64 rows of the head's
recurrent state in registers. It replays the log on them, stores them, and then runs the window on
the registers alone, so the state is read once and written once. The warpgroups synchronise only
for the norm. A program sees one sequence and takes its tokens one at a time through the same code,
so neither the batch nor the number of drafts affects any sum.

`delta_keep` only copies, and is a kernel so that many layers take one launch. Its grid is (layer,
row, 128 channels of the convolution).
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import add
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float32, Int32

from mtp_jax.ops import Numerics
from mtp_jax.ops.delta_gates import L2_NORM_EPS, DeltaGates, Projections
from mtp_jax.ops.delta_step import DeltaLog, DeltaRows, DeltaTail
from mtp_jax.ops.dense import no_fma
from mtp_jax.ops.pallas import mosaic
from mtp_jax.ops.pallas.jit import jit
from mtp_jax.ops.pallas.mosaic import (
    PER_COLUMN,
    PER_ROW,
    ROWS,
    THREADS,
    Ref,
    by_column,
    by_row,
    load,
    load_strided,
    plgpu,
)

_LAYERS_AT_ONCE = 12  # The number of arrays that a launch can take is limited.


@jit("numerics", "interpret")
def delta_step(
    recurrent_state: Float32[Array, "S Hv V K"],
    tail: DeltaTail,
    rows: DeltaRows,
    gates: DeltaGates,
    x: Projections,
    numerics: Numerics,
    *,
    interpret: bool,
) -> tuple[Float32[Array, "S Hv V K"], DeltaLog, Float32[Array, "B W Hv V"]]:
    batch, width, heads, value_dim = x.z.shape
    key_heads, key_dim = tail.log.key.shape[2:]
    parts = value_dim // ROWS
    group = heads // key_heads
    shape = (ROWS, key_dim)

    def apply(state: Array, decay: Array, key: Array, update: Array) -> Array:
        # Without FMA, replaying an entry gives the same bits that the window gave.
        return no_fma(decay * state) + no_fma(by_row(update, shape) * key)

    def delta_step(
        recurrent_state: Ref,
        tail: DeltaTail,
        rows: DeltaRows,
        gates: DeltaGates,
        x: Projections,
        *outs: Ref,
    ) -> None:
        new_decay, new_key, new_update, out = outs
        log = tail.log
        row, head, part = map(lax.axis_index, ("row", "head", "thread"))
        slot = rows.slots[row]
        key_head = lax.div(head, group)
        own_rows = pl.ds(part * ROWS, ROWS)

        def convolved(
            token: Array, start: Array, size: int, load_with: Callable[[Ref], Array]
        ) -> Array:
            channels = pl.ds(start, size)
            history = tail.qkv.at[slot]
            window = x.qkv.at[row]
            products = []
            for tap in range(gates.taps.shape[1]):
                weight = load_with(gates.taps.at[channels, tap]).astype(jnp.float32)
                value = _conv_input(history, window, token + tap, channels, load_with)
                products.append(weight * value)
            return mosaic.silu(reduce(add, map(no_fma, products)))

        def replay(entry: Array, state: Array) -> Array:
            key = by_column(load(log.key.at[slot, entry, key_head], PER_COLUMN), shape)
            update = load(log.update.at[slot, entry, head, own_rows], PER_ROW)
            return apply(state, log.decay[slot, entry, head], key, update)

        def run(qk: Ref, squares: Ref, read: Ref, all_read: Ref) -> None:
            """`qk` and `squares` are each warpgroup's scratch. `read` collects the outputs."""
            vector_sum = partial(mosaic.sum_in_each_warp, squares.at[part])

            def l2_normed(token: Array, index: Array) -> Array:
                """`index` counts the query heads and then the key heads."""
                y = convolved(token, index * key_dim, key_dim, load_strided)
                return y * lax.rsqrt(vector_sum(no_fma(y * y)) + L2_NORM_EPS)

            def one_token(token: Array, state: Array) -> Array:
                normed_key = l2_normed(token, key_heads + key_head)
                qk[part, 0] = l2_normed(token, key_head) * key_dim**-0.5
                qk[part, 1] = normed_key
                dt = x.a[row, token, head] + gates.dt_bias[head]
                dt = jnp.maximum(dt, 0.0) + jnp.log(1 + jnp.exp(-jnp.abs(dt)))  # Softplus.
                decay = jnp.exp(-jnp.exp(gates.log_rate[head]) * dt)
                beta = mosaic.sigmoid(x.b[row, token, head])
                channel = 2 * key_heads * key_dim + head * value_dim + part * ROWS
                value = convolved(token, channel, ROWS, partial(load, layout=PER_ROW))
                key = by_column(load(qk.at[part, 1], PER_COLUMN), shape)
                predicted = no_fma(decay * no_fma(state * key).sum(1))
                update = no_fma(beta * (value - predicted))
                state = apply(state, decay, key, update)
                query = by_column(load(qk.at[part, 0], PER_COLUMN), shape)
                read[token, own_rows] = no_fma(state * query).sum(1)
                new_update[row, token, head, own_rows] = update

                @pl.when(part == 0)
                def _() -> None:
                    new_decay[row, token, head] = decay

                @pl.when((part == 0) & (lax.rem(head, group) == 0))
                def _() -> None:
                    new_key[row, token, key_head] = normed_key

                return state

            def gated_norm(turn: Array, _: None) -> None:
                token = turn * parts + part  # The warpgroups take the tokens in turns.
                y = mosaic.rms_norm(
                    load_strided(read.at[token]), load_strided(gates.gain), gates.eps, vector_sum
                )
                y *= mosaic.silu(load_strided(x.z.at[row, token, head]))
                out[row, token, head] = y.astype(out.dtype)

            @pl.when(rows.widths[row] > 0)  # Padding rows share a slot, and would race for it.
            def _() -> None:
                stored = recurrent_state.at[slot, head, own_rows]
                state = lax.fori_loop(0, rows.pending[row], replay, load(stored))
                stored[...] = state
                lax.fori_loop(0, rows.widths[row], one_token, state)
                plgpu.barrier_arrive(all_read)
                plgpu.barrier_wait(all_read)
                turns = lax.div(rows.widths[row] - part + parts - 1, parts)
                lax.fori_loop(0, turns, gated_norm, None)

        pl.run_scoped(
            run,
            plgpu.SMEM((parts, 2, key_dim), jnp.float32),
            plgpu.SMEM((parts, key_dim), jnp.float32),
            plgpu.SMEM((width, value_dim), jnp.float32),
            plgpu.Barrier(num_arrivals=parts),
            collective_axes="thread",
        )

    in_place = jax.new_ref(recurrent_state)
    outputs = [
        mosaic.floats(batch, width, heads),
        mosaic.floats(batch, width, key_heads, key_dim),
        mosaic.floats(batch, width, heads, value_dim),
        mosaic.floats(batch, width, heads, value_dim, narrow=not numerics.exact),
    ]
    grid = {"row": batch, "head": heads}
    kernel = mosaic.launch(delta_step, outputs, grid, interpret=interpret, threads=parts)
    # The checkpoint stores the taps transposed, so XLA cancels this transpose and copies nothing.
    gates = gates.replace(taps=gates.taps.T)
    decay, key, update, out = kernel(in_place, tail, rows, gates, x)
    return jax.freeze(in_place), DeltaLog(decay, key, update), out.astype(jnp.float32)


def delta_keep(
    tails: Sequence[DeltaTail],
    windows: Sequence[DeltaTail],
    slots: Int32[Array, " B"],
    kept: Int32[Array, " B"],
    *,
    interpret: bool,
) -> list[DeltaTail]:
    new_tails = []
    for start in range(0, len(tails), _LAYERS_AT_ONCE):
        layers = slice(start, start + _LAYERS_AT_ONCE)
        new_tails += _keep(tails[layers], windows[layers], slots, kept, interpret)
    return new_tails


@jit("interpret")
def _keep(
    tails: Sequence[DeltaTail],
    windows: Sequence[DeltaTail],
    slots: Int32[Array, " B"],
    kept: Int32[Array, " B"],
    interpret: bool,
) -> list[DeltaTail]:
    """Program `part` copies 128 channels of the convolution, and head `part` of the log."""
    batch, width, channels = windows[0].qkv.shape
    grid = {"layer": len(tails), "row": batch, "part": channels // THREADS}

    def delta_keep(tails: list[DeltaTail], windows: list[DeltaTail], slots: Ref, kept: Ref) -> None:
        layer, row, part = map(lax.axis_index, grid)
        slot = slots[row]
        own_channels = pl.ds(part * THREADS, THREADS)

        def keep(tail: DeltaTail, window: DeltaTail) -> None:
            # This is safe in place, because no input moves to a later row.
            for at in range(tail.qkv.shape[1]):
                tail.qkv[slot, at, own_channels] = _conv_input(
                    tail.qkv.at[slot],
                    window.qkv.at[row],
                    kept[row] + at,
                    own_channels,
                    load_strided,
                )

            @pl.when(part < window.log.key.shape[2])
            def _() -> None:
                tail.log.key[slot, :width, part] = load_strided(window.log.key.at[row, :, part])

            @pl.when(part < window.log.update.shape[2])
            def _() -> None:
                tail.log.update[slot, :width, part] = load_strided(
                    window.log.update.at[row, :, part]
                )
                for token in range(width):
                    tail.log.decay[slot, token, part] = window.log.decay[row, token, part]

        for index, (tail, window) in enumerate(zip(tails, windows, strict=True)):
            pl.when((layer == index) & (slot > 0))(partial(keep, tail, window))

    in_place = jax.tree.map(jax.new_ref, list(tails))
    kernel = mosaic.launch(delta_keep, (), grid, interpret=interpret)
    kernel(in_place, list(windows), slots, kept)
    return jax.tree.map(jax.freeze, in_place)


def _conv_input(
    history: Ref, window: Ref, index: Array, channels: Any, load_with: Callable[[Ref], Array]
) -> Array:
    """Load row `index` of `history` followed by `window`."""
    count = history.shape[0]
    old = load_with(history.at[jnp.minimum(index, count - 1), channels])
    new = load_with(window.at[jnp.maximum(index - count, 0), channels])
    return mosaic.select(index < count, old, new)
