"""Where the tokens of a forward pass belong, and the cached arrays that its layers update."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float32, Int32, Shaped

from mtp_jax.config import ModelConfig
from mtp_jax.engine.programs.state import State, attention_layers, recurrent_layers
from mtp_jax.limits import BLOCK, SCRATCH
from mtp_jax.model.loops import Body, LayerCursor
from mtp_jax.ops.delta_step import DeltaTail, empty_windows
from mtp_jax.ops.residual import Residual, materialize
from mtp_jax.quant import LayerIndex

Carry = tuple[Any, tuple[Any, ...]]
"""What a loop over the layers carries: the residual stream, and the arrays of the cache."""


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
        snapshots: Int32[Array, " rows"] | int = SCRATCH,
    ) -> None:
        self.slots = slots
        self.tables = tables
        self.starts = starts
        self.lengths = lengths
        self.width = width
        # A row that reaches the end of a block saves the recurrent state there as a snapshot.
        to_boundary = BLOCK - starts % BLOCK
        self.to_boundary = jnp.minimum(to_boundary, width)
        self.snapshots = jnp.where(to_boundary <= lengths, snapshots, SCRATCH)
        self.positions = starts[:, None] + jnp.arange(width)
        self.flat_positions = self.positions.ravel()
        self.live = jnp.arange(width) < lengths[:, None]  # False for padding.

    @property
    def are_blocks(self) -> bool:
        """Whether this is a prefill. A window is always narrower than a block."""
        return self.width == BLOCK

    def by_row(self, x: Shaped[Array, "T *rest"]) -> Shaped[Array, "rows width *rest"]:
        return x.reshape(*self.positions.shape, *x.shape[1:])

    def previous(
        self, before: Float32[Array, "rows 1 C"], x: Float32[Array, "T C"]
    ) -> Float32[Array, "T C"]:
        """Return `x` delayed by one token. `before` holds the value that precedes each row."""
        return jnp.concatenate([before, self.by_row(x)[:, :-1]], axis=1).reshape(x.shape)

    def carry(
        self, tails: Float32[Array, "S *layers n C"], x: Float32[Array, "T C"], *layer: Array
    ) -> tuple[Float32[Array, "S *layers n C"], Float32[Array, "rows n C"]]:
        """Carry the last n values of `x` from each block of a prefill to the next.

        `tails` holds each slot's last n values from earlier steps. Return the updated `tails`, and
        the n values before each block: zeros at the start of a prompt, the end of the preceding
        block if that is in this step too, and otherwise the slot's tail. If `tails` has an axis
        of layers, `layer` is the index along it.
        """
        blocks = self.by_row(x)
        index = jnp.arange(len(self.slots))
        count = tails.shape[-2]
        same_slot = self.slots[:, None] == self.slots
        follows = same_slot & (self.starts[:, None] == self.starts + BLOCK)  # Row i follows row j.
        stored = tails[self.slots[:, None], *layer, jnp.arange(count)]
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
        return tails.at[jnp.stack([slot_if_last, self.snapshots]), *layer].set(tail), history


def window_rows(
    state: State,
    slots: Int32[Array, " B"],
    tables: Int32[Array, "B M"],
    offset: Int32[Array, ""] | Int32[Array, " B"] | int,
    width: int,
    snapshots: Int32[Array, " B"] | int = SCRATCH,
) -> Rows:
    """The rows of a decode: `width` tokens of each sequence, from `offset` past its length."""
    live = slots != SCRATCH
    starts = jnp.where(live, state.slots.length[slots] + offset, 0)
    return Rows(slots, tables, starts, live * width, width, snapshots)


class Cache:
    """The state's per-layer arrays during one forward pass over `rows`.

    This is the only mutable object in a forward pass. Each layer replaces the arrays that it writes
    while it is traced, and `state` then gathers them into a new `State`.
    """

    def __init__(self, config: ModelConfig, state: State, rows: Rows) -> None:
        self.rows = rows
        self.initial = state.slots
        self.pages = state.pages
        self.draft_pages = state.draft_pages
        self.recurrent_state = state.slots.recurrent_state
        self.tail = DeltaTail(state.slots.conv, state.slots.log)
        # What the DeltaNets computed for a decode's windows, until it is known how much to keep.
        window_width = 0 if rows.are_blocks else rows.width
        self.windows = empty_windows(self.tail, len(rows.slots), window_width)
        self._config = config

    def kv_index(self, layer: LayerCursor) -> LayerIndex:
        return layer.index_in(attention_layers(self._config))

    def state_index(self, layer: LayerCursor) -> LayerIndex:
        return layer.index_in(recurrent_layers(self._config))

    def write_kv(
        self, layer: LayerCursor, k: Float32[Array, "T G D"], v: Float32[Array, "T G D"]
    ) -> None:
        rows = self.rows
        self.pages = self.pages.write(
            self.kv_index(layer), rows.tables, rows.positions, rows.by_row(k), rows.by_row(v)
        )

    def conv_history(
        self, layer: LayerCursor, qkv: Float32[Array, "T C"]
    ) -> Float32[Array, "N history C"]:
        """Return the convolution's inputs before each block of a prefill, and store the latest."""
        conv, history = self.rows.carry(self.tail.qkv, qkv, self.state_index(layer).value)
        self.tail = self.tail.replace(qkv=conv)
        return history

    def loop(self, times: int, body: Body, stream: Residual) -> Residual:
        """Loop over layers, and carry this cache's arrays along with the stream."""

        def one_turn(turn: Int32[Array, ""], carry: Carry) -> Carry:
            stream, arrays = self._run(body, turn, carry)
            return materialize(stream), arrays

        stream, self._arrays = lax.fori_loop(
            0, times, one_turn, (materialize(stream), self._arrays)
        )
        return stream

    def unrolled_loop(self, times: int, body: Body, stream: Residual) -> Residual:
        """The same as repeated calls of one jitted body, between which the stream stays lazy."""
        one_turn = jax.jit(partial(self._run, body))
        carry = one_turn(np.int32(0), (stream, self._arrays))  # This settles the stream's terms.
        if self.rows.are_blocks:  # A prefill need not be one graph, and a loop compiles faster.
            carry = lax.fori_loop(np.int32(1), np.int32(times), one_turn, carry)
        else:
            for turn in range(1, times):
                carry = one_turn(np.int32(turn), carry)
        stream, self._arrays = carry
        return stream

    def _run(self, body: Body, turn: Int32[Array, ""], carry: Carry) -> Carry:
        stream, self._arrays = carry
        stream = body(turn, stream)
        return stream, self._arrays

    @property
    def _arrays(self) -> tuple[Any, ...]:
        return self.pages, self.recurrent_state, self.tail, self.windows

    @_arrays.setter
    def _arrays(self, arrays: tuple[Any, ...]) -> None:
        self.pages, self.recurrent_state, self.tail, self.windows = arrays

    def state(self, **changes: object) -> State:
        """The state as the layers have left it, with `changes` to the other fields of `Slots`."""
        slots = self.initial.replace(
            recurrent_state=self.recurrent_state, log=self.tail.log, conv=self.tail.qkv, **changes
        )
        return State(slots, self.pages, self.draft_pages)
