"""`delta_step` as one kernel: the convolution, the gates, replay, the window and the gated norm.

A program has one head of one request. Each of its warpgroups holds 64 rows of the memory in
registers, replays the log on them, stores them, and runs the window on the registers alone. So the
memory is read once and written once. The warpgroups meet only for the norm.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float32

from mtp_jax.ops.delta_gates import LENGTH_EPS, DeltaGates, Projections
from mtp_jax.ops.delta_step import DeltaLog, DeltaRows
from mtp_jax.ops.dense import rounded
from mtp_jax.ops.pallas import mosaic
from mtp_jax.ops.pallas.mosaic import ACROSS, DOWN, ROWS, Ref, by_column, by_row, load, plgpu


@partial(jax.jit, static_argnames="interpret")
def delta_step(
    memory: Float32[Array, "S Hv V K"],
    log: DeltaLog,
    rows: DeltaRows,
    gates: DeltaGates,
    x: Projections,
    *,
    interpret: bool,
) -> tuple[Float32[Array, "S Hv V K"], DeltaLog, Float32[Array, "B W Hv V"]]:
    batch, width, heads, value_dim = x.z.shape
    (key_heads, key_dim), parts = log.key.shape[2:], value_dim // ROWS
    group, shape = heads // key_heads, (ROWS, key_dim)

    def spread(size: int) -> Any:
        """One value to a thread, so that none is computed twice."""
        return plgpu.Layout.WG_STRIDED((size,), vec_size=1)

    def apply(held: Array, decay: Array, key: Array, update: Array) -> Array:
        # Rounded, so that replay gives the very bits that the window gave.
        return rounded(decay * held) + rounded(by_row(update, shape) * key)

    def delta_step(
        memory: Ref, log: DeltaLog, rows: DeltaRows, gates: DeltaGates, x: Projections, *outs: Ref
    ) -> None:
        new_decay, new_key, new_update, out = outs
        row, head, part = map(lax.axis_index, ("row", "head", "thread"))
        slot, key_head, mine = rows.slots[row], lax.div(head, group), pl.ds(part * ROWS, ROWS)

        def convolved(token: Array, start: Array, size: int, layout: Any) -> Array:
            channels = pl.ds(start, size)
            first, *later = (
                load(gates.taps.at[tap, channels], layout)
                * load(x.qkv.at[row, token + tap, channels], layout)
                for tap in range(gates.taps.shape[0])
            )
            return mosaic.silu(sum(map(rounded, later), rounded(first)))

        def unit(token: Array, index: Array) -> Array:
            y = convolved(token, index * key_dim, key_dim, spread(key_dim))
            return y * lax.rsqrt(rounded(y * y).sum() + LENGTH_EPS)

        def replay(entry: Array, held: Array) -> Array:
            key = by_column(load(log.key.at[slot, entry, key_head], ACROSS), shape)
            update = load(log.update.at[slot, entry, head, mine], DOWN)
            return apply(held, log.decay[slot, entry, head], key, update)

        def run(qk: Ref, read: Ref, all_read: Ref) -> None:
            def one_token(token: Array, held: Array) -> Array:
                unit_key = unit(token, key_heads + key_head)
                qk[part, 0], qk[part, 1] = unit(token, key_head) * key_dim**-0.5, unit_key
                pace = x.a[row, token, head] + gates.dt_bias[head]
                pace = jnp.maximum(pace, 0.0) + jnp.log(1 + jnp.exp(-jnp.abs(pace)))
                decay = jnp.exp(-jnp.exp(gates.log_rate[head]) * pace)
                beta = 1 / (1 + jnp.exp(-x.b[row, token, head]))
                at = 2 * key_heads * key_dim + head * value_dim + part * ROWS
                key = by_column(load(qk.at[part, 1], ACROSS), shape)
                recalled = rounded(decay * rounded(held * key).sum(1))
                update = rounded(beta * (convolved(token, at, ROWS, DOWN) - recalled))
                held = apply(held, decay, key, update)
                query = by_column(load(qk.at[part, 0], ACROSS), shape)
                read[token, mine] = rounded(held * query).sum(1)
                new_update[row, token, head, mine] = update

                @pl.when(part == 0)
                def _() -> None:
                    new_decay[row, token, head] = decay

                @pl.when((part == 0) & (lax.rem(head, group) == 0))
                def _() -> None:
                    new_key[row, token, key_head] = unit_key

                return held

            def gated_norm(turn: Array, _: None) -> None:
                token, layout = turn * parts + part, spread(value_dim)
                y, z = load(read.at[token], layout), load(x.z.at[row, token, head], layout)
                y *= lax.rsqrt(rounded(rounded(y * y).sum() / value_dim) + gates.eps)
                out[row, token, head] = y * load(gates.gain, layout) * mosaic.silu(z)

            @pl.when(rows.widths[row] > 0)  # Padding rows share a slot, and would race for it.
            def _() -> None:
                stored = memory.at[slot, head, mine]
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
            plgpu.SMEM((width, value_dim), jnp.float32),
            plgpu.Barrier(num_arrivals=parts),
            collective_axes="thread",
        )

    in_place = jax.new_ref(memory)
    sizes = [(heads,), (key_heads, key_dim), (heads, value_dim), (heads, value_dim)]
    *entries, out = mosaic.launch(
        delta_step,
        [mosaic.floats(batch, width, *size) for size in sizes],
        {"row": batch, "head": heads},
        interpret=interpret,
        threads=parts,
    )(in_place, log, rows, gates, x)
    return jax.freeze(in_place), DeltaLog(*entries), out
