"""The Flax modules of a layer, and running the target model's layers in order.

An MLP is given the norm that precedes it, so that the two can be fused. It returns the residual
stream as an array, and what it adds to that.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float32, Int32

from mtp_jax.config import Mixture, ModelConfig
from mtp_jax.model.context import ForwardContext
from mtp_jax.model.rotary import turns
from mtp_jax.model.stacks import LayerCursor, Stack, longest_repeat
from mtp_jax.ops.attention_gates import AttentionGates, Heads
from mtp_jax.ops.delta_gates import DeltaGates, GatedNorm, Projections
from mtp_jax.ops.dense import Gated
from mtp_jax.ops.experts import Router
from mtp_jax.ops.mixture import MixtureWeights
from mtp_jax.ops.residual import Residual
from mtp_jax.quant import Layered, Matrix


def random_matrix(rngs: nnx.Rngs, *shape: int) -> nnx.Param:
    """Draw initial weights with variance 1 / (3 x inputs). The inputs are the last axis."""
    if not rngs:  # Only shapes are wanted, and tracing every draw takes seconds for a large model.
        return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32))
    bound = shape[-1] ** -0.5
    return nnx.Param(jax.random.uniform(rngs(), shape, jnp.float32, -bound, bound))


class Linear(nnx.Module):
    """A linear layer with no bias. Its matrix is stored as [outputs, inputs]."""

    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.weight = random_matrix(rngs, outputs, inputs)

    @property
    def matrix(self) -> Matrix:
        return self.weight.get_value()

    def as_residual(self, x: Float32[Array, "T n"], ctx: ForwardContext) -> Residual:
        """Apply it as a matmul whose result joins the residual stream, or starts it."""
        with jax.named_scope("output"):
            return ctx.ops.output_linear(x, self.matrix)


class RmsNorm(nnx.Module):
    """RMS norm with a gain of 1 + weight. The loader takes 1 from a gain that is stored whole."""

    def __init__(self, width: int, eps: float) -> None:
        self.weight = nnx.Param(jnp.zeros(width, jnp.float32))
        self.eps = eps

    def __call__(self, stream: Residual, ctx: ForwardContext) -> Float32[Array, "T H"]:
        _, normed = ctx.ops.norm(stream, self.weight.get_value(), self.eps, for_matmuls=False)
        return normed

    def pre_norm(
        self, stream: Residual, ctx: ForwardContext
    ) -> tuple[Float32[Array, "T H"], Float32[Array, "T H"]]:
        """Return the residual stream as an array, and its norm for a mixer or an MLP to read."""
        return ctx.ops.norm(stream, self.weight.get_value(), self.eps, for_matmuls=True)


class GatedNormWeight(nnx.Module):
    """The gain of a DeltaNet's gated norm. Unlike in the other norms, no 1 is added to it."""

    def __init__(self, width: int) -> None:
        self.weight = nnx.Param(jnp.ones(width, jnp.float32))


class BareWeight(nnx.Module):
    """An array under the name `weight`: an embedding, the LM head, or a convolution's taps."""

    def __init__(self, rngs: nnx.Rngs, *shape: int) -> None:
        self.weight = random_matrix(rngs, *shape)


