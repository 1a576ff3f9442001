"""The references for the gated delta rule. Prefill and decode both go a token at a time.

For each token and head, with a recurrent state S of shape [V, K] and a log-decay g, the rule is

    S <- exp(g) S;   u = beta (v - S k);   S <- S + u k^T;   o = S q

A recurrent state cannot be rolled back, and a window runs before its drafts are known to be
accepted. So the window never changes its slot's state. Each of its tokens leaves an entry in a
replay log instead, and the next step begins by applying the entries of the accepted tokens.

A window that contains the end of a block may also save the state at that point, as a snapshot for
the prefix cache. If a draft before that point is rejected, a later window overwrites the snapshot.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Float32, Int32

from mtp_jax.limits import BLOCK, SCRATCH
from mtp_jax.ops.delta_gates import DeltaGates, DeltaInputs, Projections
from mtp_jax.ops.dense import no_fma, tree_sum
from mtp_jax.quant import LayerIndex


def apply_updates(
    state: Float32[Array, "Hv V K"],
    decay: Float32[Array, "tokens Hv"],
    keys: Float32[Array, "tokens Hk K"],
    updates: Float32[Array, "tokens Hv V"],
    start: Int32[Array, ""] | int,
    end: Int32[Array, ""],
) -> Float32[Array, "Hv V K"]:
    """Apply `S <- decay S + update key^T` for each token from `start` up to `end`."""

    def apply(token: Array, state: Array) -> Array:
        written = updates[token][:, :, None] * _per_value_head(keys[token], len(state))[:, None]
        return no_fma(decay[token][:, None, None] * state) + no_fma(written)

    return lax.fori_loop(start, end, apply, state)


def run_tokens(
    state: Float32[Array, "Hv V K"], x: DeltaInputs, count: Int32[Array, ""]
) -> tuple[Float32[Array, "Hv V K"], Float32[Array, "tokens Hv V"], Float32[Array, "tokens Hv V"]]:
    """Run the first `count` tokens of `x`, and return a state, their updates and their outputs.

    The state lacks the last token's update, which decode does not need. The loop's body has the
    same shapes however many tokens there are, so every sum has a single order.
    """
    decay = jnp.exp(x.log_decay)

    def one_token(token: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        state, updates, out = carry
        state = apply_updates(state, decay, x.k, updates, jnp.maximum(token - 1, 0), token)
        k = _per_value_head(x.k[token], len(state))
        q = _per_value_head(x.q[token], len(state))
        read = jnp.einsum("hik,hvk->ihv", jnp.stack([k, q], 1), state, precision="highest")
        predicted, output = no_fma(decay[token][:, None] * read)
        update = x.beta[token][:, None] * (x.v[token] - predicted)
        output += no_fma(update * tree_sum(k * q))
        return state, updates.at[token].set(update), out.at[token].set(output)

    zeros = jnp.zeros_like(x.v)
    return lax.fori_loop(0, count, one_token, (state, zeros, zeros))


def _per_value_head(x: Float32[Array, "Hk K"], value_heads: int) -> Float32[Array, "Hv K"]:
    return jnp.repeat(x, value_heads // len(x), axis=0)


class DeltaLog(struct.PyTreeNode):
    """The replay log. Each entry stands for the change `S <- decay S + update key^T`."""

    decay: Float32[Array, "*rows entries Hv"]
    key: Float32[Array, "*rows entries Hk K"]
    update: Float32[Array, "*rows entries Hv V"]


class DeltaRows(struct.PyTreeNode):
    """For each row of a decode step, the slot of its state and the work to do on that state."""

    slots: Int32[Array, " B"]
    pending: Int32[Array, " B"]  # The number of log entries to replay.
    widths: Int32[Array, " B"]  # W, or 0 for the padding rows, which come last.
    snapshots: Int32[Array, " B"]  # The row of the state that gets a snapshot, or 0 for none.
    to_boundary: Int32[Array, " B"]  # After how many of the window's tokens, from 1 to W.


class DeltaTail(struct.PyTreeNode):
    """Every layer's record of recent tokens: stored for each slot, or just made for each window."""

    qkv: Float32[Array, "rows layers tokens C"]  # The convolution's inputs.
    log: DeltaLog


