"""Softmax attention. The config says whether it has an output gate and a QK norm."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float32

from mtp_jax.config import ModelConfig
from mtp_jax.model.basic import Linear, RmsNorm
from mtp_jax.model.context import ForwardContext
from mtp_jax.model.rotary import turns
from mtp_jax.ops.attention_gates import AttentionGates, Heads
from mtp_jax.ops.residual import Residual
from mtp_jax.quant import Layered


class Attention(nnx.Module):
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
        q, k, v = ctx.backend.linears(x, self.q_proj.matrix, self.k_proj.matrix, self.v_proj.matrix)
        heads = Heads(
            q.reshape(len(x), self.config.query_heads, -1), self._by_kv_head(k), self._by_kv_head(v)
        )
        out = ctx.attention(ctx.layer, self._gates(ctx), heads)
        return self.o_proj.as_residual(out.reshape(len(x), -1), ctx)

    def keys_values(
        self, x: Float32[Array, "T H"], ctx: ForwardContext
    ) -> tuple[Float32[Array, "T G D"], Float32[Array, "T G D"]]:
        """Compute only the entries that these tokens leave in the KV cache."""
        k, v = ctx.backend.linears(x, self.k_proj.matrix, self.v_proj.matrix)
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
