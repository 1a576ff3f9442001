"""Gated DeltaNet, the recurrent mixer. Its projections are separate, as Qwen3.5 stores them."""

import math

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float32

from mtp_jax.config import ModelConfig
from mtp_jax.model.basic import BareWeight, GatedNormWeight, Linear
from mtp_jax.model.context import ForwardContext
from mtp_jax.ops.delta_gates import DeltaGates, GatedNorm, Projections
from mtp_jax.ops.residual import Residual


class GatedDeltaNet(nnx.Module):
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
        qkv, z, a, b = ctx.backend.linears(
            x,
            self.in_proj_qkv.matrix,
            self.in_proj_z.matrix,
            self.in_proj_a.matrix,
            self.in_proj_b.matrix,
        )
        read = ctx.deltanet(ctx.layer, gates, Projections(qkv, a, b))
        norm = GatedNorm(read, z.reshape(read.shape), self.norm.weight.get_value(), config.norm_eps)
        return ctx.backend.delta_output(norm, self.out_proj.matrix)
