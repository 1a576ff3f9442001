"""Attention and the DeltaNet over the engine's cache: the two mixers of a `ForwardContext`."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float32, Int32

from mtp_jax.engine.programs.cache import Cache
from mtp_jax.engine.programs.state import Setup
from mtp_jax.limits import SCRATCH
from mtp_jax.model.loops import LayerCursor
from mtp_jax.ops.attention_gates import AttentionGates, Heads
from mtp_jax.ops.delta_gates import DeltaGates, Projections
from mtp_jax.ops.delta_prefill import DeltaBlocks
from mtp_jax.ops.delta_step import DeltaRows


@dataclass(frozen=True)
class Mixers:
    """A window's drafts may yet be rejected, so whatever decode writes must be easy to drop.

    Keys and values go straight to their pages, where those past the sequence's length are masked.
    A recurrent state cannot be rolled back, so in decode a DeltaNet only logs the window's updates.
    `commit` stores that log, and the next step applies its accepted entries. In prefill every token
    is final, and a prompt's first block starts from zeros, whatever the slot held before.
    """

    setup: Setup
    cache: Cache

    def attention(
        self, layer: LayerCursor, gates: AttentionGates, x: Heads
    ) -> Float32[Array, "T Hq D"]:
        cache = self.cache
        is_head = layer.first == self.setup.config.num_layers
        cache.pages, out = self.setup.kernels.attention_step(
            cache.pages,
            cache.kv_index(layer),
            gates,
            x,
            cache.rows.tables,
            cache.rows.starts,
            cache.rows.lengths,
            1 if is_head else 0,  # The MTP head has no entry at position 0.
            self.setup.numerics,
        )
        return out

    def deltanet(
        self, layer: LayerCursor, gates: DeltaGates, x: Projections
    ) -> Float32[Array, "T Hv V"]:
        cache = self.cache
        rows = cache.rows
        by_row = jax.tree.map(rows.by_row, x)
        if rows.are_blocks:
            cache.recurrent_state, out = self.setup.kernels.delta_prefill(
                cache.recurrent_state,
                cache.state_index(layer),
                DeltaBlocks(rows.slots, rows.starts, rows.lengths, rows.snapshots),
                cache.conv_history(layer, x.qkv),
                gates,
                by_row,
            )
        else:
            cache.recurrent_state, cache.windows, out = self.setup.kernels.delta_step(
                cache.recurrent_state,
                cache.tail,
                cache.windows,
                cache.state_index(layer),
                self._delta_rows(),
                gates,
                by_row,
            )
        return out.reshape(-1, *out.shape[2:])

    def commit(self, kept: Int32[Array, " B"], finite: Bool[Array, " B"]) -> None:
        """Store each DeltaNet's log, and advance its convolution's history by `kept` tokens.

        Only rows whose logits were `finite` are stored. Depending on the logits also shows XLA that
        these writes follow every read of the same arrays, which it would otherwise copy whole.
        """
        if not self.setup.config.is_recurrent:
            return
        cache = self.cache
        rows = self._delta_rows().replace(slots=jnp.where(finite, cache.rows.slots, SCRATCH))
        cache.tail = self.setup.kernels.delta_keep(cache.tail, cache.windows, rows, kept)

    def _delta_rows(self) -> DeltaRows:
        rows = self.cache.rows
        pending = self.cache.initial.pending[rows.slots]
        return DeltaRows(rows.slots, pending, rows.lengths, rows.snapshots, rows.to_boundary)
