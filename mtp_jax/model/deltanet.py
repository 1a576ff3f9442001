"""Gated DeltaNet, the recurrent mixer. Projections are flat, as Qwen3.5 stores them."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jaxtyping import Float32

from mtp_jax.config import ModelConfig
from mtp_jax.model.basic import Linear, Norm, Table
from mtp_jax.model.passes import Pass
from mtp_jax.ops.delta_chunk import DeltaInputs
from mtp_jax.ops.dense import rounded


class GatedDeltaNet(nnx.Module):
    def __init__(self, config: ModelConfig, layer: int, rngs: nnx.Rngs) -> None:
        self.config, self.layer = config, layer
        hidden, heads = config.hidden_size, config.value_heads
        self.in_proj_qkv = Linear(hidden, config.conv_channels, rngs)
        self.in_proj_z = Linear(hidden, heads * config.value_dim, rngs)
        self.in_proj_b = Linear(hidden, heads, rngs)
        self.in_proj_a = Linear(hidden, heads, rngs)
        self.conv1d = Table(rngs, config.conv_channels, 1, config.conv_width)
        # The heads start with memories that last from a few tokens to a few hundred.
        self.A_log = nnx.Param(jnp.linspace(math.log(0.005), math.log(0.5), heads))
        self.dt_bias = nnx.Param(jnp.zeros(heads, jnp.float32))
        self.norm = Norm(config.value_dim, config.norm_eps, offset=0.0)
        self.out_proj = Linear(heads * config.value_dim, hidden, rngs)

    def __call__(self, x: Float32[Array, "T H"], run: Pass) -> Float32[Array, "T H"]:
        config, length = self.config, len(x)
        taps = self.conv1d.weight[...].astype(jnp.float32)[:, 0].T
        recent = run.recent(self.layer, self.in_proj_qkv(x, run), config.conv_width)
        mixed = jax.nn.silu(sum(rounded(w * seen) for w, seen in zip(taps, recent, strict=True)))

        keys = config.key_heads * config.key_dim
        q, k, v = jnp.split(mixed, [keys, 2 * keys], axis=-1)
        q, k = (y.reshape(length, config.key_heads, -1) for y in (q, k))
        q, k = (y * lax.rsqrt(run.total(y * y) + 1e-6) for y in (q, k))
        rate = jnp.exp(self.A_log[...].astype(jnp.float32))
        inputs = DeltaInputs(
            q=q * config.key_dim**-0.5,
            k=k,
            v=v.reshape(length, config.value_heads, -1),
            log_decay=-rate * jax.nn.softplus(self.in_proj_a(x, run) + self.dt_bias[...]),
            beta=jax.nn.sigmoid(self.in_proj_b(x, run)),
        )
        out = self.norm(run.recur(self.layer, inputs), run).reshape(length, -1)
        return self.out_proj(out * jax.nn.silu(self.in_proj_z(x, run)), run)
