"""`delta_step` as a Mosaic GPU kernel: the memory is read once and written once.

One program holds 64 rows of one head's memory in registers, replays the log on them, stores them,
and then runs the window on the registers alone. Rows of the memory never meet, so no program waits
for another, and a token's sums have the same order in any batch and at any place in the window.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Float32

from mtp_jax.ops.delta_chunk import DeltaInputs
from mtp_jax.ops.delta_step import DeltaLog, DeltaRows
from mtp_jax.ops.kernels import MEMORY_TILE


def delta_step_pallas(
    memory: Float32[Array, "S Hv V K"],
    log: DeltaLog,
    rows: DeltaRows,
    window: DeltaInputs,
    *,
    interpret: bool,
) -> tuple[Float32[Array, "S Hv V K"], DeltaLog, Float32[Array, "B W Hv V"]]:
    batch, _, heads, value_dim = window.v.shape
    group = heads // window.k.shape[2]
    shape = (MEMORY_TILE, memory.shape[-1])
    tile_layout = plgpu.Layout.WGMMA

    def load(ref: Any, layout: Any) -> Array:
        return plgpu.load(ref, layout=layout, optimized=False)  # type: ignore[call-arg,unused-ignore]

    def along_keys(ref: Any) -> Array:
        return lax.broadcast_in_dim(load(ref, tile_layout.reduce(0)), shape, [1])

    def apply(held: Array, decay: Array, key: Array, update: Array) -> Array:
        return decay * held + lax.broadcast_in_dim(update, shape, [0]) * key

    def delta_step_kernel(*refs: Any) -> None:
        slots, pending, widths, old_decay, old_key, old_update, *refs_after = refs
        q, k, v, decay, beta, memory, updates, out = refs_after
        row, head = lax.axis_index("row"), lax.axis_index("head")
        part = pl.ds(lax.axis_index("part") * MEMORY_TILE, MEMORY_TILE)
        key_head = lax.div(head, group)

        def replay(entry: Array, held: Array) -> Array:
            update = load(old_update.at[row, entry, head, part], tile_layout.reduce(1))
            key = along_keys(old_key.at[row, entry, key_head])
            return apply(held, old_decay[row, entry, head], key, update)

        def one_token(token: Array, held: Array) -> Array:
            fade, key = decay[row, token, head], along_keys(k.at[row, token, key_head])
            value = load(v.at[row, token, head, part], tile_layout.reduce(1))
            update = beta[row, token, head] * (value - fade * (held * key).sum(1))
            held = apply(held, fade, key, update)
            updates[row, token, head, part] = update
            out[row, token, head, part] = (held * along_keys(q.at[row, token, key_head])).sum(1)
            return held

        @pl.when(widths[row] > 0)  # Padding rows share a slot, and would race for it.
        def _() -> None:
            stored = memory.at[slots[row], head, part]
            held = lax.fori_loop(0, pending[row], replay, load(stored, tile_layout))
            stored[...] = held
            lax.fori_loop(0, widths[row], one_token, held)

    in_place, decay = jax.new_ref(memory), jnp.exp(window.log_decay)
    updates, out = pl.kernel(
        delta_step_kernel,
        out_type=[jax.ShapeDtypeStruct(window.v.shape, jnp.float32)] * 2,
        mesh=plgpu.Mesh(
            grid=(batch, heads, value_dim // MEMORY_TILE), grid_names=("row", "head", "part")
        ),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
        interpret=interpret and plgpu.InterpretGPUParams(detect_races=True),  # type: ignore[attr-defined,unused-ignore]
    )(
        *(rows.slots, rows.pending, rows.widths, log.decay, log.key, log.update),
        *(window.q, window.k, window.v, decay, window.beta, in_place),
    )
    written = rows.widths[:, None, None, None] > 0
    updates, out = jnp.where(written, updates, 0), jnp.where(written, out, 0)
    return jax.freeze(in_place), DeltaLog(decay, window.k, updates), out
