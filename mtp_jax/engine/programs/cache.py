"""What the layers remember of earlier tokens, and running a forward pass over that.

A window's drafts may yet be rejected, so whatever decode writes must be easy to drop. Keys and
values go straight to their pages, where those past the sequence's length are masked. A recurrent
state cannot be rolled back, so `DeltaState` never applies a token that may be rejected.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32

from mtp_jax.config import ModelConfig
from mtp_jax.engine.programs.fused_ops import FusedOps
from mtp_jax.engine.programs.routes import Routes, with_layer
from mtp_jax.engine.programs.rows import Rows
from mtp_jax.engine.programs.setup import Setup, attention_layers, recurrent_layers
from mtp_jax.limits import SCRATCH
from mtp_jax.model.context import ForwardContext
from mtp_jax.model.network import Model
from mtp_jax.model.sharding import AXIS
from mtp_jax.model.stacks import Body, LayerCursor
from mtp_jax.ops.attention import Pages
from mtp_jax.ops.attention_gates import AttentionGates, Heads
from mtp_jax.ops.delta_gates import DeltaGates, Projections
from mtp_jax.ops.delta_rule import DeltaBlocks, DeltaLog, DeltaRows, DeltaTail, empty_windows
from mtp_jax.ops.kernels import Kernels
from mtp_jax.ops.residual import Residual, materialize
from mtp_jax.quant import LayerIndex

Result = TypeVar("Result")
Mixer = Callable[["Cache", LayerCursor, Any, Any], tuple["Cache", Array]]
"""Given a layer's gates and projections, it returns the new cache and the layer's output."""


class DeltaState(struct.PyTreeNode):
    """The state of every DeltaNet layer for every slot, and all that the programs do to it.

    A decode step calls `replay_and_run_window` for each layer, and then `commit`.
    `recurrent_state` and `conv` have further rows after the slots, for snapshots.
    """

    # How many entries of `log` were accepted, and have yet to be applied to `recurrent_state`.
    pending: Int32[Array, " S"]
    recurrent_state: Float32[Array, "state_rows layers Hv V K"]
    log: DeltaLog  # The updates of the last window, accepted or not.
    conv: Float32[Array, "state_rows layers history C"]  # The convolution's latest inputs.
    # Only within a decode step: what its windows computed, until it is known how much to keep.
    windows: DeltaTail | None = None

    def replay_and_run_window(
        self, kernels: Kernels, rows: Rows, layer: LayerIndex, gates: DeltaGates, x: Projections
    ) -> tuple["DeltaState", Float32[Array, "B W Hv V"]]:
        """Apply the pending entries to the state, and run the window on a copy of the result."""
        assert self.windows is not None
        recurrent_state, windows, out = kernels.delta_step(
            self.recurrent_state, self._tail, self.windows, layer, self._work(rows), gates, x
        )
        return self.replace(recurrent_state=recurrent_state, windows=windows), out

    def commit(
        self, kernels: Kernels, rows: Rows, kept: Int32[Array, " B"], finite: Bool[Array, " B"]
    ) -> "DeltaState":
        """Store the windows' logs, of which the next step will replay the first `kept` entries.

        Only rows whose logits were `finite` are stored. Depending on the logits also shows XLA that
        these writes follow every read of the same arrays, which it would otherwise copy whole.
        """
        assert self.windows is not None
        tail = self._tail
        if self.conv.shape[1]:  # A model may have no DeltaNet.
            work = self._work(rows).replace(slots=jnp.where(finite, rows.slots, SCRATCH))
            tail = kernels.delta_keep(tail, self.windows, work, kept)
        pending = self.pending.at[rows.slots].set(kept)
        return DeltaState(pending, self.recurrent_state, tail.log, tail.qkv)

    def prefill(
        self, kernels: Kernels, rows: Rows, layer: LayerIndex, gates: DeltaGates, x: Projections
    ) -> tuple["DeltaState", Float32[Array, "N L Hv V"]]:
        """Every token is final. A prompt starts from zeros, whatever its slot held before."""
        state, history = self.carry_conv(rows, layer, x.qkv)
        blocks = DeltaBlocks(rows.slots, rows.starts, rows.lengths, rows.snapshots)
        recurrent_state, out = kernels.delta_prefill(
            self.recurrent_state, layer, blocks, history, gates, x
        )
        return state.replace(recurrent_state=recurrent_state), out

    def carry_conv(
        self, rows: Rows, layer: LayerIndex, qkv: Float32[Array, "N L C"]
    ) -> tuple["DeltaState", Float32[Array, "N history C"]]:
        """Store a prefill's latest inputs to the convolution. Return those before each block."""
        conv, history = rows.carry(self.conv, qkv.reshape(-1, qkv.shape[2]), layer.value)
        return self.replace(conv=conv), history

    def with_nothing_pending(self, slots: Int32[Array, " rows"]) -> "DeltaState":
        return self.replace(pending=self.pending.at[slots].set(0), windows=None)

    def with_room_for(self, rows: Rows) -> "DeltaState":
        return self.replace(windows=empty_windows(self._tail, len(rows.slots), rows.width))

    @property
    def snapshotted(self) -> dict[str, Array]:
        """The fields that have rows for snapshots."""
        return {"recurrent_state": self.recurrent_state, "conv": self.conv}

    @staticmethod
    def empty(config: ModelConfig, slots: int, snapshots: int, entries: int) -> "DeltaState":
        def floats(rows: int, *shape: int) -> Array:
            return jnp.zeros((rows, len(recurrent_layers(config)), *shape), jnp.float32)

        return DeltaState(
            jnp.zeros(slots, jnp.int32),
            floats(slots + snapshots, config.value_heads, config.value_dim, config.key_dim),
            DeltaLog(
                floats(slots, entries, config.value_heads),
                floats(slots, entries, config.key_heads, config.key_dim),
                floats(slots, entries, config.value_heads, config.value_dim),
            ),
            floats(slots + snapshots, config.conv_width - 1, config.conv_channels),
        )

    @staticmethod
    def specs() -> Any:
        """It is sharded by head, or by channel."""
        specs: list[Any] = [jax.P(), jax.P(None, None, AXIS), *[jax.P(None, None, None, AXIS)] * 2]
        return DeltaState(*specs)

    @property
    def _tail(self) -> DeltaTail:
        return DeltaTail(self.conv, self.log)

    def _work(self, rows: Rows) -> DeltaRows:
        pending = self.pending[rows.slots]
        return DeltaRows(rows.slots, pending, rows.lengths, rows.snapshots, rows.to_boundary)


