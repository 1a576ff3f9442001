"""The reference for the gated delta rule in decode, with replay. `delta_chunk` states the rule.

A recurrent state cannot be rolled back, and a window runs before its drafts are known to be
accepted. So the window never changes the stored state. Each of its tokens leaves an entry in a
replay log instead, and the next step begins by applying the entries of the accepted tokens.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Float32, Int32

from mtp_jax.ops import Numerics
from mtp_jax.ops.delta_chunk import DeltaInputs
from mtp_jax.ops.delta_gates import DeltaGates, Projections
from mtp_jax.ops.dense import no_fma, tree_sum
from mtp_jax.ops.residual import RowSum


class DeltaLog(struct.PyTreeNode):
    """The replay log. Each entry stands for the change `S <- decay S + update key^T`."""

    decay: Float32[Array, "rows entries Hv"]
    key: Float32[Array, "rows entries Hk K"]
    update: Float32[Array, "rows entries Hv V"]


class DeltaRows(struct.PyTreeNode):
    """For each row of a decode step, the slot of its state and the work to do on that state."""

    slots: Int32[Array, " B"]
    pending: Int32[Array, " B"]  # The number of log entries to replay.
    widths: Int32[Array, " B"]  # W, or 0 for the padding rows, which come last.


class DeltaTail(struct.PyTreeNode):
    """A layer's record of recent tokens: stored for each slot, or just made for each window."""

    qkv: Float32[Array, "rows tokens C"]  # The convolution's inputs.
    log: DeltaLog


def delta_step(
    recurrent_state: Float32[Array, "S Hv V K"],
    tail: DeltaTail,
    rows: DeltaRows,
    gates: DeltaGates,
    x: Projections,
    numerics: Numerics,
    rule: Callable[[Array, DeltaLog, DeltaRows, DeltaInputs], tuple[Array, DeltaLog, Array]],
) -> tuple[Float32[Array, "S Hv V K"], DeltaLog, Float32[Array, "B W Hv V"]]:
    """Return the state with the pending entries applied, the window's log, and its outputs.

    `rule` is a backend's `delta_rule`. The Pallas kernel may round the outputs to bfloat16, so only
    a matmul may consume them.
    """
    window = window_inputs(tail, rows, gates, x, tree_sum)
    recurrent_state, log, read = rule(recurrent_state, tail.log, rows, window)
    return recurrent_state, log, gates.output(read, x, tree_sum)


def delta_keep(
    tails: Sequence[DeltaTail],
    windows: Sequence[DeltaTail],
    slots: Int32[Array, " B"],
    kept: Int32[Array, " B"],
) -> list[DeltaTail]:
    """In each layer, store the window's log and move the convolution past the `kept` tokens.

    Slot 0 is scratch, and may be left in any state.
    """

    def keep(tail: DeltaTail, window: DeltaTail) -> DeltaTail:
        rows = jnp.arange(len(kept))[:, None]
        recent = kept[:, None] + jnp.arange(tail.qkv.shape[1])
        log = jax.tree.map(lambda x, y: x.at[slots, : y.shape[1]].set(y), tail.log, window.log)
        history = _with_history(tail, slots, window.qkv)[rows, recent]
        return DeltaTail(tail.qkv.at[slots].set(history), log)

    return list(map(keep, tails, windows))


def window_inputs(
    tail: DeltaTail,
    rows: DeltaRows,
    gates: DeltaGates,
    x: Projections,
    row_sum: RowSum,
) -> DeltaInputs:
    """Compute the rule's inputs for each window, continuing its slot's convolution."""
    qkv = _with_history(tail, rows.slots, x.qkv)
    width = x.qkv.shape[1]
    recent = [qkv[:, tap : tap + width] for tap in range(len(gates.taps))]
    return gates.inputs(recent, x, row_sum)


def _with_history(
    tail: DeltaTail, slots: Int32[Array, " B"], qkv: Float32[Array, "B W C"]
) -> Float32[Array, "B tokens C"]:
    """Put each slot's stored convolution inputs in front of its window's."""
    # Indexing by slot alone can become a slice, for which XLA copies the array before updating it.
    history = tail.qkv[slots[:, None], jnp.arange(tail.qkv.shape[1])]
    return jnp.concatenate([history, qkv], axis=1)


def delta_rule(
    recurrent_state: Float32[Array, "S Hv V K"], log: DeltaLog, rows: DeltaRows, window: DeltaInputs
) -> tuple[Float32[Array, "S Hv V K"], DeltaLog, Float32[Array, "B W Hv V"]]:
    """Replay the pending entries into the state, and run the window on a copy of it.

    Rows and tokens go one at a time through a loop body of fixed shape, so every sum has a single
    order whatever the batch and the number of drafts.
    """
    group = recurrent_state.shape[1] // window.k.shape[2]
    log = jax.tree.map(lambda entries: entries[rows.slots], log)
    decay = jnp.exp(window.log_decay)

    def per_value_head(x: Float32[Array, "Hk K"]) -> Float32[Array, "Hv K"]:
        return jnp.repeat(x, group, axis=0)

    def apply(state: Array, decay: Array, key: Array, update: Array) -> Array:
        written = update[:, :, None] * per_value_head(key)[:, None]
        return no_fma(decay[:, None, None] * state) + no_fma(written)

    def one_row(row: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        recurrent_state, updates, out = carry

        def replay(entry: Array, state: Array) -> Array:
            return apply(state, log.decay[row, entry], log.key[row, entry], log.update[row, entry])

        def one_token(
            token: Array, carry: tuple[Array, Array, Array]
        ) -> tuple[Array, Array, Array]:
            state, updates, out = carry
            at = (row, token)
            before = (row, jnp.maximum(token - 1, 0))
            state = lax.fori_loop(  # Applies the token before this one, if there is one.
                0,
                jnp.minimum(token, 1),
                lambda _, state: apply(state, decay[before], window.k[before], updates[before]),
                state,
            )
            k = per_value_head(window.k[at])
            q = per_value_head(window.q[at])
            read = jnp.einsum("hik,hvk->ihv", jnp.stack([k, q], 1), state, precision="highest")
            predicted, output = no_fma(decay[at][:, None] * read)
            update = window.beta[at][:, None] * (window.v[at] - predicted)
            output += no_fma(update * tree_sum(k * q))
            return state, updates.at[at].set(update), out.at[at].set(output)

        state = lax.fori_loop(0, rows.pending[row], replay, recurrent_state[rows.slots[row]])
        recurrent_state = recurrent_state.at[rows.slots[row]].set(state)
        _, updates, out = lax.fori_loop(0, rows.widths[row], one_token, (state, updates, out))
        return recurrent_state, updates, out

    zeros = jnp.zeros_like(window.v)
    recurrent_state, updates, out = lax.fori_loop(
        0, (rows.widths > 0).sum(), one_row, (recurrent_state, zeros, zeros)
    )
    return recurrent_state, DeltaLog(decay, window.k, updates), out
