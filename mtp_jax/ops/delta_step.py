"""The gated delta rule for decoding, with replay.

A window's tokens are not known to be accepted when they run, so they never touch the stored
memory. Each leaves an entry in a log instead, and the next step starts by applying the entries
that were accepted. The rule itself is given in `delta_chunk`.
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


class DeltaLog(struct.PyTreeNode):
    """Entry i stands for `S <- decay S + update key^T`."""

    decay: Float32[Array, "rows entries Hv"]
    key: Float32[Array, "rows entries Hk K"]
    update: Float32[Array, "rows entries Hv V"]


class DeltaRows(struct.PyTreeNode):
    """Where each row of a decode step keeps its memory, and how much there is to do on it."""

    slots: Int32[Array, " B"]
    pending: Int32[Array, " B"]  # Log entries to apply.
    widths: Int32[Array, " B"]  # W, or 0 for the padding rows, which come last.


class DeltaTail(struct.PyTreeNode):
    """What a layer keeps of each slot's latest tokens; or has of each row's window."""

    qkv: Float32[Array, "rows tokens C"]  # The convolution's inputs.
    log: DeltaLog


def delta_step(
    recurrent_state: Float32[Array, "S Hv V K"],
    tail: DeltaTail,
    rows: DeltaRows,
    gates: DeltaGates,
    x: Projections,
    numerics: Numerics,
    rule: Callable[..., tuple[Array, DeltaLog, Array]] | None = None,
) -> tuple[Float32[Array, "S Hv V K"], DeltaLog, Float32[Array, "B W Hv V"]]:
    """The memory with the pending entries applied, then the window's own log and its outputs.

    Only matmuls may read those.
    """
    window = window_inputs(tail, rows, gates, x, tree_sum)
    recurrent_state, log, read = (rule or delta_rule)(recurrent_state, tail.log, rows, window)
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
        recent = jnp.arange(len(kept))[:, None], kept[:, None] + jnp.arange(tail.qkv.shape[1])
        log = jax.tree.map(lambda x, y: x.at[slots, : y.shape[1]].set(y), tail.log, window.log)
        return DeltaTail(tail.qkv.at[slots].set(_after(tail, slots, window.qkv)[recent]), log)

    return list(map(keep, tails, windows))


def window_inputs(
    tail: DeltaTail,
    rows: DeltaRows,
    gates: DeltaGates,
    x: Projections,
    tree_sum: Callable[[Array], Array],
) -> DeltaInputs:
    qkv = _after(tail, rows.slots, x.qkv)
    width = x.qkv.shape[1]
    return gates.inputs([qkv[:, tap : tap + width] for tap in range(len(gates.taps))], x, tree_sum)


def _after(
    tail: DeltaTail, slots: Int32[Array, " B"], qkv: Float32[Array, "B W C"]
) -> Float32[Array, "B history+W C"]:
    # One index alone would be a slice, which XLA reads again inside the update, from a copy.
    return jnp.concatenate([tail.qkv[slots[:, None], jnp.arange(tail.qkv.shape[1])], qkv], axis=1)


def delta_rule(
    recurrent_state: Float32[Array, "S Hv V K"], log: DeltaLog, rows: DeltaRows, window: DeltaInputs
) -> tuple[Float32[Array, "S Hv V K"], DeltaLog, Float32[Array, "B W Hv V"]]:
    """Rows and tokens go one by one through a body of fixed shape, so its matmul has one order."""
    group = recurrent_state.shape[1] // window.k.shape[2]
    log = jax.tree.map(lambda entries: entries[rows.slots], log)
    decay = jnp.exp(window.log_decay)

    def per_value_head(x: Float32[Array, "Hk K"]) -> Float32[Array, "Hv K"]:
        return jnp.repeat(x, group, axis=0)

    def apply(held: Array, decay: Array, key: Array, update: Array) -> Array:
        written = update[:, :, None] * per_value_head(key)[:, None]
        return no_fma(decay[:, None, None] * held) + no_fma(written)

    def one_row(row: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        recurrent_state, updates, out = carry

        def replay(entry: Array, held: Array) -> Array:
            return apply(held, log.decay[row, entry], log.key[row, entry], log.update[row, entry])

        def one_token(
            token: Array, carry: tuple[Array, Array, Array]
        ) -> tuple[Array, Array, Array]:
            held, updates, out = carry
            at = (row, token)
            before = (row, jnp.maximum(token - 1, 0))
            held = lax.fori_loop(  # Applies the token before this one, if there is one.
                0,
                jnp.minimum(token, 1),
                lambda _, held: apply(held, decay[before], window.k[before], updates[before]),
                held,
            )
            k = per_value_head(window.k[at])
            q = per_value_head(window.q[at])
            read = jnp.einsum("hik,hvk->ihv", jnp.stack([k, q], 1), held, precision="highest")
            recalled, answer = no_fma(decay[at][:, None] * read)
            update = window.beta[at][:, None] * (window.v[at] - recalled)
            answer += no_fma(update * tree_sum(k * q))
            return held, updates.at[at].set(update), out.at[at].set(answer)

        held = lax.fori_loop(0, rows.pending[row], replay, recurrent_state[rows.slots[row]])
        recurrent_state = recurrent_state.at[rows.slots[row]].set(held)
        _, updates, out = lax.fori_loop(0, rows.widths[row], one_token, (held, updates, out))
        return recurrent_state, updates, out

    blank = jnp.zeros_like(window.v)
    recurrent_state, updates, out = lax.fori_loop(
        0, (rows.widths > 0).sum(), one_row, (recurrent_state, blank, blank)
    )
    return recurrent_state, DeltaLog(decay, window.k, updates), out