@dataclass(frozen=True)
class Cache:
    """The KV pages and the DeltaNets' state, for a forward pass over `rows`. It never changes."""

    setup: Setup
    rows: Rows
    pages: Pages
    deltanet: DeltaState
    routes: Routes | None = None

    @property
    def context(self) -> ForwardContext:
        """For the parts of the model that see no other token, such as the embedding."""
        ops = FusedOps(self.setup, self.rows.live)
        return ForwardContext(self.rows.flat_positions, ops, collectives=self.setup.collectives)

    def run(
        self,
        forward: Callable[[ForwardContext], Result],
        attention: Mixer | None = None,
        deltanet: Mixer | None = None,
        unrolled: bool | None = None,
    ) -> tuple["Cache", Result]:
        """Return the cache as the layers that `forward` runs leave it, and the result.

        On a mesh, every device does this on its own shard of the weights and the cache.
        """
        room = self.deltanet if self.rows.are_blocks else self.deltanet.with_room_for(self.rows)
        running = _Pass(replace(self, deltanet=room))
        unrolled = self.setup.unrolls_loops if unrolled is None else unrolled
        ctx = replace(
            self.context,
            attention=partial(running.mix, attention or Cache._attention),
            deltanet=partial(running.mix, deltanet or Cache._deltanet),
            observe=running.note_routes,
            loop=running.unrolled_loop if unrolled else running.loop,
        )
        result = forward(ctx)
        return running.cache, result

    def kv_index(self, layer: LayerCursor) -> LayerIndex:
        return layer.index_in(attention_layers(self.setup.config))

    def state_index(self, layer: LayerCursor) -> LayerIndex:
        return layer.index_in(recurrent_layers(self.setup.config))

    def with_kv(
        self, layer: LayerCursor, k: Float32[Array, "T G D"], v: Float32[Array, "T G D"]
    ) -> "Cache":
        rows = self.rows
        pages = self.pages.write(
            self.kv_index(layer), rows.tables, rows.positions, rows.by_row(k), rows.by_row(v)
        )
        return replace(self, pages=pages)

    def with_head_kv(
        self,
        model: Model,
        tokens: Int32[Array, " T"],
        hidden: Float32[Array, "T H"],
        hidden_before: Float32[Array, "rows 1 H"],
    ) -> "Cache":
        """Write the MTP head's entry i, from token i and the target model's hidden state at i - 1.

        `hidden_before` is the hidden state that precedes each row.
        """
        if not model.config.has_head:
            return self
        ctx = self.context
        previous = self.rows.previous(hidden_before, hidden)
        k, v = model.mtp.keys_values(model.embed(tokens, ctx), previous, ctx)
        return self.with_kv(LayerCursor(model.config.num_layers), k, v)

    def _attention(
        self, layer: LayerCursor, gates: AttentionGates, x: Heads
    ) -> tuple["Cache", Float32[Array, "T Hq D"]]:
        is_head = layer.first == self.setup.config.num_layers
        pages, out = self.setup.kernels.attention_step(
            self.pages,
            self.kv_index(layer),
            gates,
            x,
            self.rows.tables,
            self.rows.starts,
            self.rows.lengths,
            1 if is_head else 0,  # The MTP head has no entry at position 0.
            self.setup.numerics,
        )
        return replace(self, pages=pages), out

    def _deltanet(
        self, layer: LayerCursor, gates: DeltaGates, x: Projections
    ) -> tuple["Cache", Float32[Array, "T Hv V"]]:
        rows = self.rows
        run = self.deltanet.prefill if rows.are_blocks else self.deltanet.replay_and_run_window
        by_row = jax.tree.map(rows.by_row, x)
        deltanet, out = run(self.setup.kernels, rows, self.state_index(layer), gates, by_row)
        return replace(self, deltanet=deltanet), out.reshape(-1, *out.shape[2:])


