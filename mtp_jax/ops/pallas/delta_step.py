"""The DeltaNet's kernels for decode.

`delta_step` does the convolution, the gates, the replay and the window in one launch. Its grid is
(row, value head, part of the head's recurrent state). A program's two warpgroups first share out
the window's queries, keys, values and gates. Each then holds half of the part's rows in registers.
It replays the log on them, stores them, and runs the window on the registers alone, so the state is
read once and written once, apart from a snapshot. A program sees one sequence and takes its tokens
one at a time through the same code, so neither the batch nor the number of drafts affects any sum.

`delta_keep` only copies. Its grid is (layer, row, vector).
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float32, Int32

from mtp_jax.limits import SCRATCH
from mtp_jax.ops.delta_gates import DeltaGates, Projections
from mtp_jax.ops.delta_rule import DeltaRows, DeltaTail
from mtp_jax.ops.pallas import delta_rule as rule
from mtp_jax.ops.pallas import mosaic, tuning
from mtp_jax.ops.pallas.delta_rule import (
    EVERYWHERE,
    HEAD_DIM,
    PER_KEY,
    PER_VALUE,
    STATE,
)
from mtp_jax.ops.pallas.jit import jit
from mtp_jax.ops.pallas.mosaic import BY_CHANNEL, Ref, load, load_strided, plgpu
from mtp_jax.quant import LayerIndex

_WARPGROUPS = 2
_QUERY, _KEY, _VALUE = range(3)


@jit("interpret")
def delta_step(
    recurrent_state: Float32[Array, "S layers Hv V K"],
    tail: DeltaTail,
    windows: DeltaTail,
    layer: LayerIndex,
    rows: DeltaRows,
    gates: DeltaGates,
    x: Projections,
    *,
    interpret: bool,
) -> tuple[Float32[Array, "S layers Hv V K"], DeltaTail, Float32[Array, "B W Hv V"]]:
    batch, width, heads = x.a.shape
    key_heads = tail.log.key.shape[-2]
    group = heads // key_heads
    part_rows = tuning.required_tiling("delta_step", batch * heads, (heads,)).width
    height = part_rows // _WARPGROUPS
    grid = {"row": batch, "head": heads, "part": HEAD_DIM // part_rows}

    def delta_step(
        recurrent_state: Ref,
        tail: DeltaTail,
        windows: DeltaTail,
        index: LayerIndex,
        rows: DeltaRows,
        gates: DeltaGates,
        x: Projections,
        out: Ref,
    ) -> None:
        row, head, part, warpgroup = map(lax.axis_index, (*grid, "thread"))
        layer = index.value
        slot = rows.slots[row]
        tokens = rows.widths[row]
        taps = mosaic.layer_of(gates.taps)
        stored = jax.tree.map(lambda ref: ref.at[slot, layer], tail)
        window = jax.tree.map(lambda ref: ref.at[row, layer], windows)
        key_head = lax.div(head, group)
        own_rows = pl.ds(part * part_rows + warpgroup * height, height)

        def prepare_vector(kind: Array, scratch: Ref, vectors: Ref) -> None:
            vector = kind * key_heads + jnp.where(kind == _VALUE, head, key_head)
            qkv = load(x.qkv.at[row, :, rule.channels(vector)], BY_CHANNEL)
            y = rule.query_key_or_value(
                scratch, taps, stored.qkv, qkv, vector, key_heads, interpret
            )
            vectors[kind] = y
            first_of_group = lax.rem(head, group) == 0  # The group shares a query and a key.

            @pl.when((part == 0) & (first_of_group | (kind == _VALUE)))
            def _() -> None:
                window.qkv[:, rule.channels(vector)] = qkv

            @pl.when((part == 0) & first_of_group & (kind == _KEY))
            def _() -> None:
                window.log.key[:, key_head] = y

        def prepare_gates(scalars: Ref) -> None:
            column = pl.ds(head, 1)
            decay, beta = rule.decay_and_beta(
                mosaic.layer_of(gates.log_rate)[head],
                mosaic.layer_of(gates.dt_bias)[head],
                load(x.a.at[row, :, column], EVERYWHERE),
                load(x.b.at[row, :, column], EVERYWHERE),
            )
            scalars[...] = jnp.concatenate([decay, beta])

            @pl.when(part == 0)
            def _() -> None:
                window.log.decay[:, column] = decay

        def replay(entry: Array, state: Array) -> Array:
            key = load(stored.log.key.at[entry, key_head], PER_KEY)
            update = load(stored.log.update.at[entry, head, own_rows], PER_VALUE)
            return rule.updated(state, stored.log.decay[entry, head], key, update, interpret)

        def run(scratch: Ref, vectors: Ref, scalars: Ref, barrier: Ref) -> None:
            states = recurrent_state.at[:, layer, head, own_rows]
            snapshot = rows.snapshots[row]
            to_boundary = rows.to_boundary[row]

            def one_token(token: Array, state: Array) -> Array:
                key = load(vectors.at[_KEY, token], PER_KEY)
                value = load(vectors.at[_VALUE, token, own_rows], PER_VALUE)
                decay = scalars[token, 0]
                beta = scalars[width + token, 0]
                update = rule.update_for(state, decay, key, value, beta, interpret)
                state = rule.updated(state, decay, key, update, interpret)
                query = load(vectors.at[_QUERY, token], PER_KEY)
                out[row, token, head, own_rows] = rule.read(state, query, interpret)
                window.log.update[token, head, own_rows] = update

                @pl.when((snapshot != SCRATCH) & (token + 1 == to_boundary))
                def _() -> None:
                    states[snapshot] = state

                return state

            def prepare(turn: Array, _: None) -> None:
                prepare_vector(warpgroup + turn * _WARPGROUPS, scratch.at[warpgroup], vectors)

            # One warpgroup takes the query and the value, and the other the key and the gates.
            lax.fori_loop(0, 2 - warpgroup, prepare, None)
            pl.when(warpgroup == 1)(lambda: prepare_gates(scalars))
            state = lax.fori_loop(0, rows.pending[row], replay, load(states.at[slot], STATE))
            states[slot] = state
            plgpu.barrier_arrive(barrier)
            plgpu.barrier_wait(barrier)
            lax.fori_loop(0, tokens, one_token, state)

        @pl.when(tokens > 0)  # Padding rows share a slot, and would race for it.
        def _() -> None:
            pl.run_scoped(
                run,
                rule.norm_scratch(_WARPGROUPS, tokens=width),
                plgpu.SMEM((3, width, HEAD_DIM), jnp.float32),
                plgpu.SMEM((2 * width, 1), jnp.float32),
                plgpu.Barrier(num_arrivals=_WARPGROUPS),
                collective_axes="thread",
            )

    state_ref, windows_ref = jax.tree.map(jax.new_ref, (recurrent_state, windows))
    output = mosaic.floats(batch, width, heads, HEAD_DIM)
    kernel = mosaic.launch(delta_step, output, grid, interpret=interpret, threads=_WARPGROUPS)
    out = kernel(state_ref, tail, windows_ref, layer, rows, rule.stacked(gates), x)
    return jax.freeze(state_ref), jax.tree.map(jax.freeze, windows_ref), out


@jit("interpret")
def delta_keep(
    tail: DeltaTail,
    windows: DeltaTail,
    rows: DeltaRows,
    kept: Int32[Array, " B"],
    *,
    interpret: bool,
) -> DeltaTail:
    """Program `vector` copies that vector of the convolution, and that head of the log."""
    batch, layers, width, channels = windows.qkv.shape
    key_heads = windows.log.key.shape[-2]
    heads = windows.log.update.shape[-2]
    grid = {"layer": layers, "row": batch, "vector": channels // HEAD_DIM}

    def delta_keep(tail: DeltaTail, windows: DeltaTail, rows: DeltaRows, kept: Ref) -> None:
        layer, row, vector = map(lax.axis_index, grid)
        slot = rows.slots[row]
        histories: Ref = tail.qkv.at[:, layer, :, rule.channels(vector)]
        qkv = windows.qkv.at[row, layer, :, rule.channels(vector)]
        log = jax.tree.map(lambda ref: ref.at[slot, layer, :width], tail.log)
        new_log = jax.tree.map(lambda ref: ref.at[row, layer], windows.log)

        def store_history(target: Array, tokens: Array) -> None:
            """Store in row `target` the history that follows the window's first `tokens`."""
            history = histories.at[slot]
            inputs = [_conv_input(history, qkv, tokens + at) for at in range(history.shape[0])]
            for at, value in enumerate(inputs):
                histories[target, at] = value

        @pl.when(slot != SCRATCH)
        def _() -> None:
            snapshot = rows.snapshots[row]
            pl.when(snapshot != SCRATCH)(lambda: store_history(snapshot, rows.to_boundary[row]))
            store_history(slot, kept[row])

            @pl.when(vector < key_heads)
            def _() -> None:
                log.key[:, vector] = load_strided(new_log.key.at[:, vector])

            @pl.when(vector < heads)
            def _() -> None:
                column = pl.ds(vector, 1)
                decay = load(new_log.decay.at[:, column], EVERYWHERE)
                log.update[:, vector] = load_strided(new_log.update.at[:, vector])
                log.decay[:, column] = decay

    in_place = jax.tree.map(jax.new_ref, tail)
    mosaic.launch(delta_keep, (), grid, interpret=interpret)(in_place, windows, rows, kept)
    return jax.tree.map(jax.freeze, in_place)


def _conv_input(history: Ref, window: Ref, index: Array) -> Float32[Array, " K"]:
    """Load row `index` of `history` followed by `window`."""
    count = history.shape[0]
    old = load_strided(history.at[jnp.minimum(index, count - 1)])
    new = load_strided(window.at[jnp.maximum(index - count, 0)])
    return mosaic.select(index < count, old, new)
