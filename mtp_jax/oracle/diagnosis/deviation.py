"""Runs the model as a faulty engine would, to see whether that fault explains an output.

Every kind of fault is an argument of one program, so that trying another compiles nothing.
"""

from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32

from mtp_jax.config import Mixture, ModelConfig
from mtp_jax.engine.custom_programs import Cache, PrefillBatch, Setup, State, program
from mtp_jax.limits import SCRATCH
from mtp_jax.model.layer_ops import UnfusedOps
from mtp_jax.model.network import Weights, assemble
from mtp_jax.model.rotary import amplitude, frequencies
from mtp_jax.model.stacks import LayerCursor
from mtp_jax.ops.attention_gates import AttentionGates, Heads
from mtp_jax.ops.delta_gates import DeltaGates, DeltaInputs, GatedNorm, Projections
from mtp_jax.ops.dense import tree_sum
from mtp_jax.ops.experts import Router
from mtp_jax.ops.mixture import Mixed, MixtureWeights
from mtp_jax.ops.residual import Residual, RowSum, materialize
from mtp_jax.oracle.scoring.rounding import (
    States,
    delta_token,
    finest_rounding,
    rounded_attention,
    rounded_ops,
    scan_tokens,
)
from mtp_jax.oracle.scoring.routing import Follower
from mtp_jax.quant import Matrix, dequantize, one_layer

NEVER = 2**31 - 1


class Misreading(struct.PyTreeNode):
    """The parts of a config that an engine may get wrong."""

    renormalises: Bool[Array, ""]
    # RoPE is applied to every pair of dimensions in this order, and some are turned by no angle.
    dimensions: Int32[Array, " D"]
    frequencies: Float32[Array, " pairs"]
    amplitudes: Float32[Array, " pairs"]
    norm_input_scale: Float32[Array, ""]  # Scaling a norm's input by s divides its epsilon by s^2.
    gain_offset: Float32[Array, ""]

    @staticmethod
    def of(right: ModelConfig, read: ModelConfig, gain_offset: float = 0) -> "Misreading":
        pairs = read.rotary_dim // 2
        unturned = np.arange(read.rotary_dim, read.head_dim).reshape(2, -1)
        halves = np.hstack([np.arange(read.rotary_dim).reshape(2, -1), unturned])
        amplitudes = np.ones(read.head_dim // 2, np.float32)
        amplitudes[:pairs] = amplitude(read)
        scale = 1 if read.norm_eps == right.norm_eps else (right.norm_eps / read.norm_eps) ** 0.5
        values: list[Any] = [
            np.bool_(any(isinstance(mlp, Mixture) and mlp.renormalise for mlp in read.mlps)),
            halves.ravel().astype(np.int32),
            np.pad(frequencies(read), (0, unturned.shape[1])),
            amplitudes,
            np.float32(scale),
            np.float32(gain_offset),
        ]
        return Misreading(*values)


class StateFault(struct.PyTreeNode):
    """The positions at which things happen to a sequence, or for each block those of its sequence.

    A saved state is kept in the scratch slot, where a later sequence can find it too.
    """

    save: Any = NEVER  # Before this token, the recurrent state is saved.
    restore: Any = NEVER  # Before this token, the saved state replaces it.
    restore_history: Any = NEVER  # The same for the convolution's history, which is saved too.
    shift: Any = NEVER  # From this token on, the convolution's history lags by a token.


def _faulty_prefill(
    setup: Setup,
    weights: Weights,
    state: State,
    batch: PrefillBatch,
    misreading: Misreading,
    fault: StateFault,
    routes: Int32[Array, "T layers R"] | None,
) -> tuple[State, Float32[Array, "N L H"]]:
    rows = batch.rows()
    exact = jax.tree.map(jnp.asarray, finest_rounding())
    right = rounded_ops(setup, rows.live, exact)
    primitives = {one.name: getattr(right, one.name) for one in fields(UnfusedOps)}
    ops = _MisreadingOps(**primitives, misreading=misreading)

    def attention(cache: Cache, layer: LayerCursor, gates: Any, x: Any) -> tuple[Cache, Array]:
        misread = _misread_attention(misreading, rows.flat_positions, gates, x)
        return rounded_attention(exact, cache, layer, *misread)

    model = assemble(setup.config, weights)
    follower = Follower(setup.config, routes)
    cache, hidden = Cache(setup, rows, state.pages, state.slots.deltanet).run(
        lambda ctx: model.hidden(batch.tokens.ravel(), follower.context(replace(ctx, ops=ops))),
        attention=attention,
        deltanet=partial(_faulty_deltanet, fault),
    )
    return state.with_cache(cache), rows.by_row(hidden)


faulty_prefill = program(_faulty_prefill, stateful=True)


@dataclass(frozen=True)
class _EitherRouter(Router):
    renormalises: Bool[Array, ""]

    def routing_weights(
        self, top_scores: Float32[Array, "T R"], scores: Float32[Array, "T E"], row_sum: RowSum
    ) -> Float32[Array, "T R"]:
        over_chosen = Router(self.count, True).routing_weights(top_scores, scores, row_sum)
        over_all = Router(self.count, False).routing_weights(top_scores, scores, row_sum)
        return jnp.where(self.renormalises, over_chosen, over_all)


@dataclass(frozen=True, kw_only=True)
class _MisreadingOps(UnfusedOps):
    misreading: Misreading

    def norm(
        self, stream: Residual, weight: Any, eps: float, *, for_matmuls: bool
    ) -> tuple[Float32[Array, "T H"], Float32[Array, "T H"]]:
        x = materialize(stream)
        scaled = x * self.misreading.norm_input_scale
        weight = one_layer(weight) + self.misreading.gain_offset
        return x, super().norm(scaled, weight, eps, for_matmuls=for_matmuls)[1]

    def delta_output(self, norm: GatedNorm, weight: Matrix) -> Float32[Array, "T H"]:
        read = norm.read * self.misreading.norm_input_scale
        return super().delta_output(norm.replace(read=read), weight)

    def mixture(
        self, stream: Residual, weights: MixtureWeights, router: Router, eps: float
    ) -> Mixed:
        either = _EitherRouter(router.count, router.renormalise, self.misreading.renormalises)
        return super().mixture(stream, weights, either, eps)


def _misread_attention(
    misreading: Misreading, positions: Int32[Array, " T"], gates: AttentionGates, x: Heads
) -> tuple[AttentionGates, Heads]:
    """Reordering the dimensions of both the queries and the keys changes no score."""
    order = misreading.dimensions
    angles = positions[:, None].astype(jnp.float32) * misreading.frequencies
    turns = misreading.amplitudes * jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1)

    def misread(y: Array, weight: Any) -> tuple[Array, Array | None]:
        """Return the queries or the keys, and the weight of their norm."""
        if weight is None:
            return y[..., order], None
        scaled = y[..., order] * misreading.norm_input_scale
        return scaled, one_layer(weight)[order] + misreading.gain_offset

    q, output_gate = jnp.split(x.q, [len(order)], axis=-1)
    q, q_weight = misread(q, gates.q_weight)
    k, k_weight = misread(x.k, gates.k_weight)
    gates = gates.replace(q_weight=q_weight, k_weight=k_weight, turns=turns)
    return gates, Heads(jnp.concatenate([q, output_gate], axis=-1), k, x.v)


