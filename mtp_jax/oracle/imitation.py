"""Imitates the rounding of a lower-precision engine, to show how far correct logits can stray.

It is the engine's float32 prefill, with values rounded wherever such an engine would store them or
feed them to a matmul.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32

from mtp_jax.engine.programs.cache import Cache
from mtp_jax.engine.programs.forward import engine_context
from mtp_jax.engine.programs.jitted import program
from mtp_jax.engine.programs.prefill import PrefillBatch
from mtp_jax.engine.programs.state import Setup, State
from mtp_jax.model.backend import UnfusedBackend
from mtp_jax.model.context import ForwardContext
from mtp_jax.model.loops import LayerCursor
from mtp_jax.model.network import Weights, assemble
from mtp_jax.ops.attention_gates import AttentionGates, Heads
from mtp_jax.ops.delta_gates import DeltaGates, GatedNorm, Projections
from mtp_jax.ops.delta_prefill import DeltaBlocks
from mtp_jax.ops.delta_rule import DeltaInputs
from mtp_jax.ops.dense import look_up, tree_sum
from mtp_jax.ops.residual import Residual, materialize
from mtp_jax.oracle.rounding import Rounding
from mtp_jax.quant import Matrix, one_layer


def rounded_context(
    setup: Setup, cache: Cache, rounding: Rounding, decoded: Bool[Array, "N L"]
) -> ForwardContext:
    """`decoded` marks the tokens that the other engine would have run in decode."""
    mixers = _RoundedMixers(setup, cache, rounding, decoded)
    return replace(
        engine_context(setup, cache),
        backend=_rounded_backend(setup, cache.rows.live, rounding),
        attention=mixers.attention,
        deltanet=mixers.deltanet,
    )


def _imitate(
    setup: Setup,
    weights: Weights,
    state: State,
    batch: PrefillBatch,
    rounding: Rounding,
    prompt_lengths: Int32[Array, " N"],
) -> tuple[State, Float32[Array, "N L H"]]:
    """Return the hidden states under `rounding`. `prompt_lengths` has one entry for each block."""
    rows = batch.rows()
    cache = Cache(setup.config, state, rows)
    ctx = rounded_context(setup, cache, rounding, rows.positions >= prompt_lengths[:, None] - 1)
    hidden = assemble(setup.config, weights).hidden(batch.tokens.ravel(), ctx)
    return cache.state(), rows.by_row(rounding.to(rounding.last, hidden))


imitate = program(_imitate, stateful=True)


def delta_token(
    state: Float32[Array, "Hv K V"], x: DeltaInputs
) -> tuple[Float32[Array, "Hv K V"], Float32[Array, "Hv V"]]:
    """Apply the delta rule for one token. Return the new state, and what the token reads."""
    group = len(x.v) // len(x.k)
    q = jnp.repeat(x.q, group, axis=0)[:, :, None]
    k = jnp.repeat(x.k, group, axis=0)[:, :, None]
    state *= jnp.exp(x.log_decay)[:, None, None]
    state += k * (x.beta[:, None] * (x.v - (state * k).sum(1)))[:, None]
    return state, (state * q).sum(1)


def _rounded_backend(setup: Setup, live: Bool[Array, "N L"], rounding: Rounding) -> UnfusedBackend:
    def linear(x: Float32[Array, "T n"], weight: Matrix) -> Float32[Array, "T m"]:
        return rounding.as_stored(setup.kernels.linear(rounding.as_read(x), weight, setup.numerics))

    def experts(
        x: Float32[Array, "T H"],
        gate_up: Matrix,
        down: Matrix,
        chosen: Int32[Array, "T R"],
        routing_weights: Float32[Array, "T R"],
    ) -> Float32[Array, "T H"]:
        x = rounding.as_read(x)
        routing_weights = rounding.as_stored(routing_weights)
        chosen, is_local = setup.collectives.local_rows(chosen, down.shape[0])
        wanted = is_local & live.reshape(-1, 1)
        out = setup.kernels.routed_experts(
            x, gate_up, down, chosen, routing_weights, wanted, setup.numerics
        )
        # Rounding the result stands in for rounding between an expert's two matmuls.
        return rounding.as_read(out)

    def add(stream: Float32[Array, "T H"], update: Residual) -> Float32[Array, "T H"]:
        return rounding.as_stored(stream + materialize(update))

    class Rounded(UnfusedBackend):
        def delta_output(self, norm: GatedNorm, weight: Matrix) -> Float32[Array, "T H"]:
            gain = rounding.as_stored(one_layer(norm.gain))
            return super().delta_output(norm.replace(gain=gain), weight)

    return Rounded(tree_sum, look_up, linear, experts, rounding.route, add)


@dataclass(frozen=True)
class _RoundedMixers:
    """Prefill's mixers, with their inputs, their outputs and the recurrent state rounded."""

    setup: Setup
    cache: Cache
    rounding: Rounding
    decoded: Bool[Array, "N L"]

    def attention(
        self, layer: LayerCursor, gates: AttentionGates, x: Heads
    ) -> Float32[Array, "T Hq D"]:
        store = self.rounding.as_stored
        cached = self.rounding.as_cached
        q, k, v = gates.inputs(x, tree_sum)
        scale = q.shape[-1] ** -0.5
        rows = self.cache.rows
        self.cache.write_kv(layer, cached(k), cached(v))
        out = self.setup.kernels.paged_attention(
            rows.by_row(cached(q / scale) * scale),  # Some kernels multiply FP8 by FP8.
            self.cache.pages,
            self.cache.kv_index(layer),
            rows.tables,
            rows.starts,
            rows.lengths,
            0,
            self.setup.numerics,
        )
        return gates.output(store(out.reshape(q.shape)), x)

    def deltanet(
        self, layer: LayerCursor, gates: DeltaGates, x: Projections
    ) -> Float32[Array, "T Hv V"]:
        store = self.rounding.as_stored
        gates = gates.replace(
            log_rate=store(one_layer(gates.log_rate)),
            dt_bias=store(one_layer(gates.dt_bias)),
        )
        history = self.cache.conv_history(layer, x.qkv)
        inputs = gates.inputs(history, jax.tree.map(self.cache.rows.by_row, x), tree_sum)
        return store(self._delta_rule(layer, inputs))

    def _delta_rule(self, layer: LayerCursor, inputs: DeltaInputs) -> Float32[Array, "T Hv V"]:
        """Go token by token, since a decoding engine rounds its recurrent state after each."""
        store = self.rounding.as_stored
        cache = self.cache
        place = cache.state_index(layer).value
        rows = cache.rows
        blocks = DeltaBlocks(rows.slots, rows.starts, rows.lengths, rows.snapshots)
        tokens = blocks.masked(jax.tree.map(store, inputs))

        def one_token(state: Array, token: tuple[DeltaInputs, Array]) -> tuple[Array, Array]:
            x, decoded = token
            state, read = delta_token(state, x)
            return jnp.where(decoded, store(state), state), read

        def one_block(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            states, out = carry
            slot = rows.slots[index]
            state = jnp.where(rows.starts[index] > 0, states[slot, place], 0).swapaxes(1, 2)
            block = jax.tree.map(lambda x: x[index], (tokens, self.decoded))
            state, block_out = lax.scan(one_token, state, block)
            return states.at[slot, place].set(state.swapaxes(1, 2)), out.at[index].set(block_out)

        start = cache.recurrent_state, tokens.v
        cache.recurrent_state, out = lax.fori_loop(0, (rows.lengths > 0).sum(), one_block, start)
        return out.reshape(-1, *out.shape[2:])