class Attention(nnx.Module):
    """Softmax attention. The config says whether it has an output gate and a QK norm."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        hidden = config.hidden_size
        width = config.head_dim
        query_and_gate = 2 * width if config.output_gate else width
        self.q_proj = Linear(hidden, config.query_heads * query_and_gate, rngs)
        self.k_proj = Linear(hidden, config.kv_heads * width, rngs)
        self.v_proj = Linear(hidden, config.kv_heads * width, rngs)
        self.o_proj = Linear(config.query_heads * width, hidden, rngs)
        if config.qk_norm:
            self.q_norm = RmsNorm(width, config.norm_eps)
            self.k_norm = RmsNorm(width, config.norm_eps)

    def __call__(self, x: Float32[Array, "T H"], ctx: ForwardContext) -> Residual:
        q, k, v = ctx.ops.linears(x, self.q_proj.matrix, self.k_proj.matrix, self.v_proj.matrix)
        heads = Heads(
            q.reshape(len(x), self.config.query_heads, -1), self._by_kv_head(k), self._by_kv_head(v)
        )
        out = ctx.attention(ctx.layer, self._gates(ctx), heads)
        return self.o_proj.as_residual(out.reshape(len(x), -1), ctx)

    def keys_values(
        self, x: Float32[Array, "T H"], ctx: ForwardContext
    ) -> tuple[Float32[Array, "T G D"], Float32[Array, "T G D"]]:
        """Compute only the entries that these tokens leave in the KV cache."""
        k, v = ctx.ops.linears(x, self.k_proj.matrix, self.v_proj.matrix)
        if self.config.qk_norm:
            k = self.k_norm(k.reshape(-1, self.config.head_dim), ctx).reshape(v.shape)
        gates = self._gates(ctx)
        return gates.scale_for_cache(gates.rotate(self._by_kv_head(k)), self._by_kv_head(v))

    def _by_kv_head(self, x: Float32[Array, "T width"]) -> Float32[Array, "T G D"]:
        return x.reshape(len(x), self.config.kv_heads, -1)

    def _gates(self, ctx: ForwardContext) -> AttentionGates:
        config = self.config
        q_weight = self.q_norm.weight.get_value() if config.qk_norm else None
        k_weight = self.k_norm.weight.get_value() if config.qk_norm else None
        kv_scales = None
        if config.kv_scales and np.any(np.array(config.kv_scales) != 1):
            place = ctx.layer.index_in(range(len(config.kv_scales)))
            kv_scales = Layered(jnp.array(config.kv_scales, np.float32), place)
        return AttentionGates(
            q_weight, k_weight, turns(ctx.positions, config), config.norm_eps, kv_scales
        )


class GatedDeltaNet(nnx.Module):
    """The recurrent mixer. Its projections are separate, as Qwen3.5 stores them."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        hidden = config.hidden_size
        heads = config.value_heads
        self.in_proj_qkv = Linear(hidden, config.conv_channels, rngs)
        self.in_proj_z = Linear(hidden, heads * config.value_dim, rngs)
        self.in_proj_b = Linear(hidden, heads, rngs)
        self.in_proj_a = Linear(hidden, heads, rngs)
        self.conv1d = BareWeight(rngs, config.conv_channels, 1, config.conv_width)
        # At first, the heads' recurrent states decay over a few tokens to a few hundred.
        self.A_log = nnx.Param(jnp.linspace(math.log(0.005), math.log(0.5), heads))
        self.dt_bias = nnx.Param(jnp.zeros(heads, jnp.float32))
        self.norm = GatedNormWeight(config.value_dim)
        self.out_proj = Linear(heads * config.value_dim, hidden, rngs)

    def __call__(self, x: Float32[Array, "T H"], ctx: ForwardContext) -> Residual:
        config = self.config
        gates = DeltaGates(
            taps=self.conv1d.weight.get_value(),
            log_rate=self.A_log.get_value(),
            dt_bias=self.dt_bias.get_value(),
            key_dim=config.key_dim,
            value_dim=config.value_dim,
        )
        qkv, z, a, b = ctx.ops.linears(
            x,
            self.in_proj_qkv.matrix,
            self.in_proj_z.matrix,
            self.in_proj_a.matrix,
            self.in_proj_b.matrix,
        )
        read = ctx.deltanet(ctx.layer, gates, Projections(qkv, a, b))
        norm = GatedNorm(read, z.reshape(read.shape), self.norm.weight.get_value(), config.norm_eps)
        return ctx.ops.delta_output(norm, self.out_proj.matrix)


class DenseMlp(nnx.Module):
    def __init__(self, hidden: int, width: int, rngs: nnx.Rngs) -> None:
        self.gate_proj = Linear(hidden, width, rngs)
        self.up_proj = Linear(hidden, width, rngs)
        self.down_proj = Linear(width, hidden, rngs)

    def __call__(
        self, stream: Residual, norm: RmsNorm, ctx: ForwardContext
    ) -> tuple[Float32[Array, "T H"], Residual]:
        stream, x = norm.pre_norm(stream, ctx)
        (inner,) = ctx.ops.linears(x, self.gate_up)
        return stream, self.down_proj.as_residual(inner, ctx)

    @property
    def gate_up(self) -> Gated:
        return Gated(self.gate_proj.matrix, self.up_proj.matrix)


class Experts(nnx.Module):
    """Every expert's matrices, in two stacks. In `gate_up_proj` the gate's rows come first."""

    def __init__(self, hidden: int, mixture: Mixture, rngs: nnx.Rngs) -> None:
        self.gate_up_proj = random_matrix(rngs, mixture.experts, 2 * mixture.expert_width, hidden)
        self.down_proj = random_matrix(rngs, mixture.experts, hidden, mixture.expert_width)