def _delta_inputs(
    cache: Cache, fault: StateFault, layer: LayerCursor, gates: DeltaGates, x: Projections
) -> tuple[Cache, DeltaInputs]:
    """Turning the taps that read the history has the effect of turning the history itself."""
    rows = cache.rows
    index = cache.state_index(layer)
    place = SCRATCH, index.value
    saved = cache.deltanet.conv[place]
    x = jax.tree.map(rows.by_row, x)
    deltanet, history = cache.deltanet.carry_conv(rows, index, x.qkv)
    offsets = fault.save - rows.starts, fault.restore_history - rows.starts
    whole = jnp.concatenate([history, x.qkv], axis=1)
    saved, whole = lax.scan(_exchange_history, saved, (whole, *offsets))
    cache = replace(cache, deltanet=deltanet.replace(conv=deltanet.conv.at[place].set(saved)))
    other_history, other_qkv = jnp.split(whole, [len(saved)], axis=1)
    taps = dequantize(gates.taps)
    turned = taps.at[..., :-1].set(jnp.roll(taps[..., :-1], -1, axis=-1))

    def choose(right: Array, shifted: Array, restored: Array) -> Array:
        is_shifted, is_restored = (
            jnp.expand_dims(rows.positions >= start[:, None], range(2, right.ndim))
            for start in (fault.shift, fault.restore_history)
        )
        return jnp.where(is_shifted, shifted, jnp.where(is_restored, restored, right))

    return cache, jax.tree.map(
        choose,
        gates.inputs(history, x, tree_sum),
        gates.replace(taps=turned).inputs(history, x, tree_sum),
        gates.inputs(other_history, x.replace(qkv=other_qkv), tree_sum),
    )


def _exchange_history(saved: Array, block: tuple[Array, Array, Array]) -> tuple[Array, Array]:
    """Save or replace the inputs before a token, if that token's offset lies in this block."""
    whole, save, restore = block

    def is_inside(offset: Array) -> Array:
        return (offset >= 0) & (offset < len(whole) - len(saved))

    saved = jnp.where(is_inside(save), lax.dynamic_slice_in_dim(whole, save, len(saved)), saved)
    replaced = lax.dynamic_update_slice_in_dim(whole, saved, restore, 0)
    return saved, jnp.where(is_inside(restore), replaced, whole)


def _faulty_deltanet(
    fault: StateFault, cache: Cache, layer: LayerCursor, gates: DeltaGates, x: Projections
) -> tuple[Cache, Float32[Array, "T Hv V"]]:
    cache, inputs = _delta_inputs(cache, fault, layer, gates, x)
    positions = cache.rows.positions
    events = positions == fault.save[:, None], positions == fault.restore[:, None]

    def one_token(states: States, token: Any) -> tuple[States, Array]:
        x, (saves, restores) = token
        state, saved = states
        saved = jnp.where(saves, state, saved)
        state, read = delta_token(jnp.where(restores, saved, state), x)
        return (state, saved), read

    return scan_tokens(cache, layer, one_token, inputs, events, other_slots=(SCRATCH,))
