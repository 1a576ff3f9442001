"""Where the tokens of a forward pass belong, and the cached arrays that its layers update."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float32, Int32, Shaped

from mtp_jax.engine.programs.state import State
from mtp_jax.limits import BLOCK, SCRATCH
from mtp_jax.ops.delta_step import DeltaTail


class Rows:
    """The layout of a forward pass's tokens, which the model sees as one flat axis.

    Row i holds `lengths[i]` consecutive tokens of one sequence, from position `starts[i]`, padded
    to `width`. In prefill a row is a block of a prompt. In decode it is a window: the last token
    emitted, then the drafts. Rows of length 0 come last, and point at the scratch slot and page.
    """

    def __init__(
        self,
        slots: Int32[Array, " rows"],
        tables: Int32[Array, "rows M"],
        starts: Int32[Array, " rows"],
        lengths: Int32[Array, " rows"],
        width: int,
        snapshots: Int32[Array, " rows"] | None = None,
    ) -> None:
        self.slots = slots
        self.tables = tables
        self.starts = starts
        self.lengths = lengths
        self.width = width
        # Where a copy of the recurrent state after each row goes. Only prefill saves such copies.
        self.snapshots = jnp.full_like(slots, SCRATCH) if snapshots is None else snapshots
        self.positions = starts[:, None] + jnp.arange(width)
        self.flat_positions = self.positions.ravel()
        self.live = jnp.arange(width) < lengths[:, None]  # False for padding.

    def by_row(self, x: Shaped[Array, "T *rest"]) -> Shaped[Array, "rows width *rest"]:
        return x.reshape(*self.positions.shape, *x.shape[1:])

    def lagged(
        self, history: Float32[Array, "rows n C"], x: Float32[Array, "T C"]
    ) -> list[Float32[Array, "T C"]]:
        """Return `x` delayed by n tokens, by n - 1, and so on down to `x` itself.

        `history` holds the n values that come before each row.
        """
        joined = jnp.concatenate([history, self.by_row(x)], axis=1)
        offsets = range(history.shape[1] + 1)
        return [joined[:, offset : offset + self.width].reshape(x.shape) for offset in offsets]

    def carry(
        self, tails: Float32[Array, "S n C"], x: Float32[Array, "T C"]
    ) -> tuple[Float32[Array, "S n C"], Float32[Array, "rows n C"]]:
        """Carry the last n values of `x` from each block of a prefill to the next.

        `tails` holds each slot's last n values from earlier steps. Return the updated `tails`, and
        the n values before each block: zeros at the start of a prompt, the end of the preceding
        block if that is in this step too, and otherwise the slot's tail.
        """
        blocks = self.by_row(x)
        index = jnp.arange(len(self.slots))
        count = tails.shape[1]
        same_slot = self.slots[:, None] == self.slots
        follows = same_slot & (self.starts[:, None] == self.starts + BLOCK)  # Row i follows row j.
        stored = tails[self.slots[:, None], jnp.arange(count)]
        history = jnp.where(
            follows.any(1)[:, None, None],
            blocks[follows.argmax(1), -count:],
            jnp.where(self.starts[:, None, None] > 0, stored, 0),
        )
        latest = self.lengths[:, None] + jnp.arange(count)
        tail = jnp.concatenate([history, blocks], axis=1)[index[:, None], latest]
        # Without the barrier XLA may compute all tails last, and hold every layer's `x` until then.
        tail, history = lax.optimization_barrier((tail, history))
        slot_if_last = jnp.where(follows.any(0), SCRATCH, self.slots)
        return tails.at[jnp.stack([slot_if_last, self.snapshots])].set(tail), history


def window_rows(
    state: State,
    slots: Int32[Array, " B"],
    tables: Int32[Array, "B M"],
    offset: Int32[Array, ""] | Int32[Array, " B"] | int,
    width: int,
) -> Rows:
    """The rows of a decode: `width` tokens of each sequence, from `offset` past its length."""
    live = slots != SCRATCH
    starts = jnp.where(live, state.slots.length[slots] + offset, 0)
    return Rows(slots, tables, starts, live * width, width)


class Cache:
    """The state's per-layer arrays during one forward pass over `rows`.

    This is the only mutable object in a forward pass. Each layer replaces its own entries while it
    is traced, and `state` then gathers them into a new `State`.
    """

    def __init__(self, state: State, rows: Rows) -> None:
        self.rows = rows
        self.initial = state.slots
        self.pages = dict(state.pages)
        self.recurrent_state = dict(state.slots.recurrent_state)
        self.log = dict(state.slots.log)
        self.conv = dict(state.slots.conv)
        # What each DeltaNet computed for a decode's windows, until it is known how much to keep.
        self.uncommitted: dict[int, DeltaTail] = {}

    def write_kv(self, layer: int, k: Float32[Array, "T G D"], v: Float32[Array, "T G D"]) -> None:
        rows = self.rows
        self.pages[layer] = self.pages[layer].write(
            rows.tables, rows.positions, rows.by_row(k), rows.by_row(v)
        )

    def state(self, **changes: object) -> State:
        """The state as the layers have left it, with `changes` to the other fields of `Slots`."""
        slots = self.initial.replace(
            recurrent_state=self.recurrent_state, log=self.log, conv=self.conv, **changes
        )
        return State(slots, self.pages)