class MixtureMlp(nnx.Module):
    """A mixture of routed experts, plus one shared expert that a sigmoid gate scales."""

    def __init__(self, hidden: int, mixture: Mixture, rngs: nnx.Rngs) -> None:
        self.mixture = mixture
        self.gate = Linear(hidden, mixture.experts, rngs)
        self.experts = Experts(hidden, mixture, rngs)
        self.shared_expert = DenseMlp(hidden, mixture.shared_width, rngs)
        self.shared_expert_gate = Linear(hidden, 1, rngs)

    def __call__(
        self, stream: Residual, norm: RmsNorm, ctx: ForwardContext
    ) -> tuple[Float32[Array, "T H"], Residual]:
        weights = MixtureWeights(
            norm=norm.weight.get_value(),
            router=self.gate.matrix,
            gate_up=self.experts.gate_up_proj.get_value(),
            down=self.experts.down_proj.get_value(),
            shared_gate=self.shared_expert_gate.matrix,
            shared_gate_up=self.shared_expert.gate_up,
            shared_down=self.shared_expert.down_proj.matrix,
        )
        router = Router(self.mixture.experts_per_token, self.mixture.renormalise)
        mixed = ctx.ops.mixture(stream, weights, router, norm.eps)
        ctx.observe(ctx.layer, "router_logits", mixed.router_logits)
        return mixed.stream, mixed.update


class Layer(nnx.Module):
    """A mixer (attention or a DeltaNet) and an MLP, each of which adds to the residual stream."""

    def __init__(self, config: ModelConfig, layer: int, rngs: nnx.Rngs) -> None:
        hidden = config.hidden_size
        mlp = config.mlp_of(layer)
        self.full_attention = layer == config.num_layers or config.full_attention[layer]
        self.input_layernorm = RmsNorm(hidden, config.norm_eps)
        if self.full_attention:
            self.self_attn = Attention(config, rngs)
        else:
            self.linear_attn = GatedDeltaNet(config, rngs)
        self.post_attention_layernorm = RmsNorm(hidden, config.norm_eps)
        self.mlp = (
            MixtureMlp(hidden, mlp, rngs)
            if isinstance(mlp, Mixture)
            else DenseMlp(hidden, mlp, rngs)
        )

    def __call__(self, stream: Residual, ctx: ForwardContext) -> Residual:
        mixer = self.self_attn if self.full_attention else self.linear_attn
        with jax.named_scope("attention" if self.full_attention else "deltanet"):
            stream, x = self.input_layernorm.pre_norm(stream, ctx)
            stream = self._add("mixer", stream, mixer(x, ctx), ctx)
        with jax.named_scope("mlp"):
            stream, update = self.mlp(stream, self.post_attention_layernorm, ctx)
            stream = self._add("mlp", stream, update, ctx)
        ctx.observe(ctx.layer, "output", stream)
        return stream

    def _add(
        self, name: str, stream: Float32[Array, "T H"], partial: Residual, ctx: ForwardContext
    ) -> Residual:
        """Sum a mixer's or an MLP's output over the devices, and add it to the residual stream."""
        update = ctx.collectives.sum_residual(partial)
        ctx.observe(ctx.layer, name, update)
        return ctx.ops.add(stream, update)


def run_layers(
    layers: Sequence[Layer], stream: Residual, ctx: ForwardContext, numbers: range | None = None
) -> Residual:
    """Run the layers in order, or only those with these numbers.

    Those of one kind share a loop's body, if `ctx` allows loops.
    """
    numbers = range(len(layers)) if numbers is None else numbers
    kinds = [_kind(layer, number) for number, layer in enumerate(layers)]

    def run(first: int, end: int, loops: tuple[Any, ...], stream: Residual) -> Residual:
        while first < end:
            period, times = longest_repeat(kinds[first:end])
            if ctx.loop and times > 1:
                stream = ctx.loop(times, partial(run_period, first, period, loops), stream)
                first += period * times
            else:
                cursor = LayerCursor(first, loops)
                stream = _layer_at(layers, cursor)(stream, replace(ctx, layer=cursor))
                first += 1
        return stream

    def run_period(
        first: int, period: int, loops: tuple[Any, ...], turn: Int32[Array, ""], stream: Residual
    ) -> Residual:
        return run(first, first + period, (*loops, (period, turn)), stream)

    return run(numbers.start, numbers.stop, (), stream)


def _is_stack(node: Any) -> bool:
    return isinstance(node, Stack)


def _kind(layer: Layer, number: int) -> Hashable:
    """Layers are of one kind if all of their weights lie in the same stacks."""
    weights = jax.tree.leaves(layer, is_leaf=_is_stack)
    return tuple(weight.layers if _is_stack(weight) else number for weight in weights)


def _layer_at(layers: Sequence[Layer], cursor: LayerCursor) -> Layer:
    """The running layer, with each stack replaced by that layer's weight in it."""

    def own(weight: Any) -> Any:
        if not _is_stack(weight):
            return weight
        return Layered(weight.values, cursor.index_in(weight.layers))

    return jax.tree.map(own, layers[cursor.first], is_leaf=_is_stack)