class _Pass:
    """Hands the cache from each layer to the next, since the model's layers know of none."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache

    def mix(self, mixer: Mixer, layer: LayerCursor, gates: Any, x: Any) -> Array:
        self.cache, out = mixer(self.cache, layer, gates, x)
        return out

    def note_routes(self, layer: LayerCursor, name: str, value: Any) -> None:
        cache = self.cache
        if name == "router_logits" and cache.routes is not None:
            index = layer.index_in(range(cache.setup.config.num_layers))
            self.cache = replace(cache, routes=with_layer(cache.routes, cache.rows, index, value))

    def loop(self, times: int, body: Body, stream: Residual) -> Residual:
        def one_turn(turn: Int32[Array, ""], carry: Any) -> Any:
            stream, *arrays = self._turn(body, turn, carry)
            return materialize(stream), *arrays

        return self._unpack(lax.fori_loop(0, times, one_turn, self._pack(materialize(stream))))

    def unrolled_loop(self, times: int, body: Body, stream: Residual) -> Residual:
        """The same as repeated calls of one jitted body, between which the stream stays lazy.

        XLA runs a real loop from the host, which would cut a decode's CUDA graph at every turn. It
        can capture a loop in the graph instead, but that needs a driver for CUDA 12.9 with no
        fallback, forbids any branch inside the loop, and adds three launches to each turn.
        """
        one_turn = jax.jit(partial(self._turn, body))
        carry = one_turn(np.int32(0), self._pack(stream))  # This settles the stream's terms.
        if self.cache.rows.are_blocks:  # A prefill need not be one graph. A loop compiles faster.
            carry = lax.fori_loop(np.int32(1), np.int32(times), one_turn, carry)
        else:
            for turn in range(1, times):
                carry = one_turn(np.int32(turn), carry)
        return self._unpack(carry)

    def _turn(self, body: Body, turn: Int32[Array, ""], carry: Any) -> Any:
        return self._pack(body(turn, self._unpack(carry)))

    def _pack(self, stream: Residual) -> Any:
        return stream, self.cache.pages, self.cache.deltanet, self.cache.routes

    def _unpack(self, carry: Any) -> Residual:
        stream, pages, deltanet, routes = carry
        self.cache = replace(self.cache, pages=pages, deltanet=deltanet, routes=routes)
        return stream
