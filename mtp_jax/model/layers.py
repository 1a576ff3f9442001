"""One layer of the model, and running the target model's layers in order."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from flax import nnx
from jax import Array
from jaxtyping import Float32, Int32

from mtp_jax.config import Mixture, ModelConfig
from mtp_jax.model.attention import Attention
from mtp_jax.model.basic import RmsNorm
from mtp_jax.model.context import ForwardContext
from mtp_jax.model.deltanet import GatedDeltaNet
from mtp_jax.model.loops import LayerCursor, longest_repeat
from mtp_jax.model.mlp import DenseMlp, MixtureMlp
from mtp_jax.model.stacks import Stack
from mtp_jax.ops.residual import Residual
from mtp_jax.quant import Layered


def mlp_of(config: ModelConfig, layer: int) -> Mixture | int:
    """A layer's mixture of experts, or the width of its dense MLP.

    The MTP head's one layer has the index `config.num_layers`, and an MLP like the last layer's.
    """
    return config.mlps[min(layer, config.num_layers - 1)]


class Layer(nnx.Module):
    """A mixer (attention or a DeltaNet) and an MLP, each of which adds to the residual stream."""

    def __init__(self, config: ModelConfig, layer: int, rngs: nnx.Rngs) -> None:
        hidden = config.hidden_size
        mlp = mlp_of(config, layer)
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
        return ctx.backend.add(stream, update)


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
