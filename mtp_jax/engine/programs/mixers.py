"""Attention and the DeltaNet over the engine's cache, for prefill and for decode.

Each class has the two mixers that a `ForwardContext` takes: `attention` and `deltanet`.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float32, Int32

from mtp_jax.engine.programs.cache import Cache
from mtp_jax.engine.programs.state import Setup
from mtp_jax.limits import SCRATCH
from mtp_jax.ops.attention_gates import AttentionGates, Heads
from mtp_jax.ops.delta_chunk import DeltaBlocks, DeltaInputs
from mtp_jax.ops.delta_gates import DeltaGates, Projections
from mtp_jax.ops.delta_step import DeltaRows, DeltaTail
from mtp_jax.ops.dense import tree_sum


@dataclass(frozen=True)
class PrefillMixers:
    """Every token is final, so each layer updates the cache as it runs.

    A prompt's first block starts from zeros, so nothing that the slot held before is read.
    """

    setup: Setup
    cache: Cache

    def attention(self, layer: int, gates: AttentionGates, x: Heads) -> Float32[Array, "T Hq D"]:
        q, k, v = gates.inputs(x, tree_sum)
        return gates.output(self.attend(layer, q, k, v), x)

    def deltanet(self, layer: int, gates: DeltaGates, x: Projections) -> Float32[Array, "T Hv V"]:
        inputs = gates.inputs(self.conv_inputs(layer, x.qkv), x, tree_sum)
        return gates.output(self.delta_rule(layer, inputs), x, tree_sum)

    def attend(
        self,
        layer: int,
        q: Float32[Array, "T Hq D"],
        k: Float32[Array, "T G D"],
        v: Float32[Array, "T G D"],
    ) -> Float32[Array, "T Hq D"]:
        """Write the keys and values to their pages, then attend causally. `q` is already scaled."""
        rows = self.cache.rows
        self.cache.write_kv(layer, k, v)
        out = self.setup.kernels.paged_attention(
            rows.by_row(q),
            self.cache.pages[layer],
            rows.tables,
            rows.starts,
            rows.lengths,
            _first_key(self.setup, layer),
            self.setup.prefill_numerics,
        )
        return out.reshape(q.shape)

    def conv_inputs(self, layer: int, qkv: Float32[Array, "T C"]) -> list[Float32[Array, "T C"]]:
        """Return what each tap of the convolution reads, oldest first, and update its history."""
        cache = self.cache
        cache.conv[layer], history = cache.rows.carry(cache.conv[layer], qkv)
        return cache.rows.lagged(history, qkv)

    def delta_rule(self, layer: int, inputs: DeltaInputs) -> Float32[Array, "T Hv V"]:
        """Run the gated delta rule a block at a time, and update the recurrent state."""
        rows = self.cache.rows
        self.cache.recurrent_state[layer], out = self.setup.kernels.delta_prefill(
            self.cache.recurrent_state[layer],
            DeltaBlocks(rows.slots, rows.starts, rows.lengths, rows.snapshots),
            jax.tree.map(rows.by_row, inputs),
            self.setup.prefill_numerics,
        )
        return out.reshape(inputs.v.shape)


@dataclass(frozen=True)
class DecodeMixers:
    """A window's drafts may yet be rejected, so whatever a layer writes must be easy to drop.

    Keys and values go straight to their pages, where those past the sequence's length are masked.
    A recurrent state cannot be rolled back, so a DeltaNet only logs the window's updates. `commit`
    stores that log, and the next step applies its accepted entries.
    """

    setup: Setup
    cache: Cache

    def attention(self, layer: int, gates: AttentionGates, x: Heads) -> Float32[Array, "T Hq D"]:
        rows = self.cache.rows
        self.cache.pages[layer], out = self.setup.kernels.attention_step(
            self.cache.pages[layer],
            gates,
            x,
            rows.tables,
            rows.starts,
            rows.lengths,
            _first_key(self.setup, layer),
            self.setup.decode_numerics,
        )
        return out

    def deltanet(self, layer: int, gates: DeltaGates, x: Projections) -> Float32[Array, "T Hv V"]:
        cache = self.cache
        rows = cache.rows
        window = jax.tree.map(rows.by_row, x)
        cache.recurrent_state[layer], log, out = self.setup.kernels.delta_step(
            cache.recurrent_state[layer],
            self._stored_tail(layer),
            DeltaRows(rows.slots, cache.initial.pending[rows.slots], rows.lengths),
            gates,
            window,
            self.setup.decode_numerics,
        )
        cache.uncommitted[layer] = DeltaTail(window.qkv, log)
        return out.reshape(x.z.shape)

    def commit(self, kept: Int32[Array, " B"], finite: Bool[Array, " B"]) -> None:
        """Store each DeltaNet's log, and advance its convolution's history by `kept` tokens.

        Only rows whose logits were `finite` are stored. Depending on the logits also shows XLA that
        these writes follow every read of the same arrays, which it would otherwise copy whole.
        """
        cache = self.cache
        tails = self.setup.kernels.delta_keep(
            [self._stored_tail(layer) for layer in cache.uncommitted],
            list(cache.uncommitted.values()),
            jnp.where(finite, cache.rows.slots, SCRATCH),
            kept,
        )
        for layer, tail in zip(cache.uncommitted, tails, strict=True):
            cache.conv[layer] = tail.qkv
            cache.log[layer] = tail.log

    def _stored_tail(self, layer: int) -> DeltaTail:
        return DeltaTail(self.cache.conv[layer], self.cache.log[layer])


def _first_key(setup: Setup, layer: int) -> int:
    """The first position that a layer attends to. The MTP head has no entry at position 0."""
    return 1 if layer == setup.config.num_layers else 0