Rule = Callable[
    [Array, DeltaLog, LayerIndex, DeltaRows, DeltaInputs], tuple[Array, DeltaLog, Array]
]
"""A backend's `delta_rule`."""


def empty_windows(tail: DeltaTail, batch: int, width: int) -> DeltaTail:
    """Uninitialised room for `delta_step` to note each layer's windows in."""
    return jax.tree.map(
        lambda x: lax.empty((batch, x.shape[1], width, *x.shape[3:]), x.dtype), tail
    )


def delta_step(
    recurrent_state: Float32[Array, "S layers Hv V K"],
    tail: DeltaTail,
    windows: DeltaTail,
    layer: LayerIndex,
    rows: DeltaRows,
    gates: DeltaGates,
    x: Projections,
    rule: Rule,
) -> tuple[Float32[Array, "S layers Hv V K"], DeltaTail, Float32[Array, "B W Hv V"]]:
    """Return the state with the pending entries applied, the updated `windows`, and the outputs."""
    # Indexing by slot alone can become a slice, for which XLA copies the array before updating it.
    history = tail.qkv[rows.slots[:, None], layer.value, jnp.arange(tail.qkv.shape[2])]
    inputs = gates.inputs(history, x, tree_sum)
    recurrent_state, log, read = rule(recurrent_state, tail.log, layer, rows, inputs)
    windows = jax.tree.map(
        lambda every, own: lax.dynamic_update_index_in_dim(every, own, layer.value, 1),
        windows,
        DeltaTail(x.qkv, log),
    )
    return recurrent_state, windows, read


def delta_keep(
    tail: DeltaTail, windows: DeltaTail, rows: DeltaRows, kept: Int32[Array, " B"]
) -> DeltaTail:
    """Store the windows' logs, move the convolution past the `kept` tokens, and snapshot it.

    Slot 0 is scratch, and may be left in any state.
    """
    batch, layers, width, _ = windows.qkv.shape
    each_layer = jnp.arange(layers)[:, None]
    lags = jnp.arange(tail.qkv.shape[2])

    def advance(conv: Array, counts: Int32[Array, " B"], targets: Int32[Array, " B"]) -> Array:
        history = conv[rows.slots[:, None, None], each_layer, lags]
        qkv = jnp.concatenate([history, windows.qkv], axis=2)
        latest = qkv[jnp.arange(batch)[:, None, None], each_layer, counts[:, None, None] + lags]
        return conv.at[targets].set(latest)

    def save(_: Array, conv: Array) -> Array:
        return advance(conv, rows.to_boundary, rows.snapshots)

    # This loop runs once or not at all. For a conditional, XLA would copy the whole array.
    saves = ((rows.snapshots != SCRATCH) & (rows.slots != SCRATCH)).any().astype(jnp.int32)
    conv = lax.fori_loop(0, saves, save, tail.qkv)
    log = jax.tree.map(lambda x, y: x.at[rows.slots, :, :width].set(y), tail.log, windows.log)
    return DeltaTail(advance(conv, kept, rows.slots), log)


