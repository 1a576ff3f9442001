"""`delta_step` as one kernel: the convolution, the gates, replay, the window and the gated norm.

A program has one head of one request. Each of its warpgroups holds 64 rows of the memory in
registers, replays the log on them, stores them, and runs the window on the registers alone. So the
memory is read once and written once. The warpgroups meet only for the norm.

`delta_keep` is a kernel of copies, so that they take one launch for many layers.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float32, Int32

from mtp_jax.ops import Numerics
from mtp_jax.ops.delta_gates import LENGTH_EPS, DeltaGates, Projections
from mtp_jax.ops.delta_step import DeltaLog, DeltaRows, DeltaTail
from mtp_jax.ops.dense import no_fma
from mtp_jax.ops.pallas import mosaic
from mtp_jax.ops.pallas.jit import jit
from mtp_jax.ops.pallas.mosaic import (
    ACROSS,
    DOWN,
    ROWS,
    THREADS,
    Ref,
    by_column,
    by_row,
    load,
    plgpu,
    spread,
)

_LAYERS_AT_ONCE = 12  # A launch can be given only so many arrays.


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

    def apply(held: Array, decay: Array, key: Array, update: Array) -> Array:
        # Rounded, so that replay gives the very bits that the window gave.
        return no_fma(decay * held) + no_fma(by_row(update, shape) * key)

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
        mine = pl.ds(part * ROWS, ROWS)

        def convolved(
            token: Array, start: Array, size: int, fetch: Callable[[Ref], Array]
        ) -> Array:
            channels = pl.ds(start, size)
            first, *later = (
                fetch(gates.taps.at[channels, tap]).astype(jnp.float32)
                * _recent(tail.qkv.at[slot], x.qkv.at[row], token + tap, channels, fetch)
                for tap in range(gates.taps.shape[1])
            )
            return mosaic.silu(sum(map(no_fma, later), no_fma(first)))

        def replay(entry: Array, held: Array) -> Array:
            key = by_column(load(log.key.at[slot, entry, key_head], ACROSS), shape)
            update = load(log.update.at[slot, entry, head, mine], DOWN)
            return apply(held, log.decay[slot, entry, head], key, update)

        def run(qk: Ref, squares: Ref, read: Ref, all_read: Ref) -> None:
            total = partial(mosaic.sum_in_each_warp, squares.at[part])

            def unit(token: Array, index: Array) -> Array:
                y = convolved(token, index * key_dim, key_dim, spread)
                return y * lax.rsqrt(total(no_fma(y * y)) + LENGTH_EPS)

            def one_token(token: Array, held: Array) -> Array:
                unit_key = unit(token, key_heads + key_head)
                qk[part, 0] = unit(token, key_head) * key_dim**-0.5
                qk[part, 1] = unit_key
                pace = x.a[row, token, head] + gates.dt_bias[head]
                pace = jnp.maximum(pace, 0.0) + jnp.log(1 + jnp.exp(-jnp.abs(pace)))
                decay = jnp.exp(-jnp.exp(gates.log_rate[head]) * pace)
                beta = mosaic.sigmoid(x.b[row, token, head])
                at = 2 * key_heads * key_dim + head * value_dim + part * ROWS
                value = convolved(token, at, ROWS, partial(load, layout=DOWN))
                key = by_column(load(qk.at[part, 1], ACROSS), shape)
                recalled = no_fma(decay * no_fma(held * key).sum(1))
                update = no_fma(beta * (value - recalled))
                held = apply(held, decay, key, update)
                query = by_column(load(qk.at[part, 0], ACROSS), shape)
                read[token, mine] = no_fma(held * query).sum(1)
                new_update[row, token, head, mine] = update

                @pl.when(part == 0)
                def _() -> None:
                    new_decay[row, token, head] = decay

                @pl.when((part == 0) & (lax.rem(head, group) == 0))
                def _() -> None:
                    new_key[row, token, key_head] = unit_key

                return held

            def gated_norm(turn: Array, _: None) -> None:
                token = turn * parts + part
                y = mosaic.rms_norm(spread(read.at[token]), spread(gates.gain), gates.eps, total)
                y *= mosaic.silu(spread(x.z.at[row, token, head]))
                out[row, token, head] = y.astype(out.dtype)

            @pl.when(rows.widths[row] > 0)  # Padding rows share a slot, and would race for it.
            def _() -> None:
                stored = recurrent_state.at[slot, head, mine]
                held = lax.fori_loop(0, rows.pending[row], replay, load(stored))
                stored[...] = held
                lax.fori_loop(0, rows.widths[row], one_token, held)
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
    sizes = [(heads,), (key_heads, key_dim), (heads, value_dim)]
    outputs = [mosaic.floats(batch, width, *size) for size in sizes]
    *entries, out = mosaic.launch(
        delta_step,
        [*outputs, mosaic.floats(*x.z.shape, narrow=not numerics.exact)],
        {"row": batch, "head": heads},
        interpret=interpret,
        threads=parts,
    )(in_place, tail, rows, gates.replace(taps=gates.taps.T), x)  # The taps as they are stored.
    return jax.freeze(in_place), DeltaLog(*entries), out.astype(jnp.float32)


def delta_keep(
    tails: Sequence[DeltaTail],
    windows: Sequence[DeltaTail],
    slots: Int32[Array, " B"],
    kept: Int32[Array, " B"],
    *,
    interpret: bool,
) -> list[DeltaTail]:
    groups = (slice(at, at + _LAYERS_AT_ONCE) for at in range(0, len(tails), _LAYERS_AT_ONCE))
    return [x for some in groups for x in _keep(tails[some], windows[some], slots, kept, interpret)]


@jit("interpret")
def _keep(
    tails: Sequence[DeltaTail],
    windows: Sequence[DeltaTail],
    slots: Int32[Array, " B"],
    kept: Int32[Array, " B"],
    interpret: bool,
) -> list[DeltaTail]:
    """A program has 128 of the convolution's channels, and the log's head of the same number."""
    batch, width, channels = windows[0].qkv.shape
    grid = {"layer": len(tails), "row": batch, "part": channels // THREADS}

    def delta_keep(tails: list[DeltaTail], windows: list[DeltaTail], slots: Ref, kept: Ref) -> None:
        layer, row, part = map(lax.axis_index, grid)
        slot = slots[row]
        mine = pl.ds(part * THREADS, THREADS)

        def keep(tail: DeltaTail, window: DeltaTail) -> None:
            for at in range(tail.qkv.shape[1]):  # Each moves to an earlier place, or stays.
                recent = tail.qkv.at[slot], window.qkv.at[row], kept[row] + at, mine, spread
                tail.qkv[slot, at, mine] = _recent(*recent)

            @pl.when(part < window.log.key.shape[2])
            def _() -> None:
                tail.log.key[slot, :width, part] = spread(window.log.key.at[row, :, part])

            @pl.when(part < window.log.update.shape[2])
            def _() -> None:
                tail.log.update[slot, :width, part] = spread(window.log.update.at[row, :, part])
                for token in range(width):
                    tail.log.decay[slot, token, part] = window.log.decay[row, token, part]

        for index, pair in enumerate(zip(tails, windows, strict=True)):
            pl.when((layer == index) & (slot > 0))(partial(keep, *pair))

    in_place = jax.tree.map(jax.new_ref, list(tails))
    mosaic.launch(delta_keep, (), grid, interpret=interpret)(in_place, list(windows), slots, kept)
    return jax.tree.map(jax.freeze, in_place)


def _recent(
    history: Ref, window: Ref, index: Array, channels: Any, fetch: Callable[[Ref], Array]
) -> Array:
    """Row `index` of the two, laid end to end."""
    count = history.shape[0]
    old = fetch(history.at[jnp.minimum(index, count - 1), channels])
    new = fetch(window.at[jnp.maximum(index - count, 0), channels])
    return mosaic.either(index < count, old, new)