def delta_rule(
    recurrent_state: Float32[Array, "S layers Hv V K"],
    log: DeltaLog,
    layer: LayerIndex,
    rows: DeltaRows,
    window: DeltaInputs,
) -> tuple[Float32[Array, "S layers Hv V K"], DeltaLog, Float32[Array, "B W Hv V"]]:
    """Replay each row's pending entries into its state, and run its window on a copy of that."""
    log = jax.tree.map(lambda entries: entries[rows.slots, layer.value], log)
    decay = jnp.exp(window.log_decay)

    def one_row(row: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        recurrent_state, all_updates, out = carry
        place = rows.slots[row], layer.value
        state = apply_updates(
            recurrent_state[place],
            log.decay[row],
            log.key[row],
            log.update[row],
            0,
            rows.pending[row],
        )
        recurrent_state = recurrent_state.at[place].set(state)
        tokens = jax.tree.map(lambda x: x[row], window)
        _, updates, read = run_tokens(state, tokens, rows.widths[row])

        def save(_: Array, states: Array) -> Array:
            end = rows.to_boundary[row]
            snapshot = apply_updates(states[place], decay[row], tokens.k, updates, 0, end)
            return states.at[rows.snapshots[row], layer.value].set(snapshot)

        # This loop runs once or not at all. For a conditional, XLA would copy the whole state.
        saves = (rows.snapshots[row] != SCRATCH).astype(jnp.int32)
        recurrent_state = lax.fori_loop(0, saves, save, recurrent_state)
        return recurrent_state, all_updates.at[row].set(updates), out.at[row].set(read)

    zeros = jnp.zeros_like(window.v)
    recurrent_state, updates, out = lax.fori_loop(
        0, (rows.widths > 0).sum(), one_row, (recurrent_state, zeros, zeros)
    )
    return recurrent_state, DeltaLog(decay, window.k, updates), out


class DeltaBlocks(struct.PyTreeNode):
    """Describes a prefill's blocks. Those of one prompt are in order, and empty ones come last."""

    slots: Int32[Array, " N"]
    starts: Int32[Array, " N"]  # The position of the block in its prompt.
    lengths: Int32[Array, " N"]
    snapshots: Int32[Array, " N"]  # A row that gets a copy of the state after the block, or 0.

    def masked(self, inputs: DeltaInputs) -> DeltaInputs:
        """Zero the padding tokens' inputs, so that they leave the recurrent state unchanged."""
        live = jnp.arange(BLOCK) < self.lengths[:, None]
        return jax.tree.map(
            lambda x: jnp.where(jnp.expand_dims(live, range(2, x.ndim)), x, 0), inputs
        )


def delta_prefill(
    recurrent_state: Float32[Array, "S layers Hv V K"],
    layer: LayerIndex,
    blocks: DeltaBlocks,
    history: Float32[Array, "N history C"],
    gates: DeltaGates,
    x: Projections,
    scan: Callable[[Array, LayerIndex, DeltaBlocks, DeltaInputs], tuple[Array, Array]],
) -> tuple[Float32[Array, "S layers Hv V K"], Float32[Array, "N L Hv V"]]:
    """Return the state after the blocks, and the outputs. `scan` is a backend's `delta_scan`."""
    return scan(recurrent_state, layer, blocks, gates.inputs(history, x, tree_sum))


def delta_scan(
    recurrent_state: Float32[Array, "S layers Hv V K"],
    layer: LayerIndex,
    blocks: DeltaBlocks,
    inputs: DeltaInputs,
) -> tuple[Float32[Array, "S layers Hv V K"], Float32[Array, "N L Hv V"]]:
    """Run each block in turn on its slot's state. A prompt's first block starts from zeros."""

    def one_block(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        recurrent_state, out = carry
        block = jax.tree.map(lambda x: x[index], inputs)
        slot = blocks.slots[index]
        length = blocks.lengths[index]
        state = jnp.where(blocks.starts[index] > 0, recurrent_state[slot, layer.value], 0)
        state, updates, read = run_tokens(state, block, length)
        decay = jnp.exp(block.log_decay)
        state = apply_updates(state, decay, block.k, updates, length - 1, length)
        rows = jnp.stack([slot, blocks.snapshots[index]])
        return recurrent_state.at[rows, layer.value].set(state), out.at[index].set(read)

    # The outputs overwrite the values, because XLA would allocate every layer's zeros at once.
    return lax.fori_loop(0, (blocks.lengths > 0).sum(), one_block, (recurrent_state, inputs.v))
